"""Internal. The scheduler, a pure state machine: plans out, events in."""
