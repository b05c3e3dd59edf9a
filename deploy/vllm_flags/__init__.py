"""vLLM's flags as Baton's, for command lines and for config files."""
