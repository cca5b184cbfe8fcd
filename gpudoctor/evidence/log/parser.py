"""Reads a log line by line, and gives each message the context that the lines around it hold."""

import re
from dataclasses import dataclass, field, replace

from gpudoctor.evidence.log.blocks import Block
from gpudoctor.evidence.log.cuda import with_place
from gpudoctor.evidence.log.events import AutogradNode, LogEvent
from gpudoctor.evidence.log.fold import EventFolder, message_of
from gpudoctor.evidence.log.last_words import LastWords
from gpudoctor.evidence.log.lines import LogLine, printed_lines
from gpudoctor.evidence.log.messages import can_be_handled, continued, read_message
from gpudoctor.evidence.log.rules import RELAYS, WRAPPER, announces_fall_back, says_recovered
from gpudoctor.evidence.log.survival import LOST_WORKER, Survival
from gpudoctor.evidence.log.tracebacks import LateFrame, Message, Tracebacks
from gpudoctor.evidence.outcome import Outcome

_MOST_PROCESSES = 512
_MOST_SANITIZER_CHARACTERS = 4_000_000
_RECOVERY_REACH = 3  # messages after an error, in which "retrying" is taken to be about it
_CONTROL_FLOW = ("StopIteration", "CancelledError", "Empty")
# Python prints what these raise, and goes on: finalizers, multiprocessing's tracker, asyncio's closing of a socket.
_HOUSEKEEPING = re.compile(r" (?:_run_finalizers|_exitfunc|_call_connection_lost)$|[/\\]resource_tracker\.py main$")
_SESSION_CLOSED = "CancelledError: Enqueue operation was cancelled"  # TensorFlow stops its feeding threads so
_WRAPPED_LINES = 6  # that a terminal may make of one warning
_CONTINUATION_REACH = 8  # messages after an exception that may still be its text

SANITIZER_LINE = re.compile(r"(?<!=)=========(?: (?!.*===$)|$)")
_NOTEBOOK_SOURCE = re.compile(r'\s*"source": \[\s*$')
_IGNORED_EXCEPTION = re.compile(
    r"Exception ignored |--- Logging error ---|Error in atexit|.*Jax plugin configuration error"
    r"|A matching Triton is not available"
)
_ANOMALY = re.compile(r"Error detected in (\w{1,200})\. (?:Traceback of forward|No forward pass)")
# vLLM reports its engine's ordinary exit as a death. A real one also raises in the call that was waiting.
_ALL_ANSWERED = "Processed prompts: 100%"
_ENGINE_EXIT = re.compile(r"Engine core proc \w+ died unexpectedly|Worker VllmWorkerProcess .{0,30}exit code: -15")
_KILLS_ITSELF = "Received sigquit from a child"  # SGLang then sends SIGKILL to all its processes
_WRAPPED = " " * 24  # Rich's log handler breaks a message into a column that starts beyond this
_VAGUE_NCCL_ERROR = re.compile(r"NCCL [eE]rror.{0,200}(?:internal|unhandled system) error")
_STALE_HANDLE = (1, 201, 709)  # what calls return once the runtime has been torn down
_RELEASE = re.compile(r".*(?:\bcu\w*(?:Free|Close|Destroy|Unregister)|::deallocate::|\d destroying )")
_HYDRA_EXITS = "HYDRA_FULL_ERROR=1 for a"  # after a traceback that lacks its outer frames, and so looks caught
_BAD_REQUEST = re.compile(r'HTTP/1\.1" 4(?:00|22)\b')  # a server turns one request away, and goes on
_PYTHON_WARNING = re.compile(r":\d+: \w*Warning: ")
_END_OF_TORCH_WARNING = re.compile(r"\(Triggered\b|^internally at\b")
_CODE_THAT_AWAITS_PEERS = re.compile(r"\b(?:torch|vllm|sglang[/\\]srt)[/\\]distributed[/\\]")
_RANK_IN_TEXT = re.compile(
    r"(?:\[|\) |\d )Rank (\d{1,6})\]|\btask (\d{1,6}): |^Rank (\d{1,6}) \w+ed with"
    r"|\b(?:on rank |process (?:rank |.{0,80} rank=))(\d{1,6})\b"
)
_RELAYED_RANK = re.compile(r"\(RANK (\d{1,6})\)$")  # torch's checkpointing has every rank print the failed ones' errors
_LOCAL_RANK = re.compile(r"\) local_rank: (\d{1,6})")
_TORCHRUN_RANK = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,6})\)")


