"""Shared code of the native CPU kernels: library loading, threading and SIMD."""
