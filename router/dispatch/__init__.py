"""Internal. Which workers get a request, and its retries and migration."""
