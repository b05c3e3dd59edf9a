"""Internal. The gRPC and HTTP servers, over one request pipeline."""
