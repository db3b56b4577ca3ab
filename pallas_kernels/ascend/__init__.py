"""Runs Pallas kernels on Ascend: the compiler driver, a core simulator, and the PJRT plugin's glue."""
