"""Follows one process's tracebacks: Python's, faulthandler's, pytest's, IPython's, Rich's and TorchScript's."""

import re
from collections import deque
from dataclasses import dataclass, replace

from gpudoctor.evidence.code import SourceLine, Stack
from gpudoctor.evidence.log.lines import LogLine
from gpudoctor.evidence.log.messages import exception_name

_MOST_FRAMES = 200
_LONGEST_SOURCE = 200
_MOST_STRAY_LINES = 200  # of other output inside a traceback, before it is given up

_NUMBER = r"(?P<line>\d{1,9})"
_HEADER = re.compile(r"Traceback \(most recent call last\)")
_IPYTHON_TITLE = re.compile(r"\w+  +")
_THREAD = re.compile(r"(Current thread|Thread|Stack) (?:0x\w+ )?(?:\[.{0,60}\] )?\(most recent call first\)")
# A signal can stop a frame at an instruction that has no line.
_FRAME = re.compile(rf'File "(?P<file>[^"]{{1,400}})", line (?:{_NUMBER}|-1|None)(?:,? in (?P<function>\S{{1,200}}))?')
_OTHER_FRAMES = (
    re.compile(rf"(?:File )?(?P<file>\S{{1,400}}\.py\w?):{_NUMBER}(?:[,:]? in (?P<function>[\w<>.]{{1,200}}).*|:)?$"),
    re.compile(rf"(?P<file>Cell In ?\[\d*\]), line {_NUMBER}"),
)
_NUMBERED_SOURCE = re.compile(r"(?P<arrow>-*> |\u2771 )? *\d+(?: [ \u2502]*(?P<text>.*))?$")
_UNUSUAL_EXCEPTION = re.compile(
    r"(?:(?:[A-Za-z_][\w<>]*\.)+([A-Z]\w*[a-z]\w*|\w*error|timeout)"
    r"|([A-Z][a-z]+(?:[A-Z][a-z]*)+)|(?P<word>[A-Z][a-z]+))(?:: |:?$)"
)
_LOG_WORDS = frozenset({"Epoch", "Step", "Loss", "Note", "Info", "Warning", "Training", "Aborted", "Killed"})
_SCRIPT_HEADER = "Traceback of TorchScript"
_SCRIPT_SOURCE = re.compile(r"\s(?! *what\(\):)|def |@")  # C++ indents the text of its exceptions too
_PYTEST_TITLE = re.compile(r"_+ [^_ ].* _+$")
_PYTEST_END = re.compile(r"-{3,} Captured |={3,} .* ={3,}$")
_PYTEST_LAST_FRAME = re.compile(rf"(?P<file>\S{{1,400}}\.py):{_NUMBER}: [A-Z]\w+$")
_PYTEST_FUNCTION = re.compile(r"(?:async )?def (\w+)\(")


@dataclass(frozen=True)
class Message:
    """A line that is no part of a traceback's frames."""

    text: str
    raised: str | None = None  # the exception's type, if the line ends a traceback
    stack: Stack = ()


@dataclass(frozen=True)
class LateFrame:
    """pytest names the innermost frame after the exception."""

    frame: SourceLine


