"""Recovers the lines that a program printed from under whatever terminals, launchers and log collectors added."""

import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

Level = Literal["info", "warning", "error"]

_LONGEST_TEXT = 4000
_TEXT_OVERLAP = 400
_MOST_PREFIXES = 12
_DEEPEST_JSON = 12


@dataclass(frozen=True)
class LogLine:
    number: int
    text: str  # with its own indentation
    rank: int | None = None
    worker: str | None = None  # what else tells one process's lines from another's
    level: Level | None = None
    mark: str | None = None  # "E" or ">" in pytest's margin; ">" is a Markdown quote too
    is_glog: bool = False  # libraries log much at glog's level E that their programs survive

    @property
    def source(self) -> int | str | None:
        return self.worker if self.rank is None else self.rank


# Colour codes, also as they look once a copy has lost or spelt out the escape character.
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)|\x1b[(@-Z][B0]?"
    r"|(?:\^\[|\\x1b|\\033|\\u001[bB]|#033|[\ufffd\u241b\u2190])\[[\d;]*[mKA]|\[\d\d?(?:;\d{1,3}){0,5}m(?![\]s]\W)"
    r"|[\x00-\x08\x0e-\x1f\ufeff\u200b]"
)
_HTML_BREAK = re.compile(r"<br ?/?>")
_HTML_TAG = re.compile(r"</?(?:pre|code|span|div|p|b|details|summary|font)(?: [^<>]{0,200})?>")
_HTML_ENTITY = re.compile(r"&(?:quot|lt|gt|amp|nbsp|apos|#\d{1,6}|#x[0-9a-fA-F]{1,5});")
_MARKDOWN_ESCAPE = re.compile(r"\\([_*`\[\]<>#()=])")
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
_PROGRESS_BAR = re.compile(r"\d\d<[\d:?]+, +[\d.?]+ ?(?:\w{1,12}/s|s/\w{1,12})[^\]\[]{0,200}(?:\](?=.)|(?=\[))")
_ESCAPED_REPORT = re.compile(r'\\n +File \\?"|call last\):\\n|failed\.\\n')
_JSON_STRING = re.compile(r'\s*(?:"(\w+)": )?("(?:[^"\\]|\\.)*"),?\s*')
# Fields that hold what was put in, not what came out.
_INPUT_FIELDS = frozenset({"source", "prompt", "prompts", "messages", "input", "query", "evalue", "ename"})

_TIME = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{2,4}|\d\d-\d\d)"
_LEVEL = r"DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_PLACE = r"[\w./\\-]{1,200}:\d+"
_PREFIX = re.compile(
    "|".join(
        (
            r"\s*\[(?:rank|RANK )(?P<rank>\d{1,6})\](?:: ?| (?=\[))",
            r"\[(?:default|\d+,)?(?P<rank_launcher>\d{1,6})\](?:<std(?:out|err)>)?: ?",  # torchrun --tee, mpirun
            r" {0,4}(?P<rank_slurm>\d{1,5}):(?: |$)",
            r"\s*\((?P<worker>[^()]{0,80}(?:\(\w*\) )?pid=\d*[^()]{0,60})\) ?",  # Ray, vLLM
            r"(?P<worker_compose>[a-z][\w.-]{0,60}[-_]\d+) +\|(?: |$)",
            # A numbered name before a prefix of torch's or Ray's: pdsh's host, TorchX's replica.
            rf"(?P<worker_host>[\w./-]{{0,60}}\d):? (?=\[(?:rank|default)\d|\([^()]{{0,80}}pid=|[IWE]\d{{4}} {_TIME})",
            r"\[(?P<worker_pod>pod/[\w./-]{1,200})\] ?",
            rf"[A-Z][a-z]{{2}} [ \d]\d {_TIME} \S+ (?P<worker_journal>[\w.@/-]{{1,60}}(?:\[\d+\])?): ?",
            rf"\[ *\d+\.\d{{6}}\] ?|\[\w{{3}} \w{{3}} [ \d]\d {_TIME} \d{{4}}\] ?",  # dmesg
            rf"\[?(?P<level_glog>[IWEF])(?:\d{{3,8}} {_TIME})?(?: +\d+)? +{_PLACE}\] ?(?:\[\d+/\d+(?:_\d+)?\] )?",
            rf"\[(?:{_DATE}[ T-])?{_TIME}(?: (?:[A-Z]P\d+ )*?TP(?P<rank_sglang>\d{{1,4}}))?[^\]]{{0,40}}\]:? ?",
            rf"(?:{_DATE}[ T_]){_TIME}(?:Z|[+-]\d\d:?\d\d)?(?: std(?:out|err) [FP])?:?[ \t]?",
            r"\| ERROR \| stderr \| ?",  # FastChat files all of standard error so
            rf"(?:[-|] )?(?:[\w.]{{1,60}} - )?\[?(?P<level>{_LEVEL})\b *\]?(?::[\w.]{{1,80}}:(?! )|:| ?[-|](?= ))? ?",
            rf"\[(?P<level_bracketed>(?i:{_LEVEL}))\] ?|(?:time=\S+ )?level=(?P<level_logfmt>(?i:{_LEVEL})) ",
            r"\d+\.\d\d\.\d{3}\.\d{3} (?P<level_llama>[DIWE]) ",
            r"\[(?P<level_letter>[IWEV])(?:\]|:onnxruntime[^\]]{0,200}\]) ?",  # TensorRT, ONNX Runtime
            rf"\[{_PLACE}(?::\w+)?\] ?|{_PLACE}\] ?|\[[A-Z][A-Za-z-]{{1,19}}\] ?(?=\[)",
            rf"\[[^\[\]]{{1,200}}\](?=\[(?:{_LEVEL})\])",  # a logger's name, as Hydra prints it
            r"(?P<mark>E(?=   |$)|>(?= |$)) ?",
            r"\s*[|\u2502](?: |$)",  # exception groups, Rich's boxes
        )
    )
)
_WORKER_RANK = re.compile(r"(?:rank[= _]?|_TP)(\d{1,6})\b", re.IGNORECASE)
_LEVELS: dict[str, Level] = {"D": "info", "V": "info", "I": "info", "W": "warning"}


