"""Internal. What layers declare that they cache, and the pools that hold it."""
