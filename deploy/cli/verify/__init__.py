"""Internal. `baton verify`: start a set-up, and prove that it keeps its tokens."""
