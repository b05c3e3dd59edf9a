"""How a benchmark prints repeated measurements."""

import statistics


def spread(values: list[float], digits: int = 2) -> str:
    """The median, with the quartiles."""
    low, middle, high = (f"{value:.{digits}f}" for value in statistics.quantiles(values))
    return f"{middle} ({low} to {high})"
