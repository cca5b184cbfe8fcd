"""The rows about the guilty launch: where it came from, the value that led it astray, and its replay."""

from collections.abc import Iterator, Sequence

from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.frames import is_after_recipe, own_frame, own_frames, place
from gpudoctor.evidence.recorder.data import GraphReplay, LaunchMatch
from gpudoctor.evidence.replay import BadValue, Replay, Suspect
from gpudoctor.report.lines import Row, StyledLine, code_line, stack_lines, where

_SUSPECTS: dict[Suspect, str] = {
    "padding": "That is a usual mark for padding, which the kernel took for an index.",
    "sentinel": "That is an integer type's limit, often a mark for a missing value.",
    "float-bits": "Its bits are those of an everyday float: the memory may hold floats, or have been overwritten.",
    "wrapped": "The offset that it gives has also wrapped in 32 bits.",
}
_SINGULAR = {"rows": "row", "elements": "element", "entries": "entry"}
_PASSES = (
    "The launch passes by itself, on its memory as it was after the fault. That leaves a race, memory that was freed "
    "or overwritten, an earlier kernel, or the hardware."
)

_GUESSES = {
    "unfinished": "The last launches that had not been seen to finish:",
    "given": "The program's own kernels that were given this tensor:",
}


def launch_rows(diagnosis: Diagnosis) -> Iterator[Row]:
    lines = stack_lines(diagnosis.launched_at, "(inferred)" if diagnosis.launch_inferred else "")
    if diagnosis.module:
        lines.append(StyledLine(f"in the module {diagnosis.module}", wraps=False))
    if diagnosis.graph_replay:
        lines.append(StyledLine(_graph_text(diagnosis.graph_replay), wraps=False))
    yield "Launched at", [] if diagnosis.candidates and diagnosis.candidates.basis not in _GUESSES else lines
    yield "Model line", [code_line(diagnosis.generated_from)] if diagnosis.generated_from else []
    if diagnosis.candidates and (not diagnosis.launched_at or diagnosis.candidates.basis not in _GUESSES):
        yield from _candidate_rows(diagnosis.candidates)
    if (node := diagnosis.autograd_node) is not None:
        yield "Backward of", [StyledLine(node.name, "bold"), *stack_lines(node.forward_stack)[:1]]
    if (last := diagnosis.last_launch) is not None:
        lines = stack_lines(last.replay.stack if last.replay else last.stack)
        remark = f"Its last launch was {last.kernel.name}. It ended later, so that need not be the cause."
        yield "Got as far as", [*lines, StyledLine(remark, "dim")]
    launch, surface = own_frames(diagnosis.launched_at), own_frames(diagnosis.surfaced_at)
    if is_after_recipe(diagnosis.surfaced_at):
        yield "Surfaced at", [StyledLine("the synchronize after the recipe had returned")]
    elif not diagnosis.sticky:
        yield "Raised at", stack_lines(diagnosis.surfaced_at)
    elif launch and surface and not diagnosis.graph_replay and place(launch[-1]) == place(surface[-1]):
        yield "Surfaced at", [StyledLine("the same line")]
    elif surface:
        yield (
            "Surfaced at",
            stack_lines(diagnosis.surfaced_at, "(not the cause)" if launch else "(may not be the cause)"),
        )
    elif diagnosis.unseen:
        yield "Surfaced at", [StyledLine("nowhere: the program exited 0 and reported no error")]


def bad_value_text(bad: BadValue) -> str:
    index = f"[{', '.join(map(str, bad.index))}]" if bad.index else ""
    subject = bad.tensor + index if " " not in bad.tensor or not index else f"element {index} of {bad.tensor}"
    text = f"{subject} is {bad.value:,}"
    if bad.bound is not None:
        noun, space, rest = bad.unit.partition(" ")
        unit = _SINGULAR.get(noun, noun) + space + rest if bad.bound == 1 else bad.unit
        text += f", and {bad.target} has {bad.bound:,} {unit}" if bad.target else f", and must be below {bad.bound:,}"
    elif bad.target:
        text += f", and it indexes {bad.target}"
    return text


def bad_value_rows(values: Sequence[BadValue]) -> Iterator[Row]:
    for bad in values:
        others = f" and in {bad.others:,} more that are out of range" * bool(bad.others)
        proof = f"With {bad.replacement:,} there{others}, the launch passes."
        lines = [StyledLine(f"{bad_value_text(bad)}{'.' if bad.confirmed else ' (inferred)'}", "bold")]
        lines += [StyledLine(proof)] * bad.confirmed + ([StyledLine(_SUSPECTS[bad.suspect])] if bad.suspect else [])
        if bad.last_use:
            frame = own_frame(bad.last_use.stack)
            at = f" at   {code_line(frame).text}" if frame else ""
            lines.append(StyledLine(f"Its memory was last given to {bad.last_use.what}{at}", wraps=False))
        yield "Bad value", lines


def replay_rows(replay: Replay | None) -> Iterator[Row]:
    if replay is None:
        return
    if replay.reproduced is None:
        text = f"The launch was {'saved and not replayed' if replay.saved else 'not saved'}. {replay.reason}"
    else:
        text = "The launch faults again by itself." if replay.reproduced else _PASSES
    partial = StyledLine("Some of its memory could not be read, and was zero.")
    yield "Replay", [StyledLine(text), *[partial] * replay.is_partial]


def _graph_text(replay: GraphReplay) -> str:
    frame = own_frame(replay.stack)
    which = f", on its {_ordinal(replay.number)} replay" if replay.number else ""
    return f"in a CUDA graph{which}" + (f", at   {code_line(frame).text}" if frame else "")


def _candidate_rows(match: LaunchMatch) -> Iterator[Row]:
    is_guess = match.basis in _GUESSES
    lines = [StyledLine(_GUESSES.get(match.basis, "One of these:"))]
    for launch in match.launches:
        frames = own_frames(launch.stack or (launch.replay.stack if launch.replay else ()))
        words = [launch.kernel.name] * (is_guess or not frames) + [code_line(frame).text for frame in frames[-1:]]
        words += [f"from {where(frame)}" for frame in frames[-2:-1]]
        lines.append(StyledLine("   ".join(words), wraps=False))
    if match.left_out:
        lines.append(StyledLine(f"and {match.left_out} more", "dim"))
    yield "Suspects" if is_guess else "Launched at", lines


def _ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"
