"""Runs a kernel's HIVM on a NumPy model of one AI core of an A2 or A3 chip.

The model has byte-addressed UB, L1 and L0C, one cube unit, two vector units, and the flags between them.
The pipes of a unit run in program order. Timing and alignment rules are not modelled.
"""

from pallas_kernels.ascend.simulator.core import Counts, Record, launch, recording
from pallas_kernels.ascend.simulator.errors import SimulationError

__all__ = ["Counts", "Record", "SimulationError", "launch", "recording"]
