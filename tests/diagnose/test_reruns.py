"""`--deep` comes to an end, whatever its runs say."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.reruns import next_deep_attempt, with_limit
from gpudoctor.evidence.code import Kernel
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.run import Settings

FAULT = Diagnosis(Outcome.ILLEGAL_ACCESS, backend="cuda", kernel=Kernel("put", grid=(1, 1, 1)), sticky=True)
DIAGNOSES = st.builds(
    Diagnosis,
    st.sampled_from(Outcome),
    backend=st.just("cuda"),
    kernel=st.sampled_from([None, Kernel("put"), FAULT.kernel]),
    sticky=st.booleans(),
    seconds=st.floats(0, 100),
)


def ways(diagnoses):
    """The last diagnosis stands for every later run. As in a real run, only the first failure is replayed."""
    done = [(Settings(deep=True), diagnoses[0])]
    while len(done) < 30 and (rerun := with_limit(next_deep_attempt(done, True), done)):
        replay = not any(each.failed for _, each in done)
        done.append((replace(rerun, replay=replay), diagnoses[min(len(done), len(diagnoses) - 1)]))
    return [each.describe() for each, _ in done]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(DIAGNOSES, min_size=1, max_size=8))
def test_no_answers_keep_it_going(diagnoses):
    assert len(ways(diagnoses)) < 16


def test_launches_are_not_made_to_block_for_a_line_that_a_program_without_python_cannot_have():
    passed = Diagnosis(Outcome.OK, backend="cuda")
    assert "guard pages at the end, launches blocking" in ways([passed, FAULT])
    assert "guard pages at the end, launches blocking" not in ways([passed, replace(FAULT, has_python=False)])
