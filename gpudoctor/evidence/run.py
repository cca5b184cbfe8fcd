"""Everything recorded about a run. A run has one attempt for each time that the program was started."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpudoctor.evidence.attached import Attachment
from gpudoctor.evidence.faults import SanitizerReport
from gpudoctor.evidence.log.events import Log
from gpudoctor.evidence.monitoring import Activity, GpuSample, Monitoring, Stall, XidEvent
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder.data import Unrecorded
from gpudoctor.evidence.replay import Replay

Side = Literal["end", "start"]
SIDES: tuple[Side, ...] = ("end", "start")
Backend = Literal["cuda", "cpu"]
# An attempt is saved as "cut-short" until it ends, so that is what remains when the supervisor itself is killed.
# It is read as "running" while that supervisor lives. An "attached" one is a look at a job that was left running.
# A "flooded" one is an initcheck of --deep, ended once the sanitizer would print no more.
Ending = Literal["exit", "stall", "timeout", "flooded", "interrupt", "cut-short", "running", "attached"]
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
DEEP_TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")  # in the order that --deep tries them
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
    passthrough: bool = False  # the output, exit status and background work were left as the program's own
    record: bool = False  # kernel launches were recorded as they happened
    replay: bool = False  # the guilty launch could be saved, with its tensors' contents, and repeated
    memory_history: bool = False  # torch kept the line that allocated each block
    poison: bool = False  # under guard pages, new tensors were filled with NaN
    deep: bool = False  # it is one of the attempts of --deep
    lacks_sanitizer: bool = False  # --deep found no compute-sanitizer to go on with
    old_sanitizer: bool = False  # or one from before 2026.4, which goes wrong when told to leave kernels out
    own_kernels: bool = False  # the sanitizer was to report nothing of torch's and NVIDIA's kernels
    after_tma: bool = False  # a first run may have used TMA, so initcheck's reports may be false

    @property
    def arms_dump(self) -> bool:
        return self.dump and not self.sanitize

    @property
    def looks_for_races(self) -> bool:
        """Whether the recordings of processes that end well are read too. Once is enough for `--deep`."""
        return self.deep and not (self.guard or self.sanitize or self.blocking)

    def describe(self) -> str:
        ways = [
            self.guard and self.backend != "cpu" and f"guard pages at the {self.guard}",
            self.guard and self.poison and "poisoned",
            self.blocking and "launches blocking",
            self.memory_history and "memory history",
            self.sanitize and f"compute-sanitizer {self.sanitize}",
        ]
        return ", ".join(way for way in ways if isinstance(way, str)) or "plain"

    def for_a_slow_start(self) -> "Settings":
        """The sanitizer patches each module as it loads, and a real library tunes itself. Both look like a stall."""
        return replace(self, stall=self.stall and self.stall * _SLOW_START_PATIENCE)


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
    monitoring: Monitoring = Monitoring()
    unrecorded: Unrecorded | None = None
    uses_tma: bool = False  # or may have. It is looked for only under --deep
    replay: Replay | None = None
    output_error: str | None = None  # why some of the output never got to where it was going
    attached: Attachment | None = None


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
