"""`baton verify` passes what works, and fails what doesn't."""

import contextlib

import pytest

from baton.settings import Settings
from deploy.cli.verify import checks, judging
from deploy.cli.verify.subject import Answer, Subject
from tests.faults import host


@pytest.mark.parametrize("shared_rig", ["recurrent-tcp"], indirect=True)
def test_a_transfer_that_moves_nothing_fails_the_comparison_and_the_checksums(rig, monkeypatch):
    monkeypatch.setattr(checks, "BATCHES", [2])
    rig.use_workers("prefill")
    with contextlib.closing(Subject(rig.settings)) as subject:
        decode = rig.add("decode", checksum_transfers=False)
        subject.await_start()
        decode.call(host.skip_next_read)
        assert [row.result for row in checks.decode_steps(subject)] == ["FAIL"]

        decode.kill()
        rig.add("decode", checksum_transfers=True).call(host.skip_next_read)
        assert [row.result for row in checks.decode_steps(subject)] == ["pass"]
        assert [row.result for row in checks.checksums(subject)] == ["FAIL"]


@pytest.mark.parametrize(("runner_up", "passes"), [(-1.001, True), (-1.1, False)])
def test_answers_may_part_only_at_a_near_tie(runner_up, passes):
    one = Answer([1], [5, 7], candidates=[{5: -1.0, 6: runner_up}, {7: -0.1}])
    other = Answer([1], [6, 8], candidates=[{6: -1.0, 5: runner_up}, {8: -3.0}])
    gaps = list(judging.differences(one, other))
    assert judging.judge(gaps, Settings(model="any", dtype="float32"))[0] == passes


@pytest.mark.parametrize(
    ("transport", "must_be_fast", "result"),
    [("tcp", True, "FAIL"), (None, True, "FAIL"), ("rdma", True, "pass"), ("tcp", False, "pass")],
)
def test_gpu_memory_may_not_move_over_tcp_unless_allowed(transport, must_be_fast, result):
    link = dict(transport=transport, bytes=10**6, bytes_per_second=10**9)
    assert checks.link_row("a to b", link, must_be_fast).result == result
