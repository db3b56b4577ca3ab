"""Shows whether a warm-up has compiled everything."""

import jax


class CompilationCounter:
    """Counts, from its creation on, the programs that JAX compiles or takes from its disk cache."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"
