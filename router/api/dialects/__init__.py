"""Internal. The HTTP APIs for generation: each reads a body and writes deltas, and no more."""
