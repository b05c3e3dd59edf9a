"""Internal. All that uses or patches Ray's internals."""
