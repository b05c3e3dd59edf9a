"""Recording a step on the CPU, and replaying it. The engine's tests do so with every family."""

import os

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels
from baton.kernels.cpu.jit import REPEATABLE, kernel
from baton.kernels.cpu.thread_pool import _add, _read, _sleep


def test_a_replay_follows_its_inputs_and_runs_none_of_the_step():
    threads = [1]
    kernels = CpuKernels(3, lambda: threads[0])
    weight = torch.randn(200, 200) / 14
    matrix = kernels.pack(weight)
    x = torch.empty(40, 200)
    result = torch.empty(40, 200)
    runs = []

    def step(rows):
        runs.append(rows)
        values, _ = kernels.linear(kernels.linear(x[:rows], matrix), matrix).sort()
        result[:rows] = kernels.linear(values.add_(1).tanh(), matrix)

    # The larger shape outgrows the memory that it shares with the smaller.
    for rows, threads[0] in (2, 1), (40, 2), (2, 3), (40, 1), (40, 3):
        x.normal_()
        kernels.run_graph("step", rows, lambda rows=rows: step(rows))
        expected = ((x[:rows] @ weight.T @ weight.T).sort().values + 1).tanh() @ weight.T
        assert_close(result[:rows], expected, rtol=2e-5, atol=2e-5)
    assert runs == [2, 40]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_is_refused(step):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="a static step can't use"):
        CpuKernels(1).run_graph("step", 1, lambda: step(x))


@kernel(repeatable=True)
def _meet(task, thread, arrivals, done):
    """The first thread to reach task 0 stays there, until something sets `done`."""
    if task == 0 and _add(arrivals, 0, 1) == 0:
        for _ in range(100_000):
            if _read(done, 0) == 0:
                _sleep()


@kernel()
def _finish(task, thread, arrivals, done):
    _add(done, 0, 1)


def test_a_thread_that_is_held_up_in_a_task_doesnt_hold_up_the_step():
    kernels = CpuKernels(2)
    arrivals, done = torch.ones(2, 1, dtype=torch.int64)

    def step():
        for job, count in (_meet, 2), (_finish, 1):
            kernels.pool.run(job, count, arrivals.data_ptr(), done.data_ptr())

    kernels.run_graph("step", 1, step)
    arrivals[0] = done[0] = 0
    kernels.run_graph("step", 1, step)
    assert (arrivals.item(), done.item()) == (2, 1)


def test_a_product_isnt_repeated_if_its_result_is_changed_later(monkeypatch):
    kernels = CpuKernels(2)
    x = torch.ones(1, 16)
    played = []
    matrix = kernels.pack(torch.ones(16, 16))
    monkeypatch.setattr(kernels.pool, "replayer", played.append)

    def step():
        residual, addend = kernels.linear(x, matrix), kernels.linear(x, matrix)
        kernels.add_rms_norm(residual, addend, x, 1e-5)

    kernels.run_graph("step", 1, step)
    assert [jobs[:, REPEATABLE].tolist() for jobs in played] == [[0, 1, 0]]


def test_replays_stay_exact_with_more_threads_than_cores():
    """Threads then lose their cores all the time, and come back to tasks that are long over."""
    crowd, alone = CpuKernels(4 * os.cpu_count()), CpuKernels(1)
    matrix = alone.pack(torch.randn(512, 512).bfloat16())
    scale = torch.ones(512)
    x, result = torch.empty(2, 3, 512)

    def step(kernels):
        stream = hidden = x.clone()
        for _ in range(40):
            hidden = kernels.add_rms_norm(stream, kernels.linear(hidden, matrix), scale, 1e-5)
        return result.copy_(hidden)

    for _ in range(100):
        x.normal_()
        expected = step(alone).clone()
        result.zero_()
        crowd.run_graph("step", 1, lambda: step(crowd))
        assert torch.equal(result, expected)
