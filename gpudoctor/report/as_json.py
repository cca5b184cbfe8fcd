"""Diagnoses as JSON. docs/outcomes.md lists the fields, whose names are a contract."""

import json
from collections.abc import Sequence
from typing import Any

from gpudoctor.diagnose.diagnosis import Diagnosis, GivenTensor
from gpudoctor.diagnose.frames import own_frame
from gpudoctor.diagnose.out_of_memory import MemoryUse
from gpudoctor.diagnose.rates import Rate, Repeats
from gpudoctor.diagnose.result import Result
from gpudoctor.evidence.code import Kernel, Stack
from gpudoctor.evidence.codec import encode
from gpudoctor.evidence.recorder.data import GraphReplay, RecordedLaunch, StreamRace
from gpudoctor.evidence.replay import BadValue, Replay
from gpudoctor.report.collective_rows import collective_json
from gpudoctor.report.launch_rows import bad_value_text
from gpudoctor.report.memory_rows import access_text
from gpudoctor.report.stream_rows import race_advice, race_text

SCHEMA = 1


def document(**fields: Any) -> str:
    return json.dumps({"schema": SCHEMA, **encode(fields)}, indent=2) + "\n"


def results_document(results: Sequence[Result]) -> str:
    return document(results=[result_json(result) for result in results])


def result_json(result: Result) -> dict[str, Any]:
    outcome = result.diagnosis.outcome
    return {
        "name": result.name,
        "outcome": outcome,
        "expected": outcome if outcome in result.expected else next(iter(result.expected), None),
        **diagnosis_json(result.diagnosis),
        "reported": result.reported,
        "repeat": result.repeats and _repeats(result.repeats),
        "next": result.next_step,
        "run_dir": result.run_dir,
    }


def diagnosis_json(diagnosis: Diagnosis) -> dict[str, Any]:
    launched, node = _place(diagnosis.launched_at), diagnosis.autograd_node
    same = ("outcome", "skipped", "unable", "interrupted", "backend", "cuda_error", "sticky", "message", "exception")
    more = ("exit_status", "xid", "blame", "guard", "rank", "host", "pid", "causes", "victims", "notes", "seconds")
    return {
        **{name: getattr(diagnosis, name) for name in same},
        "kernel": kernel_json(diagnosis.kernel),
        "launched_at": launched and {**launched, "inferred": diagnosis.launch_inferred},
        "module": diagnosis.module,
        "replayed_at": _replayed_at(diagnosis.graph_replay),
        "generated_from": diagnosis.generated_from,
        "possible_launches": [_possible(each) for each in diagnosis.candidates.launches]
        if diagnosis.candidates
        else [],
        "last_launch": diagnosis.last_launch and _possible(diagnosis.last_launch),
        "bad_values": [bad_value_json(each) for each in diagnosis.bad_values],
        "replay": diagnosis.replay and replay_json(diagnosis.replay),
        "surfaced_at": _place(diagnosis.surfaced_at),
        "autograd_node": node and {"name": node.name, "forward_at": _place(node.forward_stack)},
        "access": _access(diagnosis),
        "tensors": [_tensor(tensor) for tensor in diagnosis.tensors],
        "stream_races": [_stream_race(each, diagnosis) for each in diagnosis.stream_races],
        "memory": diagnosis.memory and _memory(diagnosis.memory),
        "log_line": diagnosis.log_event and diagnosis.log_event.line,
        **{name: getattr(diagnosis, name) for name in more},
        "checks": diagnosis.checks,
        "cures": diagnosis.cures,
        "hang": _hang(diagnosis),
        "collectives": [collective_json(each) for each in diagnosis.collectives],
        "attached": diagnosis.attached and {**encode(diagnosis.attached), "processes": _processes(diagnosis)},
        "sanitizer": [
            {"message": finding.message, "count": finding.count, "kernel": kernel_json(finding.kernel)}
            for finding in diagnosis.findings
        ],
        "known_issues": [{"title": each.title, "url": each.url, "fix": each.fix} for each in diagnosis.known_issues],
        "gpu_samples": diagnosis.samples,
    }


def kernel_json(kernel: Kernel | None) -> dict[str, Any] | None:
    if kernel is None:
        return None
    fields = encode(kernel)
    source = fields.pop("source") or {}
    return {"name": kernel.name, **{name: source.get(name) for name in ("file", "line", "text")}, **fields}


