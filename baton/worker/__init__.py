"""Internal. The step loop and the gRPC service that host a role."""