@dataclass
class _Process:
    tracebacks: Tracebacks = field(default_factory=Tracebacks)
    held: LogEvent | None = None  # its latest event, which the next lines may still change
    header: LogLine | None = None  # of its open traceback
    messages_since: int = 0
    excused_at: int | None = None  # `messages_since` at a notice that the next traceback does no harm
    warning_at: int | None = None  # the line of a Python warning whose end has not been seen
    autograd_node: str | None = None  # named by a warning whose stack is being read


class LogReader:
    def __init__(self) -> None:
        self.folder = EventFolder()
        self.sanitizer_lines: list[tuple[int, str]] = []
        self.sanitizer_room = _MOST_SANITIZER_CHARACTERS
        self.autograd_node: AutogradNode | None = None
        self._processes: dict[int | str | None, _Process] = {}
        self._survival = Survival()
        self._gave_up_at = 0
        self._reason: LogEvent | None = None  # the complaint that the first ending followed
        self._all_answered = self._has_ended = self._kills_itself = False
        self._last_words = LastWords()
        self._nccl_warning: LogLine | None = None
        self._in_notebook_source = False
        self._global_ranks: dict[int, int] = {}
        self._summary_rank: int | None = None
        self._last_rank: int | None = None  # of the latest line with a level
        self._just_opened: _Process | None = None

    def read(self, block: Block) -> None:
        for number, raw in enumerate(block.data.decode(errors="replace").split("\n"), block.first_line):
            if self._in_notebook_source:
                self._in_notebook_source = raw.lstrip().startswith('"') or not raw
            elif _NOTEBOOK_SOURCE.match(raw):
                self._in_notebook_source = True
            elif raw:
                for line in printed_lines(number, raw):
                    self._read_line(line)

    def skip(self) -> None:
        """Lines were left out here, so nothing that is open goes on."""
        for process in self._processes.values():
            self._release(process)
        self._processes.clear()
        self._in_notebook_source = self._all_answered = self._kills_itself = False

    def finish(self, lines: int) -> tuple[tuple[LogEvent, ...], LogEvent | None]:
        """The events, and the last words of a log that shows no other failure that could have ended it."""
        for source, process in self._processes.items():
            self._end_forward_stack(process)
            self._report_cut_traceback(process, source if isinstance(source, int) else None)
        self.skip()
        events = self._survival.with_workers_excused(_with_repeats_excused(self.folder.events()))
        ended_at = max([self._gave_up_at, *(each.line for each in events if each.role == "ending" or each.exit_status)])
        # A program that checked such a call would have stopped at the first to fail.
        releases = [each for each in events if each.cuda_error in _STALE_HANDLE and _RELEASE.match(each.text)]
        if not ended_at and sum(each.count for each in releases if not each.exception) > 1:
            events = [replace(each, role="handled", outlived=True) if each in releases else each for each in events]
        final = self._last_words.at_end(lines)
        failed_at = max((each.line for each in (*events, final) if each and each.role == "failure"), default=0)
        events = [self._in_hindsight(event, ended_at, failed_at) for event in events]
        roles = {each.role for each in events if each.stack or not (each.outlived and each.is_plain)} - {"handled"}
        last = self._reason if roles == {"ending"} else None if roles else final
        if last and (roles or last.role == "ending"):
            return tuple(sorted((*events, last), key=lambda event: event.line)), None
        return tuple(events), last

    def _read_line(self, line: LogLine) -> None:
        if line.text.startswith("wandb:  "):  # its summary of a run, dead or not, reads like progress
            return
        if "=========" in line.text and (start := SANITIZER_LINE.search(line.text)):
            self.sanitizer_room -= len(line.text) + 100
            if self.sanitizer_room > 0:
                self.sanitizer_lines.append((line.number, line.text[start.start() :]))
            return
        if line.level:
            self._last_rank = line.rank
        process = self._process(line.source)
        self._follow_header(process, line)
        part = process.tracebacks.read(line)
        if isinstance(part, Message):
            self._read_message(process, line, part)
            _follow_wrapped_warning(process, line)
        elif process.held and isinstance(part, LateFrame):
            process.held = replace(process.held, stack=(*process.held.stack, part.frame))
        elif process.held and process.tracebacks.is_current_thread and not process.held.exception:
            process.held = replace(process.held, stack=process.tracebacks.stack)

    def _follow_header(self, process: _Process, line: LogLine) -> None:
        """A logger puts its rank and level before a traceback's first line only."""
        opener, self._just_opened = self._just_opened, None
        if "Traceback (most recent call last)" in line.text:
            self._end_forward_stack(process)
            process.header, self._just_opened = line, process
        elif opener and opener is not process and line.source is None and line.text.lstrip().startswith("File "):
            opener.tracebacks.close()
            process.header, opener.header = opener.header, None

    def _process(self, source: int | str | None) -> _Process:
        if source not in self._processes:
            if len(self._processes) >= _MOST_PROCESSES:
                self._release(self._processes.pop(next(iter(self._processes))))
            self._processes[source] = _Process()
        return self._processes[source]

    def _read_message(self, process: _Process, line: LogLine, message: Message) -> None:
        if process.autograd_node and process.tracebacks.stack:
            self._end_forward_stack(process)
        # The rest of an error's own line is no new message.
        is_wrapped = bool(process.held) and not process.messages_since and line.text.startswith(_WRAPPED)
        process.messages_since += bool(message.raised) or not is_wrapped
        if message.raised and (header := process.header):
            relayed = _RELAYED_RANK.search(header.text)
            rank = int(relayed[1]) if relayed else header.rank if line.rank is None else line.rank
            if relayed and process.held and process.held.role == "ending":  # which has the program's own frames
                message = replace(message, stack=(*process.held.stack, *message.stack))
            line, process.header = replace(line, rank=rank, level=line.level or header.level), None
        is_near = message.raised and process.messages_since <= _CONTINUATION_REACH
        wrapper = process.held if is_near and process.held and WRAPPER.match(process.held.text) else None
        if wrapper:
            message, process.held = replace(message, stack=(*wrapper.stack, *message.stack)), None
        event = read_message(message.text, line.level, message.raised)
        held = process.held if process.messages_since <= _RECOVERY_REACH and not message.raised else None
        is_refusal = held and held.is_plain and held.was_caught and _BAD_REQUEST.search(message.text)
        if (
            held
            and can_be_handled(held)
            and (not event or event.role == "handled")
            and (is_refusal or says_recovered(message.text.lower()))
        ):
            process.held = replace(held, role="handled", outlived=True)
        is_new = bool(event and event.exception) or process.messages_since > _CONTINUATION_REACH
        if (not is_new and _continue_held(process, line, message.text) and event) or event is None:
            self._read_ordinary(process, line, message.text)
            return
        event = replace(event, line=line.number, stack=message.stack, rank=self._rank(line, message.text))
        if (warning := self._nccl_warning) and event.exception and _VAGUE_NCCL_ERROR.search(event.text):
            # What "Last error:" repeats, where torch prints that.
            event = replace(event, line=warning.number, text=warning.text.partition("NCCL WARN ")[2], detail=event.text)
        is_bare_timeout = event.exception == "TimeoutError" and event.text.endswith("TimeoutError")
        if is_bare_timeout and any(_CODE_THAT_AWAITS_PEERS.search(frame.file) for frame in event.stack[-1:]):
            event = replace(event, outcome=Outcome.HANG)
        is_chore = any(_HOUSEKEEPING.search(f"{frame.file} {frame.function}") for frame in event.stack[:2])
        is_chore = is_chore or (_SESSION_CLOSED in event.text and (event.was_caught or event.ended_a_side_thread))
        is_ignored = is_chore or process.excused_at == process.messages_since - 1 or event.text == "SystemExit: 0"
        is_ignored = is_ignored or bool(wrapper and wrapper.role == "handled")
        is_exit = self._all_answered and _ENGINE_EXIT.match(event.text)
        if (can_be_handled(event) or LOST_WORKER in event.text) and (is_ignored if event.exception else is_exit):
            event = replace(event, role="handled")
        if self._kills_itself and event.exit_status in (-9, 137) and event.rank is None:
            event = replace(event, outcome=Outcome.ERROR, role="ending")
        self._kills_itself = _KILLS_ITSELF in event.text or (self._kills_itself and event.role == "ending")
        if event.role == "handled":
            self._last_words.moved_on_at = line.number
        elif event.role == "ending" and not self._has_ended:
            self._has_ended = True
            self._reason = self._last_words.reason_for(event)
        self._release(process)
        process.held, process.messages_since, process.excused_at = event, 0, None

    def _read_ordinary(self, process: _Process, line: LogLine, text: str) -> None:
        held = process.held
        self._survival.follow(line, text, self._has_ended)
        if not _IGNORED_EXCEPTION.match(text):
            self._last_words.follow(line, text, self._rank(line, text))
        if held and _gives_way(held, text):
            process.held = replace(held, role="ending")  # a bare TimeoutError, say: the next one gives the reason
        elif _IGNORED_EXCEPTION.match(text):
            process.excused_at = process.messages_since
        elif "Error detected" in text and (anomaly := _ANOMALY.search(text)):
            process.tracebacks.close()
            process.autograd_node = anomaly[1]
        elif summary := _TORCHRUN_RANK.match(text):
            self._summary_rank = int(summary[1])
            if len(self._global_ranks) < _MOST_PROCESSES:
                self._global_ranks.setdefault(int(summary[2]), self._summary_rank)
        elif "NCCL WARN " in text and not says_recovered(text.lower()):
            self._nccl_warning = replace(line, text=text[:500])
        elif _HYDRA_EXITS in text:
            self._gave_up_at = line.number
        elif text.startswith("Processed prompts:"):
            self._all_answered = text.startswith(_ALL_ANSWERED)

    def _rank(self, line: LogLine, text: str) -> int | None:
        if text.startswith(("exitcode ", "slurmstepd: ")):  # srun labels its daemon's lines as a node's first task's
            return self._summary_rank if text.startswith("exitcode ") else None
        if line.rank is None and text.startswith(")"):  # the end of a message with a module printed in it
            return self._last_rank
        named = _RANK_IN_TEXT.search(text) if line.rank is None else None
        return int(named[named.lastindex or 0]) if named else line.rank

    def _release(self, process: _Process) -> None:
        if process.held:
            self.folder.add(process.held)
            process.held = None

    def _end_forward_stack(self, process: _Process) -> None:
        if process.autograd_node:
            node = AutogradNode(process.autograd_node, process.tracebacks.close())
            self.autograd_node, process.autograd_node = self.autograd_node or node, None

    def _report_cut_traceback(self, process: _Process, rank: int | None) -> None:
        tracebacks = process.tracebacks
        if tracebacks.header_line is not None and process.excused_at != process.messages_since:
            text = "Traceback (most recent call last), cut off before its exception"
            self.folder.add(
                LogEvent(tracebacks.header_line, text, Outcome.ERROR, stack=tracebacks.stack, rank=rank, role="ending")
            )

    def _in_hindsight(self, event: LogEvent, ended_at: int, failed_at: int) -> LogEvent:
        """Adds what only later lines could tell."""
        if local := _LOCAL_RANK.search(event.text):
            event = replace(event, rank=self._global_ranks.get(int(local[1]), int(local[1])))
        return self._survival.in_hindsight(event, ended_at, failed_at)


