"""Prometheus metrics. Each server has its own registry."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hla_jax.engine.stats import Stats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 2, 5)]
_LABEL = "configuration"
_GAUGES = {
    "running": "Sequences that have their cache.",
    "waiting": "Sequences in the queue.",
    "free_pages": "Pages that nobody holds, with the idle ones.",
    "held_pages": "Pages that requests and sessions hold.",
    "idle_pages": "Free pages that keep a prefix.",
    "total_pages": "Pages in all tiers.",
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "sliced_steps": "Steps that held prompts to a slice.",
    "preemptions": "Sequences that gave up their cache.",
    "prefix_hits": "Sequences that found a prefix.",
    "evicted_pages": "Pages that were taken from prefixes.",
    "sessions_dropped": "Sessions whose cache was taken, to be computed again.",
    "cache_losses": "Failures of the disk tier.",
    "images_encoded": "Images that went through the vision tower.",
    "handovers": "Caches that were copied between the prefill mesh and the decode mesh.",
    "handover_bytes": "Bytes in those copies.",
    "failed_handovers": "Copies that were given up, so that their prompts were computed again.",
    "drafted_tokens": "Tokens that a draft proposed and the model verified.",
    "accepted_tokens": "Drafted tokens that the model accepted.",
}
_VLLM_NAMES = {
    "drafted_tokens": "spec_decode_num_draft_tokens",
    "accepted_tokens": "spec_decode_num_accepted_tokens",
}
_TIER_COUNTERS = {
    "hits": "Rows that a tier had.",
    "misses": "Rows that a tier lacked.",
    "bytes_moved": "Bytes that moved for a tier.",
    "seconds_stalled": "Time that steps waited for a tier.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.stats: dict[str, Stats] = {}
        own = self._registry = CollectorRegistry()
        self.first_token_seconds, self.token_seconds = (
            Histogram(f"hla_{name}_seconds", text, [_LABEL], buckets=_SECONDS, registry=own)
            for name, text in (
                ("first_token", "From a request's body to its first token."),
                ("token", "From one token of a choice to the next."),
            )
        )
        self.requests = Counter("hla_requests", "Answers.", [_LABEL, "route", "status"], registry=own)
        self.errors = Counter("hla_errors", "Errors, also inside streams.", [_LABEL, "code"], registry=own)
        self.tokens = Counter("hla_tokens", "Prompt, cached and generated.", [_LABEL, "kind"], registry=own)
        self.open_requests = Gauge("hla_open_requests", "Being read, waiting or running.", registry=own)
        self.connections = Gauge("hla_connections", "Open connections.", registry=own)
        self.dropped_connections = Counter(
            "hla_dropped_connections", "Silent, unread, or past the limit.", ["reason"], registry=own
        )
        self.sessions = Gauge("hla_sessions", "Open sessions.", registry=own)
        self.canary_share = Gauge("hla_canary_share", "Of requests, for the canary.", registry=own)
        self.compilations = Gauge("hla_compilations", "Programs compiled since readiness.", registry=own)
        ProcessCollector(registry=own)
        own.register(self)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engines = dict(self.stats)
        for kind, texts in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in texts.items():
                family = kind(f"hla_{_VLLM_NAMES.get(name, name)}", text, labels=[_LABEL])
                for configuration, stats in engines.items():
                    family.add_metric([configuration], getattr(stats, name))
                yield family
        for name, text in _TIER_COUNTERS.items():
            by_tier = CounterMetricFamily(f"hla_tier_{name}", text, labels=[_LABEL, "tier"])
            for configuration, stats in engines.items():
                for tier, counts in stats.tiers.items():
                    by_tier.add_metric([configuration, tier], getattr(counts, name))
            yield by_tier
