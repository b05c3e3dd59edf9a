"""Internal. The HTTP and gRPC servers, and each API's messages."""