def _gives_way(held: LogEvent, text: str) -> bool:
    """Whether the text chains another exception to one that has no message of its own."""
    is_control_flow = held.exception in _CONTROL_FLOW and text.startswith("During handling")
    is_bare = held.text.rpartition(".")[2].removesuffix(":") == held.exception
    is_cause = text.startswith(("The above exception was the direct cause", "-- Process "))  # Python, torch's spawn
    return (is_bare and (is_control_flow or is_cause)) or (is_cause and held.is_plain and held.exception in RELAYS)


def _follow_wrapped_warning(process: _Process, line: LogLine) -> None:
    """A warning of torch's has a known start and end, so an error between them is a part of its text."""
    if "Warning: " in line.text and _PYTHON_WARNING.search(line.text):
        process.warning_at = line.number
    if process.warning_at is None or not _END_OF_TORCH_WARNING.search(line.text):
        return
    start, held, process.warning_at = process.warning_at, process.held, None
    is_inside = held and line.number - _WRAPPED_LINES <= start < held.line
    if held and is_inside and not held.exception and can_be_handled(held):
        process.held = replace(held, role="handled")


def _with_repeats_excused(events: list[LogEvent]) -> list[LogEvent]:
    """A notice of recovery marks only the error just before it, but answers for a run of errors like that one."""
    handled = [event for event in events if event.role == "handled"]
    survived_at = {message_of(event): event.last_line or event.line for event in handled}
    survived_at |= {(event.rank, event.outcome): event.line for event in handled if event.outlived}

    def is_excused(event: LogEvent) -> bool:
        notices = (survived_at.get(key, 0) for key in (message_of(event), (event.rank, event.outcome)))
        return any(0 < line - (event.last_line or event.line) <= _RECOVERY_REACH for line in notices)

    return [replace(event, role="handled") if not event.exception and is_excused(event) else event for event in events]


def _continue_held(process: _Process, line: LogLine, text: str) -> bool:
    """Whether the line was the rest of the last error's message, which often names the real error only there."""
    if not (held := process.held):
        return False
    process.held = held = with_place(held, text)
    fell_back = held.role == "handled" and announces_fall_back(held.text.lower())  # what follows is its own failure
    is_open = (held.exception or held.role in ("library", "peer")) and not (fell_back or line.is_glog)
    is_open = is_open and (line.level in (None, "error") or bool(read_message(text, line.level)))
    if longer := continued(held, text, line.level, is_wrapped=not process.messages_since) if is_open else None:
        process.held = replace(longer, line=held.line if longer.text == held.text else line.number, rank=held.rank)
    return longer is not None
