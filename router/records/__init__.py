"""What is kept of a request: one log line, and one trace. Neither holds any of its text."""
