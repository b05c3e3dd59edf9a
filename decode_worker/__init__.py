"""Internal. The decode role."""
