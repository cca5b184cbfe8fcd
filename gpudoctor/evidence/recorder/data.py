"""What a saved run keeps of a flight recording: the few launches that bear on its fault."""

from dataclasses import dataclass
from typing import Literal

from gpudoctor.evidence.code import Kernel, SourceLine, Stack, Variable
from gpudoctor.evidence.log.events import AutogradNode

# Why a program ran without the recorder.
Unrecorded = Literal["no-driver", "old-driver", "no-compiler", "platform", "unusable-cache", "sanitizer", "bypassed"]
# What ties the launches to the fault, the strongest first:
#   grid-id     the dump's grid id
#   arguments   the dump's kernel, grid and arguments, among the launches not known to have finished
#   kernel      its kernel alone, which had ended before the dump: every launch of it that the ring holds
#   assertion   no dump, and the kernel that a failed assertion printed, among the launches not known to have finished
#   unfinished  nothing but that they were not known to have finished
#   given       they were given the tensor beside which a stray write was found
Basis = Literal["grid-id", "arguments", "kernel", "assertion", "unfinished", "given"]
MOST_LAUNCHES = 8  # in a match


@dataclass(frozen=True)
class GraphReplay:
    stack: Stack
    number: int | None = None  # counted from 1 for each graph; None where several replays were queued


@dataclass(frozen=True)
class RecordedLaunch:
    kernel: Kernel
    stack: Stack = ()  # in a graph, of the capture
    module: str | None = None  # the path of the innermost nn.Module
    replay: GraphReplay | None = None
    node: AutogradNode | None = None
    generated_from: SourceLine | None = None
    variables: tuple[Variable, ...] = ()  # one for each pointer that could be named


@dataclass(frozen=True)
class LaunchMatch:
    """The launches that may be the guilty one, the earliest first. Those from one place count once."""

    basis: Basis
    launches: tuple[RecordedLaunch, ...] = ()
    left_out: int = 0
    stacks_lost: bool = False  # this Python's frames cannot be read, or there were too many different stacks

    @property
    def common(self) -> RecordedLaunch | None:
        """The earliest, if all had the same kernel and arguments. What holds of its tensors then holds for any."""
        is_one = len({each.kernel for each in self.launches}) == 1 and not self.left_out
        return self.launches[0] if is_one else None


@dataclass(frozen=True)
class StreamRace:
    """A launch, and work on another stream that had the same memory, with no recorded ordering between them."""

    kernel: str
    launched_at: Stack
    other: str  # a kernel's name, "a copy" or "a memset"
    other_at: Stack
    address: int  # of the tensor
    other_is_first: bool = False  # as the host queued them