def printed_lines(number: int, raw: str) -> Iterator[LogLine]:
    """One line of a file may hold many printed lines: a JSON record, or a progress bar's carriage returns."""
    for piece in raw.split("\r"):
        if piece and not piece.isspace():
            yield from _unwrap(LogLine(number, piece), depth=0)


def _unwrap(outer: LogLine, depth: int) -> Iterator[LogLine]:
    line = _strip_prefixes(outer, _plain(outer.text))
    inner = _json_lines(line) if depth < 2 else None
    if inner is not None:
        for part in inner:
            yield from _unwrap(part, depth + 1)
    elif depth < 2 and _ESCAPED_REPORT.search(line.text):
        for text in line.text.replace('\\"', '"').split("\\n"):
            yield from _unwrap(replace(line, text=text), depth=2)
    elif depth < 3 and len(parts := _split_glued(line.text)) > 1:
        for text in parts:
            yield from _unwrap(replace(line, text=text), depth=3)
    elif len(line.text) > _LONGEST_TEXT:
        for start in range(0, len(line.text) - _TEXT_OVERLAP, _LONGEST_TEXT - _TEXT_OVERLAP):
            yield replace(line, text=line.text[start : start + _LONGEST_TEXT])
    elif line.text:
        yield line


def _split_glued(text: str) -> list[str]:
    if "<" not in text:
        return [text]
    return _HTML_BREAK.sub("\n", _PROGRESS_BAR.sub("\\g<0>\n", text)).split("\n")


def _plain(text: str) -> str:
    if "[" in text or not text.isprintable():
        text = _TERMINAL_CODE.sub("", text)
    if "\u00a0" in text:
        text = text.replace("\u00a0", " ")
    if text.lstrip().startswith(("{", '"')):
        return text  # JSON has escapes of its own
    if "<" in text:
        text = _HTML_TAG.sub("", text)
    if "&" in text:
        text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "\\" in text and ":\\" not in text:
        text = _MARKDOWN_ESCAPE.sub(r"\1", text)
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def _strip_prefixes(outer: LogLine, text: str) -> LogLine:
    rank, worker, level, mark, start = outer.rank, outer.worker, outer.level, outer.mark, 0
    is_glog = outer.is_glog
    for _ in range(_MOST_PREFIXES):
        prefix = _PREFIX.match(text, start)
        if not prefix:
            break
        start = prefix.end()
        kind = prefix.lastgroup or ""
        if kind == "rank_slurm" and level != outer.level:
            continue  # TensorRT puts its error code here
        if kind == "rank" or (kind.startswith("rank") and rank is None):
            rank = int(prefix[kind])
        elif kind.startswith("worker"):
            worker = prefix[kind]
            if rank is None and (named := _WORKER_RANK.search(worker.replace("_EP", " "))):
                rank = int(named[1])
        elif kind.startswith("level"):
            level, is_glog = _LEVELS.get(prefix[kind][0].upper(), "error"), (kind, prefix[kind]) == ("level_glog", "E")
        elif kind == "mark":
            mark = prefix[kind]
    return LogLine(outer.number, text[start:].rstrip(" \t\u2502"), rank, worker, level, mark, is_glog)


def _json_lines(line: LogLine) -> list[LogLine] | None:
    """The text inside a JSON record, or inside one line of indented JSON such as a notebook. None if it is neither."""
    text = line.text.lstrip()
    try:
        if text.startswith(("{", "[{", '["')):
            value = json.loads(text.rstrip(","), strict=False)
        elif text.startswith('"') and (field := _JSON_STRING.fullmatch(text)):
            value = {field[1]: json.loads(field[2], strict=False)}
        else:
            return None
    except (ValueError, RecursionError):
        return None
    rank, level = line.rank, line.level
    if isinstance(value, dict):
        if type(value.get("rank")) is int:
            rank = value["rank"]
        # Collectors file all of standard error under "warning", so only "info" is believed of a traceback.
        if name := next((value[key] for key in ("level", "levelname", "severity") if key in value), None):
            level = "info" if str(name)[:1].upper() in _LEVELS else "error"
    return [
        LogLine(line.number, part, rank, line.worker, level)
        for string in _strings(value, _DEEPEST_JSON)
        for part in string.encode(errors="replace").decode().splitlines()
    ]


def _strings(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and depth:
        for item in value:
            yield from _strings(item, depth - 1)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            # A record's one-word fields (time, level, stream) would break up a traceback sent a line at a time.
            is_label = isinstance(item, str) and " " not in item and key not in (None, "log", "msg", "message")
            if key not in _INPUT_FIELDS and not is_label:
                yield from _strings(item, depth - 1)
