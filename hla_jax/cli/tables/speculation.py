"""Tables for the benchmarks of speculative decoding."""

from typing import Any

from hla_jax.display import Table


def show_speculation(name: str, report: dict[str, Any]) -> None:
    rows = [
        (
            task,
            who,
            f"{row['tokens_per_second']:.1f}",
            f"{row['speed_up']:.2f}x",
            f"{row['accepted']}/{row['drafted']}" if row["drafted"] else "",
            str(row["same_tokens"]),
        )
        for task, own in report["tasks"].items()
        for who, row in own["contenders"].items()
    ]
    print(f"\n{Table((name, 'Program', 'Tokens/s', 'Speed-up', 'Accepted', 'Same'), rows).as_text()}")


def show_verification(name: str, report: dict[str, Any]) -> None:
    rows = [
        (label, f"{1000 * report[key]['seconds']:.1f}", f"{report[key]['bytes'] / 1e6:,.0f}")
        for key, label in (("step", "A step of one token"), ("round", f"A round of {report['tokens']}"))
    ]
    print(f"\n{Table((name, 'Time, ms', 'Weights read, MB'), rows).as_text()}")
    print(
        f"A round costs {report['cost']:.2f} steps, and its bytes predict {report['predicted']:.2f}: "
        f"a ratio of {report['ratio']:.2f}.\n"
        f"It routes to {report['distinct_experts']:.1f} experts in a layer. "
        f"Drafts accepted: {report['accepted_share']:.0%}. Same tokens: {report['same_tokens']}."
    )
