"""Internal. The prefill role."""
