"""What gpudoctor concludes. None and empty mean "not known"."""

from dataclasses import dataclass
from typing import Literal

from gpudoctor.diagnose.known_issues import KnownIssue
from gpudoctor.diagnose.out_of_memory import MemoryUse
from gpudoctor.diagnose.verdict import Interrupted, NoOutcome, Obstacle, Skipped, Unable, Verdict, unreachable
from gpudoctor.evidence.code import Access, Allocation, Kernel, SourceLine, Stack, Variable
from gpudoctor.evidence.collectives.data import Call
from gpudoctor.evidence.cures import Cure
from gpudoctor.evidence.faults import SanitizerFinding
from gpudoctor.evidence.log.events import AutogradNode, LogEvent
from gpudoctor.evidence.monitoring import Activity, GpuSample, ProcessStack, State
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.recorder.data import GraphReplay, LaunchMatch, RecordedLaunch, StreamRace
from gpudoctor.evidence.replay import BadValue, Replay
from gpudoctor.evidence.run import Backend, Side

CauseKind = Literal[
    "wrapped-offset", "negative-index", "tile-overrun", "misaligned-view", "use-after-free", "failed-assertion"
]
CheckName = Literal["guard", "cpu", "memcheck", "initcheck", "racecheck", "synccheck"]


@dataclass(frozen=True)
class GivenTensor:
    """A tensor that the guilty kernel got a pointer into."""

    argument: str
    allocation: Allocation
    pointer: int
    other_sites: tuple[SourceLine, ...] = ()  # of earlier tensors at the same address, any of which it may have been
    variable: Variable | None = None

    @property
    def is_inferred(self) -> bool:
        """Whether its memory may have changed hands between the launch and the error."""
        return self.variable.inferred if self.variable else self.allocation.inferred


@dataclass(frozen=True)
class Miss:
    """Where a bad access lies, seen from the tensor that it was meant for."""

    tensor: GivenTensor
    where: Literal["before", "after", "inside"]
    distance: int  # in bytes: from the start back to the lowest access, or from the end to the end of the highest
    inferred: bool


@dataclass(frozen=True)
class LikelyCause:
    kind: CauseKind
    text: str
    evidence: str


@dataclass(frozen=True)
class StackGroup:
    """Processes that are at the same place."""

    processes: tuple[ProcessStack, ...]
    odd_one_out: bool = False


@dataclass(frozen=True)
class RankCalls:
    """Ranks that made the same call at the same line, in the collective that holds the job up."""

    ranks: tuple[int, ...]
    group: str
    call: Call | None
    late: bool = False  # they have not made it, and `call` is their last in the group
    odd_one_out: bool = False


@dataclass(frozen=True)
class AttachedJob:
    """How a running job stood while `attach` watched it."""

    state: State
    seconds: float
    gpu: Activity | None = None


@dataclass(frozen=True)
class Victim:
    text: str
    rank: int | None = None
    line: int | None = None  # in the log
    count: int = 1


@dataclass(frozen=True)
class Check:
    """A check that the user asked for: guard pages, the CPU back end, or one of compute-sanitizer's tools."""

    name: CheckName
    ran: bool
    reason: str | None = None  # why not


