"""The prompts on which speculative decoding is timed."""

from typing import NamedTuple

_TEXT = """\
The village library opens at nine on weekdays and at ten on Saturdays. Margaret Ellis has run it for \
twenty years, and she knows most of the readers by name. Last spring a storm damaged the roof, and several \
hundred books had to be dried in the school hall. Volunteers came every evening for a month to turn the \
pages and sort the shelves. The council paid for the repairs, but there was no money left for new \
furniture. So Margaret organised a cake sale, which raised enough for two tables, six chairs and a reading \
lamp. Children now do their homework there after school, and a chess club meets on Thursday afternoons. \
Next year Margaret hopes to lend out garden tools as well."""

_CODE = """\
def summarise_orders(orders, tax_rate):
    total = 0.0
    by_customer = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        name = order["customer"]
        by_customer[name] = by_customer.get(name, 0.0) + amount
        total += amount
    tax = round(total * tax_rate, 2)
    best = max(by_customer, key=by_customer.get, default=None)
    return {"net": total, "tax": tax, "best_customer": best}"""


_MISSPELT = (
    _TEXT.replace("library", "libary")
    .replace("damaged", "damagd")
    .replace("evening", "evning")
    .replace("homework", "homwork")
    .replace("garden", "gardn")
)


class Task(NamedTuple):
    questions: list[str]
    """They are answered in one batch."""
    temperature: float = 0.0


_COPY = f"Repeat the following text exactly, word for word.\n\n{_TEXT}"
_SPELLING = "Correct the spelling mistakes in this text, and change nothing else."
_REFUNDS = 'Change this function so that it also skips orders whose status is "refunded".'
_STORY = "Write a short story about a lighthouse keeper who finds a message in a bottle."
_TOPICS = (
    "why the seasons change during the year",
    "how a bicycle's gears work",
    "what makes bread rise",
    "why the Roman Empire fell",
)

TASKS = {
    "copy": Task([_COPY]),
    "fix spelling": Task([f"{_SPELLING}\n\n{_MISSPELT}"]),
    "edit code": Task([f"{_REFUNDS}\n\n```python\n{_CODE}\n```"]),
    "rewrite": Task([f"{_TEXT}\n\nRewrite this text with the name Susan instead of Margaret."]),
    "explain": Task([f"Explain {_TOPICS[0]}."]),
    "story": Task([_STORY]),
    "story, sampled": Task([_STORY], temperature=0.8),
    "copy, 4 at once": Task([_COPY] * 4),
    "explain, 4 at once": Task([f"Explain {topic}." for topic in _TOPICS]),
    "copy, 16 at once": Task([_COPY] * 16),
}
