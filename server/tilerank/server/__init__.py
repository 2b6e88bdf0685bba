"""The gRPC ranking service. It never imports torch."""