class Tracebacks:
    def __init__(self) -> None:
        self.header_line: int | None = None  # of the open traceback, if it has a header
        self._is_open = False
        self._frames: deque[SourceLine] = deque(maxlen=_MOST_FRAMES)
        self._prefix: re.Pattern[str] | None = None
        self._indent = 0
        self._awaits_source = False
        self._stray_lines = 0
        self._thread: str | None = None  # the kind of thread whose stack faulthandler is printing
        self._script_line: str | None = None  # the last of TorchScript's listing, while one is open
        self._in_pytest_report = False
        self._pytest_function: str | None = None
        self._pytest_source: str | None = None

    @property
    def stack(self) -> Stack:
        return tuple(reversed(self._frames) if self._thread else self._frames)

    @property
    def is_current_thread(self) -> bool:
        return self._thread in ("Current thread", "Stack")

    def close(self) -> Stack:
        stack = self.stack
        self._frames.clear()
        self.header_line = self._prefix = self._thread = self._script_line = None
        self._is_open = self._awaits_source = False
        return stack

    def read(self, line: LogLine) -> Message | LateFrame | None:
        """None for a line that belongs to a traceback's frames."""
        text = line.text
        if self._prefix and (prefix := self._prefix.match(text)):
            text = text[prefix.end() :]
        bare = text.strip()
        if not bare or self._read_structure(line.number, text):
            return None
        if self._in_pytest_report and line.mark != "E":
            return self._read_pytest_listing(line, text)
        if not self._is_open:
            return Message(bare)
        if self._thread:
            self.close()
            return Message(bare)
        if self._script_line is not None and _SCRIPT_SOURCE.match(text) and not exception_name(bare):
            if bare.endswith("<--- HERE"):
                self._set_source(self._script_line)
            self._script_line = bare
            return None
        return self._read_body(text)

    def _open(self, before: str) -> None:
        self.close()
        self._is_open, self._stray_lines = True, 0
        self._learn_prefix(before)

    def _learn_prefix(self, before: str) -> None:
        """Whatever stands before a traceback's first lines stands before the rest too, with other numbers."""
        if before.strip() and len(before) < _LONGEST_SOURCE:
            parts = re.split(r"\d+", before.rstrip())
            self._prefix = re.compile(r"\d+".join(map(re.escape, parts)) + " ?")

    def _read_structure(self, number: int, text: str) -> bool:
        if "(most recent call " in text:
            if header := _HEADER.search(text):
                before = text[: header.start()]
                self._open("" if _IPYTHON_TITLE.fullmatch(before) else before)
                self.header_line = number
                return True
            if _SCRIPT_HEADER in text:
                self._open(text.partition(_SCRIPT_HEADER)[0])
                self._script_line = ""
                return True
            if thread := _THREAD.search(text):
                self._open(text[: thread.start()])
                self._thread = thread[1]
                return True
        if 'File "' in text and (frame := _FRAME.search(text)):
            before = text[: frame.start()]
            if not self._is_open:
                self._open(before)
            elif not self._prefix:
                self._learn_prefix(before)
            self._add(frame, indent=1 if before.strip() else len(before))
            return True
        if _PYTEST_TITLE.match(text):
            self.close()
            self._in_pytest_report = True
            return True
        if self._in_pytest_report and _PYTEST_END.match(text):
            self.close()
            self._in_pytest_report = False
        return False

    def _add(self, frame: re.Match[str], indent: int) -> None:
        self._frames.append(SourceLine(frame["file"], int(frame["line"] or 0), frame.groupdict().get("function")))
        self._indent, self._awaits_source, self._stray_lines = indent, True, 0

    def _set_source(self, text: str) -> None:
        if self._frames:
            self._frames[-1] = replace(self._frames[-1], text=text.strip()[:_LONGEST_SOURCE])
        self._awaits_source = False

    def _read_body(self, text: str) -> Message | None:
        bare = text.strip()
        indent = len(text) - len(text.lstrip())
        if raised := exception_name(bare) or self._unusual_exception(bare, indent):
            return Message(bare, raised, self.close())
        if frame := _other_frame(bare):
            self._add(frame, indent)
        elif self._frames and (numbered := _NUMBERED_SOURCE.match(bare)) and (indent or numbered["arrow"]):
            if numbered["arrow"]:
                self._set_source(numbered["text"] or "")
        elif self._frames and indent > self._indent:
            if self._awaits_source:
                self._set_source(bare)
        else:
            self._stray_lines += 1
            if self._stray_lines > _MOST_STRAY_LINES:
                self.close()
            return Message(bare)
        return None

    def _unusual_exception(self, text: str, indent: int) -> str | None:
        """The type of an exception whose name does not say that it is one. Other output may look much the same."""
        found = _UNUSUAL_EXCEPTION.match(text) if self._frames and indent <= self._indent else None
        if not found or (found["word"] and (self._stray_lines or found["word"] in _LOG_WORDS)):
            return None
        return found[found.lastindex or 0]

    def _read_pytest_listing(self, line: LogLine, text: str) -> Message | LateFrame | None:
        bare = text.strip()
        self._is_open = True
        if line.mark == ">":
            self._pytest_source = bare[:_LONGEST_SOURCE]
        elif function := _PYTEST_FUNCTION.match(bare):
            self._pytest_function = function[1]
        elif last := _PYTEST_LAST_FRAME.match(bare):
            self.close()
            return LateFrame(SourceLine(last["file"], int(last["line"]), self._pytest_function, self._pytest_source))
        elif frame := _other_frame(bare):
            self._add(frame, indent=0)
            if not frame["function"]:
                self._frames[-1] = replace(self._frames[-1], function=self._pytest_function)
                self._set_source(self._pytest_source or "")
        elif text[0].isspace():
            if self._awaits_source:
                self._set_source(bare)
        elif " = " not in bare:  # not the value of an argument or a local
            return self._read_body(text)
        return None


def _other_frame(text: str) -> re.Match[str] | None:
    return next((frame for pattern in _OTHER_FRAMES if (frame := pattern.match(text))), None)
