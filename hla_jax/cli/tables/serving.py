"""Tables for the server benchmark: stalls, concurrent streams and overhead."""

from typing import Any

from hla_jax.display import Table


def show_serving(name: str, report: dict[str, Any]) -> None:
    stall, streams = report["stall"], report["streams"]
    rows: list[tuple[str, ...]] = []
    for label, own in (("idle", stall["idle"]), (f"beside {stall['tokens']:,} tokens", stall["beside"])):
        latencies = (f"{1000 * own[key]:.2f}" for key in ("p50", "p99", "first_token_p99"))
        rows.append((label, *latencies, f"{own['long_seconds']:.1f}"))
    headers = f"{name}, demo", "Token p50, ms", "p99", "First token p99", "Long prompt, s"
    print(f"\n{Table(headers, rows).as_text()}\nThe 99th percentile is {stall['ratio']:.2f}x the idle one.")
    print(
        f"\n{streams['count']} streams make {streams['many']:.1f} tokens a second, "
        f"and one {streams['one']:.1f}: {streams['ratio']:.2f}x."
    )
    rows = []
    for model, own in report["overhead"].items():
        times = f"{own['library']:.3f}", f"{own['server']:.3f}"
        rows.append((model, *times, f"{own['ratio'] - 1:+.1%}", str(own["same_tokens"])))
    print(f"\n{Table(('One request', 'Library, s', 'Server, s', 'Added', 'Same tokens'), rows).as_text()}")
