"""Internal. The gRPC and OpenAI front doors, over one request pipeline."""
