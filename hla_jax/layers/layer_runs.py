"""Runs a deep stage in a few programs, each a run of consecutive layers.

A run calls the ordinary program of each of its layers, so JAX traces and lowers each kind of layer once. XLA
inlines those calls, and its time follows the layers in a run. Equal runs share a program, so the stage is
cut where that leaves the fewest layers to compile.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from hla_jax.layers.programs import LayerArguments, LayerRecord, LayerResults, LayersProgram


def cut_into_runs(kinds: Sequence[Hashable], most: int) -> list[range]:
    """Cuts layers of these kinds into at most `most` runs: copies of one run, and what lies between them."""
    if len(kinds) <= most:
        return [range(at, at + 1) for at in range(len(kinds))]
    letters: dict[Hashable, str] = {}
    text = "".join(letters.setdefault(kind, chr(len(letters))) for kind in kinds)
    repeated = {text[start:stop] for start, stop in itertools.combinations(range(len(text) + 1), 2)}
    cuts = (runs for run in sorted(repeated) if len(runs := _cut_around(text, run)) <= most)
    best = min(cuts, key=lambda runs: (sum(map(len, set(runs))), len(runs)))
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(map(len, best))])))


def _cut_around(text: str, run: str) -> list[str]:
    return [piece for between in text.split(run) for piece in (run, between) if piece][1:]


def jitted_run(program: LayersProgram) -> Callable[..., LayerResults]:
    """Returns a function that does what `program.jitted()` does, for a program with a cache and no hooks."""
    return (
        program.stage.programs.get(_jitted_run, program) if len(program.structures) > 1 else program.jitted()
    )


def _jitted_run(program: LayersProgram) -> Callable[..., LayerResults]:
    def run_of_layers(*given: Any) -> LayerResults:
        arguments, caches, records = LayerArguments(*given), [], list[LayerRecord]()
        carry = arguments.carry
        for at, structure in enumerate(program.structures):
            own = arguments._replace(
                weights=[arguments.weights[at]],
                caches=[arguments.caches[at]],
                carry=carry,
                first_layer=arguments.first_layer + at,
                copies=arguments.copies and [arguments.copies[at]],
            )
            taps = tuple(filter(None, program.taps[at : at + 1]))
            carry, (cache,), _ = LayersProgram(program.stage, (structure,), taps=taps).jitted()(*own)
            caches.append(cache)
            records += carry.records or [LayerRecord({}, ())]
            carry = carry._replace(records=())
        return carry._replace(records=tuple(records) if arguments.drafted or program.taps else ()), caches, {}

    return jax.jit(run_of_layers, donate_argnums=(1, 2))
