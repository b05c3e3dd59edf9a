"""Internal. A request and its answer, whichever API they came through."""
