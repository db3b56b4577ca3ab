"""From a Pallas kernel to an Ascend core: the compiler driver, a core simulator, and the PJRT side."""
