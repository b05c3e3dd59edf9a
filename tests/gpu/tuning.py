"""fla compiles each kernel in up to 48 ways to find the fastest, for every dtype and shape."""

from triton.runtime.autotuner import Autotuner


def set_tuning(tune):
    """Unless `tune`, this process takes each kernel's first configuration."""
    if not tune:
        prune = Autotuner.prune_configs
        Autotuner.prune_configs = lambda tuner, kwargs: prune(tuner, kwargs)[:1]
