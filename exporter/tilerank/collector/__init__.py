"""Measures GEMM kernels on a GPU, to make the timings that a model learns from."""
