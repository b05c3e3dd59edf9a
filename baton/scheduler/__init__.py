"""Internal. The scheduler."""
