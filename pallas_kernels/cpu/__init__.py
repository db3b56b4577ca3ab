"""What the native kernels share: their libraries, threads and vector code."""
