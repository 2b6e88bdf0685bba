"""The gRPC API, and what both of its ends share. Protobuf types go no further than its users."""
