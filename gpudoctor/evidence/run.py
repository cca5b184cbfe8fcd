"""Everything recorded about a run. A run has one attempt for each time that the program was started."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpudoctor.evidence.code import Allocation, Stack
from gpudoctor.evidence.faults import Dump, InterpretedFault, SanitizerReport
from gpudoctor.evidence.log_events import Log

Side = Literal["end", "start"]
SIDES: tuple[Side, ...] = ("end", "start")
Backend = Literal["cuda", "cpu"]
Ending = Literal["exit", "stall", "timeout", "interrupt"]
# `shared` means that another job is on the GPU, so that its load says nothing about ours.
Activity = Literal["spinning", "working", "idle", "shared"]
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
_SLOW_START_PATIENCE = 5


@dataclass(frozen=True)
class Settings:
    """How one attempt was watched."""

    backend: Backend | None = None
    guard: Side | None = None
    blocking: bool = False
    sanitize: str | None = None
    dump: bool = True
    timeout: float | None = None
    stall: float | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def describe(self) -> str:
        ways = [
            self.guard and self.backend != "cpu" and f"guard pages at the {self.guard}",
            self.blocking and "launches blocking",
            self.sanitize and f"compute-sanitizer {self.sanitize}",
        ]
        return ", ".join(way for way in ways if isinstance(way, str)) or "plain"

    def for_a_slow_start(self) -> "Settings":
        """The sanitizer patches each module as it loads, and a real library tunes itself. Both look like a stall."""
        return replace(self, stall=self.stall and self.stall * _SLOW_START_PATIENCE)


@dataclass(frozen=True)
class Raised:
    """A Python exception."""

    type: str
    message: str
    stack: Stack = ()
    time: float = 0.0


@dataclass(frozen=True)
class Closing:
    """The closing synchronize of one device."""

    device: int
    finished: bool
    error: int = 0
    sticky: bool = False
    time: float = 0.0
    settled: bool = True


@dataclass(frozen=True)
class Launch:
    kernel: str
    stack: Stack


@dataclass(frozen=True)
class Crash:
    """A fatal signal, as faulthandler saw it."""

    signal: str
    stack: Stack = ()


@dataclass(frozen=True)
class Process:
    pid: int
    host: str | None = None
    rank: int | None = None
    world_size: int | None = None  # of the process group that it joined
    python: str | None = None
    probed: bool = False
    guarded: bool = False
    finished: bool = False  # it reached the probe's exit handler
    ended_at: float | None = None
    cuda_errors: tuple[Raised, ...] = ()  # caught or not
    uncaught: Raised | None = None
    crash: Crash | None = None
    closings: tuple[Closing, ...] = ()
    dump: Dump | None = None
    dumped_at: float | None = None
    stack_at_dump: Stack = ()  # only under launch blocking, where it is the launch
    interpreted_fault: InterpretedFault | None = None
    allocations: tuple[Allocation, ...] = ()  # those that bear on the fault, the latest first
    launches: tuple[Launch, ...] = ()
    switches: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ProcessStack:
    pid: int
    name: str
    stuck: bool
    stack: Stack = ()
    rank: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class Stall:
    """The state of a run that made no progress, taken before anything was killed."""

    seconds: float
    time: float
    gpu: Activity | None = None
    processes: tuple[ProcessStack, ...] = ()


@dataclass(frozen=True)
class GpuSample:
    at: float  # seconds since the start
    gpu: int
    utilization: int | None = None
    memory_utilization: int | None = None
    memory_used: int | None = None
    power: float | None = None
    power_limit: float | None = None
    shared: bool = False


@dataclass(frozen=True)
class XidEvent:
    number: int
    gpu: int
    used: bool  # the run used that GPU
    ours: bool  # and no other job did


@dataclass(frozen=True)
class Attempt:
    folder: str = ""  # inside the run's folder
    settings: Settings = Settings()
    repeat: int = 0  # under --repeat, the round that it belongs to
    started: float = 0.0
    seconds: float = 0.0
    ending: Ending | None = None  # None for evidence that no supervisor recorded, such as a lone log
    status: int | None = None  # the exit status, or minus the signal
    backend: Backend | None = None
    unprobed: bool = False  # a process ran that the probe could not enter
    killed_for_memory: bool = False
    processes: tuple[Process, ...] = ()
    stall: Stall | None = None
    samples: tuple[GpuSample, ...] = ()
    last_load: Activity | None = None  # what the GPU was doing when it was last seen busy
    xids: tuple[XidEvent, ...] = ()
    sanitizer: SanitizerReport | None = None
    log: Log | None = None  # saved as text, and read again whenever the run is opened
    skipped: str | None = None
    unable: str | None = None
    wrong_result: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    name: str
    target: tuple[str, ...]  # the words that name it on gpudoctor's command line
    attempts: tuple[Attempt, ...] = ()
    recipe: str | None = None  # a bundled name, or the path of a file
    parameters: dict[str, Any] = field(default_factory=dict)
    repeated: bool = False
    started: float = 0.0
    host: str | None = None
    user: str | None = None
    home: str | None = None
    directory: str | None = None
    job: str | None = None  # the same on every node of one cluster job
    python: str | None = None  # the interpreter that ran it, where that is known
    versions: dict[str, str] = field(default_factory=dict)
    secret_fingerprints: tuple[str, ...] = ()
    missing_nodes: tuple[str, ...] = ()  # in a bundle: the folders of its job's unsaved nodes, which stay behind
