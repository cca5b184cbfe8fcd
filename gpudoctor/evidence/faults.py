"""What the tools that watch kernels have to say: core dumps, compute-sanitizer and the CPU back end."""

from dataclasses import dataclass

from gpudoctor.evidence.code import Access, Allocation, Kernel, Stack
from gpudoctor.evidence.outcome import Outcome


@dataclass(frozen=True)
class Dump:
    """What was read from one CUDA core dump."""

    outcome: Outcome | None = None  # None when it shows no exception, as in a dump triggered during a hang
    exception: str | None = None  # in plain words: "misaligned address"
    cuda_error: int | None = None  # the error that this exception gives a program when no dump is armed
    kernel: Kernel | None = None
    access: Access | None = None
    gaps: tuple[str, ...] = ()  # one sentence for each thing that could not be read
    # What the faulting warps' threads addressed at the faulting instruction, sorted. Some may be good addresses.
    addresses: tuple[int, ...] = ()
    grid_id: int | None = None  # the driver's number for the kernel's launch, where its grid survives
    symbol: str | None = None  # the kernel's name as the cubin has it, mangled


@dataclass(frozen=True)
class SanitizerFinding:
    """All of compute-sanitizer's records for one defect, described by the first."""

    outcome: Outcome | None  # None for what does not fail a run: a warning, or an API error that may be handled
    message: str
    count: int = 1
    kernel: Kernel | None = None
    access: Access | None = None
    nearest: Allocation | None = None
    launch_stack: Stack = ()
    cuda_error: int | None = None
    fatal: bool = False  # the sanitizer ends the context after such an error
    line: int | None = None  # of the first record, in a text report
    highest_address: int | None = None  # over all the records; `access` has the lowest
    set_aside: bool = False  # an error that --deep takes to be harmless, and so has no outcome
    launched_by: str | None = None  # the name of the program or library that called CUDA, or BY_GRAPH

    @property
    def addresses(self) -> tuple[int, ...]:
        """The lowest and the highest, where they are known."""
        lowest = self.access.address if self.access else None
        return tuple(each for each in (lowest, self.highest_address) if each is not None)


@dataclass(frozen=True)
class SanitizerReport:
    findings: tuple[SanitizerFinding, ...] = ()
    refusal: str | None = None  # why nothing was checked: the program never ran, or the device was refused
    gaps: tuple[str, ...] = ()


@dataclass(frozen=True)
class InterpretedFault:
    """A bad access, a failed assertion or an endless block that the CPU back end caught."""

    outcome: Outcome
    message: str
    kernel: Kernel
    access: Access | None = None
    tensor: Allocation | None = None  # the one that the bad pointer was derived from
    tensors: tuple[Allocation, ...] = ()  # all that the kernel was given
    launch_stack: Stack = ()