@dataclass(frozen=True)
class Diagnosis:
    outcome: Outcome | None  # None where `verdict` is no outcome
    message: str | None = None
    backend: Backend | None = None
    cuda_error: int | None = None
    sticky: bool | None = None
    exception: str | None = None  # the Python type
    exit_status: int | None = None
    xid: int | None = None
    kernel: Kernel | None = None
    access: Access | None = None
    miss: Miss | None = None
    tensors: tuple[GivenTensor, ...] = ()
    guard: Side | None = None
    launched_at: Stack = ()
    launch_inferred: bool = False
    surfaced_at: Stack = ()
    unseen: bool = False  # the program never reported the fault
    autograd_node: AutogradNode | None = None
    causes: tuple[LikelyCause, ...] = ()
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    log_event: LogEvent | None = None
    victims: tuple[Victim, ...] = ()
    stalled_s: float | None = None
    gpu_activity: Activity | None = None
    stacks: tuple[StackGroup, ...] = ()
    findings: tuple[SanitizerFinding, ...] = ()
    samples: tuple[GpuSample, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    notes: tuple[str, ...] = ()
    skipped: str | None = None
    unable: str | None = None
    interrupted: bool = False
    seconds: float | None = None
    obstacle: Obstacle | None = None  # the kind of `unable`
    checks: tuple[Check, ...] = ()
    cures: tuple[Cure, ...] = ()
    found_no_gpu: bool = False  # the program asked for a GPU, got none, and went on without
    maybe_another_job: bool = False  # the context died of a fault that another job may have caused
    module: str | None = None  # the path of the nn.Module that launched it
    graph_replay: GraphReplay | None = None
    generated_from: SourceLine | None = None
    candidates: LaunchMatch | None = None  # where the recording leaves more than one launch
    replay: Replay | None = None
    memory: MemoryUse | None = None  # after an out-of-memory error
    collectives: tuple[RankCalls, ...] = ()
    attached: AttachedJob | None = None
    stream_races: tuple[StreamRace, ...] = ()
    deep: bool = False  # `checks` has all of those of --deep
    has_python: bool = True  # without it, no rerun can find a launching line
    uses_tma: bool = False
    gpu_use_unknown: bool = False  # neither probed nor recorded, and never seen on a GPU
    last_launch: RecordedLaunch | None = None  # of a process that was killed: how far it got, and no cause
    sites: tuple[RecordedLaunch, ...] = ()  # of a plain run's launches, for a later finding that has no stack

    @classmethod
    def of(cls, verdict: NoOutcome) -> "Diagnosis":
        match verdict:
            case Skipped(reason):
                return cls(None, skipped=reason)
            case Unable(reason, obstacle):
                return cls(None, unable=reason, obstacle=obstacle)
            case Interrupted():
                return cls(None, interrupted=True)
        return unreachable(verdict)

    @property
    def verdict(self) -> Verdict:
        """`outcome`, `skipped`, `unable` and `interrupted`, which the JSON has side by side, as one value to match."""
        if self.outcome:
            return self.outcome
        if self.skipped:
            return Skipped(self.skipped)
        return Unable(self.unable, self.obstacle or "cannot-run") if self.unable else Interrupted()

    @property
    def judged(self) -> bool:
        """Whether the verdict is an outcome."""
        return isinstance(self.verdict, Outcome)

    @property
    def failed(self) -> bool:
        return self.judged and self.outcome is not Outcome.OK

    @property
    def bad_values(self) -> tuple[BadValue, ...]:
        return self.replay.bad_values if self.replay else ()

    @property
    def is_explained(self) -> bool:
        """Whether a kernel's fault has its launching line and its bad value, so that no rerun can add much."""
        if not self.launched_at or self.launch_inferred:
            return False
        return self.outcome is not Outcome.ILLEGAL_ACCESS or any(each.confirmed for each in self.bad_values)

    @property
    def is_from_a_pattern(self) -> bool:
        """Whether it is a stray write that raised no fault, so that its kernel is only suspected."""
        return self.miss is not None and self.guard is not None and self.sticky is False and not self.findings

    @property
    def blame(self) -> Literal["software", "hardware"] | None:
        """A hang, a crash or an unexplained dead context can be either."""
        if self.outcome is Outcome.HARDWARE:
            return "hardware"
        is_outside = any(cure.origin in ("network", "outside signal", "hardware") for cure in self.cures)
        if is_outside or self.maybe_another_job or (self.log_event and self.log_event.role == "peer"):
            return None
        undecided = (Outcome.HANG, Outcome.CONTEXT_CORRUPTION, Outcome.CRASH, Outcome.TIMEOUT)
        if not self.failed or (self.outcome in undecided and self.kernel is None):
            return None
        return "software"

    @property
    def signature(self) -> tuple[Outcome | None, int | None, str | None]:
        """Equal for two runs that fail in the same way.

        A dead context raises whichever exception the next call happens to use, so there the type is left out.
        """
        is_device_fault = self.sticky or self.outcome is Outcome.HANG
        return self.outcome, self.cuda_error, None if is_device_fault else self.exception
