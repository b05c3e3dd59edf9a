import pytest
import torch

from baton.engine.cores import Cores
from baton.engine.device import make_kernels
from baton.engine.sampler import sampling_batch
from baton.engine_config import EngineConfig
from baton.sampling.params import SamplingParams

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])
DRAWS = 20_000


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (dict(temperature=1), PROBABILITIES),
        (dict(temperature=0.5), PROBABILITIES**2),
        (dict(temperature=0), [0, 1, 0, 0, 0]),
        (dict(temperature=1e-30), [0, 1, 0, 0, 0]),
        (dict(temperature=1, top_k=2), [0, 4, 0, 3, 0]),
        (dict(temperature=1, top_k=99), PROBABILITIES),
        (dict(temperature=1, top_p=0.8), [0, 8, 0, 6, 3]),
        (dict(temperature=1, top_p=0), [0, 1, 0, 0, 0]),
        (dict(temperature=1, top_k=3, top_p=0.8), [0, 4, 0, 3, 0]),
    ],
)
def test_samples_follow_the_distribution(kernels, vary, settings, weights):
    numbers = range(DRAWS)
    seeds, positions = (numbers, [5] * DRAWS) if vary == "seed" else ([2**64 - 1] * DRAWS, numbers)
    batch = sampling_batch([SamplingParams(seed=seed, **settings) for seed in seeds], positions, 5)
    back_end = make_kernels(EngineConfig(kernels=kernels), torch.float32, Cores(1, None))
    tokens = back_end.sample(PROBABILITIES.log().repeat(DRAWS, 1), batch)
    expected = torch.as_tensor(weights) / sum(weights)
    four_sigma = 4 * (expected * (1 - expected) / DRAWS).sqrt()
    assert ((tokens.bincount(minlength=5) / DRAWS - expected).abs() <= four_sigma).all()
