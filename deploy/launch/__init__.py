"""Internal. From `baton serve` to a service that runs, and to its end."""
