"""Recording a step on the CPU, and replaying it. The engine's tests do so with every family."""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels


def test_a_replay_follows_its_inputs_and_runs_none_of_the_step():
    threads = [1]
    kernels, weight = CpuKernels(3, lambda: threads[0]), torch.randn(200, 200) / 14
    matrix, x, result, runs = kernels.pack(weight), torch.empty(40, 200), torch.empty(40, 200), []

    def step(rows):
        runs.append(rows)
        values, _ = kernels.linear(kernels.linear(x[:rows], matrix), matrix).sort()
        result[:rows] = kernels.linear(values.add_(1).tanh(), matrix)

    # The larger shape outgrows the memory that it shares with the smaller.
    for rows, threads[0] in (2, 1), (40, 2), (2, 3), (40, 1), (40, 3):
        x.normal_()
        kernels.play("step", rows, lambda rows=rows: step(rows))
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
        CpuKernels(1).play("step", 1, lambda: step(x))
