"""The CUDA path against the card's own limits. docs/gpu.md has the method."""
