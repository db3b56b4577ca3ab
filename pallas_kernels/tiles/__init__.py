"""What the Pallas tile kernels share: targets and their tile sizes, memory access, and launching."""
