"""The speeds that this CPU's arithmetic and memory allow a model."""

import statistics
from typing import Any

from pallas_kernels.backends import is_native
from pallas_kernels.cpu import limits


class Roofline:
    def __init__(
        self, operations: dict[str, float], step_bytes: float, prompt_tokens: int, backend: str
    ) -> None:
        """`operations` are those of the whole prompt, by their type."""
        self._operations, self._step_bytes, self._prompt_tokens = operations, step_bytes, prompt_tokens
        self._backend = backend if is_native(backend) else "native"
        self._rates, self._bandwidths = dict.fromkeys(operations, 0.0), list[float]()

    def measure(self) -> None:
        """Times the machine once more. Call it right after decoding, since shared memory's speed drifts."""
        self._bandwidths.append(limits.memory_bandwidth())
        for kind, best in self._rates.items():
            self._rates[kind] = max(best, limits.arithmetic_rate(operands=kind, backend=self._backend))

    def limits(self) -> dict[str, Any]:
        seconds = sum(count / self._rates[kind] for kind, count in self._operations.items())
        bandwidth = statistics.median(self._bandwidths)
        return {
            "operations_per_second": sum(self._operations.values()) / seconds,
            "operations_per_second_by_type": self._rates,
            "bytes_per_second": bandwidth,
            "prefill": self._prompt_tokens / seconds,
            "decode": bandwidth / self._step_bytes,
        }
