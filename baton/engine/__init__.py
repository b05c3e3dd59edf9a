"""Internal. Runs the scheduler's plans on a model: batches, graphs and sampling."""
