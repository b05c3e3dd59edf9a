"""Compare OpenAI-compatible servers on the same cores and the same seeded requests."""
