"""What the routers do beside serving: find the workers, scale them, and replace them on request."""
