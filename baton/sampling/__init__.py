"""Internal. Sampling parameters, logits processors and grammars."""
