"""Writes problems of the kinds in RULER (Hsieh et al., 2024), with its parameters and our own wording.

Each writer draws its answers first and its filler last, so that `size` changes nothing but the filler.
"""

from hla_jax.evaluation.ruler_tasks.aggregation import CommonWords, Repeats, frequent_words
from hla_jax.evaluation.ruler_tasks.needles import Lookups, Needles, random_uuid
from hla_jax.evaluation.ruler_tasks.task import Task
from hla_jax.evaluation.ruler_tasks.tracking import variable_tracking

_LONG_LIST = CommonWords(Repeats(common=30, rare=3), Repeats(common=10, rare=3), example_words=40)
_SHORT_LIST = CommonWords(Repeats(common=6, rare=1), Repeats(common=3, rare=1), example_words=20)

TASKS = {
    "niah_single_1": Task(Needles("noise")),
    "niah_single_2": Task(Needles("prose")),
    "niah_single_3": Task(Needles("prose", draw_value=random_uuid)),
    "niah_multikey_1": Task(Needles("prose", keys=4)),
    "niah_multikey_2": Task(Needles("needles"), least_size=1),
    "niah_multikey_3": Task(Needles("needles", draw_key=random_uuid, draw_value=random_uuid), least_size=1),
    "niah_multivalue": Task(Needles("prose", values_per_key=4)),
    "niah_multiquery": Task(Needles("prose", keys=4, queries=4)),
    "vt": Task(variable_tracking, reply_tokens=30),
    "cwe": Task(
        _LONG_LIST,
        reply_tokens=120,
        least_size=10,
        short_form=Task(_SHORT_LIST, reply_tokens=120, least_size=10),
    ),
    # With fewer words, the third and the fourth may tie.
    "fwe": Task(frequent_words, reply_tokens=50, least_size=80),
    "lookup_multikey": Task(Lookups(queries=1), reply_tokens=4),
    "lookup_multiquery": Task(Lookups(queries=4), reply_tokens=4),
}
