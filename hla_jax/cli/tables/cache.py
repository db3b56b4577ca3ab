"""Tables for the long context, KV cache offloading and prefix caching benchmarks."""

from typing import Any

from hla_jax.display import Table
from hla_jax.memory import format_bytes


def show_context(name: str, report: dict[str, Any]) -> None:
    headers = "Tokens", "First, s", "Prefill/s", "Next, ms", "To 16K", "Peak"
    found = f"Of {report['keys']} keys", f"Of {report['pairs']} pairs"
    rows = [
        (
            selection,
            f"{row['tokens']:,}",
            f"{row['first_token_seconds']:.2f}",
            f"{row['prefill']:,.0f}",
            f"{1000 * row['token_seconds']:.2f}",
            f"{row['to_base']:.2f}x" if row["to_base"] else "",
            format_bytes(row["peak_bytes"]),
            str(row["found"]),
            str(row["looked_up"]),
        )
        for selection, own in report["selections"].items()
        for row in own
    ]
    print(f"\n{Table((name, *headers, *found), rows).as_text()}")
    for selection, knees in report["knees"].items():
        prefill, decode = (f"at {knee:,} tokens" if knee else "none" for knee in knees.values())
        print(f"Knees of {selection}: in prefill {prefill}, in decode {decode}.")


def show_tiers(name: str, report: dict[str, Any]) -> None:
    for model, own in report.items():
        title = f"{model}, {own['tokens']:,} tokens"
        rows = [
            (
                engine,
                f"{1000 * row['token_seconds']:.2f}",
                f"{row['ratio']:.2f}x",
                *(f"{row['per_token'][key]:,.2f}" for key in ("hits", "misses", "prefetched")),
                f"{row['logit_difference']:.1e}",
            )
            for engine, row in own["engines"].items()
        ]
        print(f"\n{Table((title, 'ms', 'Ratio', 'Hits', 'Misses', 'Prefetched', 'Error'), rows).as_text()}")
    print("Figures are for a token. The error is the logits' largest difference from the resident run's.")


def show_prefixes(name: str, report: dict[str, Any]) -> None:
    rows = []
    for task, row in report["tasks"].items():
        times = (f"{seconds:.3f}" for seconds in row["seconds"].values())
        rows.append((task, *times, f"{row['ratio']:.1f}x", f"{row['difference']:.1e}"))
    print(f"\n{Table((name, 'On, s', 'Off, s', 'Ratio', 'Difference'), rows).as_text()}")


def show_turns(name: str, report: dict[str, Any]) -> None:
    for template, turns in report["templates"].items():
        rows = [
            (
                f"turn {number}",
                f"{turn['prompt_tokens']:,}",
                f"{turn['computed_tokens']:,}",
                f"{1000 * turn['seconds']:.1f}",
                f"{1000 * turn['seconds_off']:.1f}",
                "same" if turn["same_first_token"] else "differs",
            )
            for number, turn in enumerate(turns, 1)
        ]
        headers = f"A template that {template}", "Prompt", "Computed", "On, ms", "Off, ms", "Token"
        print(f"\n{Table(headers, rows).as_text()}")
    print(f"Times are to the first token, after replies of {report['reply_tokens']:,} tokens.")
