"""Measurement: the load generator for servers, and the comparison of compiles."""
