"""The simulator's error."""

from pallas_kernels.errors import BackendError


class SimulationError(BackendError):
    """A kernel did something that a core must not do, or that the simulator does not know."""