def rate_json(rate: Rate) -> dict[str, Any]:
    share = rate.failures / rate.runs if rate.runs else None
    return {"runs": rate.runs, "failures": rate.failures, "rate": share, "interval": rate.interval}


def _place(stack: Stack) -> dict[str, Any] | None:
    frame = own_frame(stack)
    return {**encode(frame), "stack": stack} if frame else None


def bad_value_json(bad: BadValue) -> dict[str, Any]:
    same = ("tensor", "index", "value", "confirmed", "bound", "target", "others", "suspect")
    last = bad.last_use and {"what": bad.last_use.what, "at": _place(bad.last_use.stack)}
    return {**{name: getattr(bad, name) for name in same}, "last_given_to": last, "text": bad_value_text(bad)}


def replay_json(replay: Replay) -> dict[str, Any]:
    return {"reproduced": replay.reproduced, "path": replay.path, "reason": replay.reason, "seconds": replay.seconds}


def _replayed_at(replay: GraphReplay | None) -> dict[str, Any] | None:
    place = _place(replay.stack) if replay else None
    return {**place, "replay": replay.number} if place and replay else None


def _possible(launch: RecordedLaunch) -> dict[str, Any]:
    return {
        "kernel": launch.kernel.name,
        "launched_at": _place(launch.stack),
        "replayed_at": _replayed_at(launch.replay),
    }


def _stream_race(race: StreamRace, diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        **encode(race),
        "launched_at": _place(race.launched_at),
        "other_at": _place(race.other_at),
        "text": f"{race_text(race, diagnosis)} {race_advice(race)}",
    }


def _access(diagnosis: Diagnosis) -> dict[str, Any] | None:
    if diagnosis.access is None:
        return None
    miss = diagnosis.miss
    return {
        **encode(diagnosis.access),
        "text": access_text(diagnosis),
        "where": miss and miss.where,
        "distance": miss and miss.distance,
        "tensor": miss and _tensor(miss.tensor),
        "inferred": miss.inferred if miss else diagnosis.access.inferred,
    }


def _tensor(tensor: GivenTensor) -> dict[str, Any]:
    allocation = tensor.allocation
    return {
        "argument": tensor.argument or None,
        **{name: getattr(tensor.variable, name, None) for name in ("name", "shape", "dtype")},
        "inferred": tensor.is_inferred,
        "address": allocation.address,
        "size": allocation.size,
        "unmapped": allocation.state == "unmapped",
        "allocated_at": allocation.site,
        "or_allocated_at": tensor.other_sites,
    }


def _memory(memory: MemoryUse) -> dict[str, Any]:
    gpu, census = memory.gpu, memory.census
    total = census.allocated if census else 0
    return {
        "gpu": gpu and {**encode(gpu), "outside": gpu.outside, "shortage": gpu.shortage},
        **{name: getattr(census, name, None) for name in ("device", "allocated", "unattributed", "complete")},
        **{name: getattr(census, name, ()) for name in ("kinds", "tensors")},
        "holders": [{**encode(each), "share": each.size / total} for each in census.holders]
        if census and total
        else [],
        "sites": [
            {"at": _place(each.stack), "size": each.size, "count": each.count}
            for each in (census.sites if census else ())
        ],
    }


def _hang(diagnosis: Diagnosis) -> dict[str, Any] | None:
    if diagnosis.stalled_s is None and diagnosis.gpu_activity is None:
        return None
    return {"seconds": diagnosis.stalled_s, "gpu": diagnosis.gpu_activity, "processes": _processes(diagnosis)}


def _processes(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    return [
        {
            **encode(process),
            "unfinished": process.unfinished and [_possible(each) for each in process.unfinished.launches],
            "odd_one_out": group.odd_one_out,
            "at": own_frame(process.stack),
        }
        for group in diagnosis.stacks
        for process in group.processes
    ]


def _repeats(repeats: Repeats) -> dict[str, Any]:
    groups = [{"count": each.count, "folder": each.folder, **diagnosis_json(each.diagnosis)} for each in repeats.groups]
    return {**rate_json(repeats.rate), "groups": groups}
