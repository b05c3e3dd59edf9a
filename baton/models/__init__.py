"""Internal. Checkpoints, and one file for each model family."""
