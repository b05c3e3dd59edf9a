"""The `baton` command and the Ray Serve application."""
