"""A real `baton serve` under load and faults, with every token checked."""
