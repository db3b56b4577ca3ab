"""`plan`, which checks its arguments and joins the planner's parts."""

import os
from typing import Any

from hla_jax.checkpoint.declaration import Declaration, read_declaration
from hla_jax.checkpoint.source import open_config
from hla_jax.engine.options import EngineConfig, arithmetic_dtype, rounds_activations
from hla_jax.engine.speculation.draft import Draft
from hla_jax.errors import ConfigError, brief, is_number, require_integer
from hla_jax.planning import compiled
from hla_jax.planning.cautions import cautions
from hla_jax.planning.chips import read_chips
from hla_jax.planning.drafts import read_drafting
from hla_jax.planning.handover import hand_over
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.pools import Pool, choose_pools
from hla_jax.planning.remedies import remedies
from hla_jax.planning.report import DraftPlan, Plan
from hla_jax.planning.search import Memory, Search
from hla_jax.planning.untested import never_run
from hla_jax.planning.workload import Workload

_PLANNED_SETTINGS = "max_sequences", "step_tokens", "cache_bits", "redundant_experts"


def plan(
    source: str | os.PathLike[str],
    chips: str | os.PathLike[str],
    context: int | None = None,
    batch: int = 1,
    *,
    mesh: str | None = None,
    dtype: Any = "auto",
    step_tokens: int = EngineConfig.step_tokens,
    compile: bool = False,
    quantization: str | None = None,
    prefill_mesh: str | None = None,
    cache_bits: int | None = None,
    headroom: float = 0.0,
    redundant_experts: int = 0,
    activations: str | None = None,
    draft: str | os.PathLike[str] | Draft | None = None,
    draft_tokens: int | None = None,
    draft_step_tokens: int | None = None,
) -> Plan:
    """Estimates memory, meshes and roofline times for a model on some chips, from its config alone.

    source: as for `load`, or the path of a config.json.
    chips: such as "v5p:32", or "my-chip.json:8". Without a count, the fewest that fit.
    context: the tokens of each of `batch` sequences. By default, the most that the model takes.
    mesh: the mesh to estimate. By default, the best few.
    compile: whether to compile the engine's steps for those chips too, which can take minutes.
    quantization: a recipe, such as "int4" or "modelslim-w4a8", to assume in place of the model's own.
    prefill_mesh: a mesh of further chips that reads the prompts, or "auto". `chips` counts both meshes.
    cache_bits: 8 plans an 8-bit KV cache, as in `EngineConfig`.
    headroom: the share of each chip's memory that must stay free, such as 0.1.
    redundant_experts: spare places for hot experts on each device, as in `EngineConfig`.
    activations: "int8" compiles the steps with INT8 activations, as in `load`. The estimates do not change.
    draft: as for `load`, or the path of its config.json, or "k31-dspark" for Kimi K3.1 Pro's published one.
        Its memory is counted. Times and rates stay those of plain decoding.
    draft_tokens: the most tokens that are drafted at once, as in `load`.
    draft_step_tokens: the size up to which drafts fill a step, as in `EngineConfig`.
    """
    chip, count = read_chips(chips)
    if (int8_inputs := rounds_activations(activations)) and not compile:
        raise ConfigError("activations changes only what is compiled, so it needs compile")
    if not (is_number(headroom) and 0 <= headroom < 1):
        raise ConfigError(
            f"headroom must be at least 0 and below 1, such as 0.1 for 10%, not {brief(headroom)}"
        )
    if draft is None and draft_step_tokens is not None:
        raise ConfigError("draft_step_tokens has no effect without a draft")
    if draft is not None and compile:
        raise ConfigError("compile covers only the steps of plain decoding; leave out either it or draft")
    require_integer("batch", batch, 1, 2**16)
    engine = EngineConfig(
        step_tokens=step_tokens,
        max_sequences=batch,
        cache_bits=cache_bits,
        redundant_experts=redundant_experts,
        draft_step_tokens=draft_step_tokens,
    )
    with open_config(source) as (file, _):
        release = (declaration := read_declaration(file, quantization)).release()
    context = release.config.max_positions if context is None else context
    require_integer("context", context, 1, release.config.max_positions)
    if redundant_experts and not any(layer.feed_forward.active for layer in release.config.layers):
        raise ConfigError("redundant_experts needs routed experts, and this model has none")
    dtype = arithmetic_dtype(dtype, on_cpu=chip.name == "cpu")
    inventory = Inventory(release, chip.backend, dtype, engine, read_drafting(draft, draft_tokens, release))
    work = Workload(int(context), engine.max_sequences, engine.step_tokens)
    pools = choose_pools(Search(inventory, chip, work, float(headroom)), count, mesh, prefill_mesh)
    (search, meshes), prefill = pools[0], pools[1].first if pools[1:] else None
    settings = {name: getattr(engine, name) for name in _PLANNED_SETTINGS}
    settings |= {"draft_step_tokens": engine.draft_step_tokens} if engine.draft_step_tokens else {}
    return Plan(
        *(release.family, chip, sum(pool.first.chips for pool in pools), work.context, work.batch, dtype),
        *(tuple(meshes), tuple(remedies(pools)), _by_context(pools[0])),
        compiled=_compiled(declaration, pools, int8_inputs) if compile else None,
        headroom=search.headroom,
        quantization=declaration.preset,
        engine_settings=settings | {"device_tokens": search.device_tokens(meshes[0].degrees)},
        prefill=prefill,
        hand_over=hand_over(search, meshes[0], prefill) if prefill else None,
        never_run=tuple(never_run(pools)),
        cautions=tuple(cautions(pools)),
        draft=_draft_plan(pools[0]),
    )


def _draft_plan(pool: Pool) -> DraftPlan | None:
    search, drafting = pool.search, pool.search.inventory.drafting
    if not (drafting and search.draft_budget):
        return None
    return DraftPlan(drafting.kind, search.draft_budget.draft_tokens, search.draft_memory(pool.first.degrees))


def _by_context(pool: Pool) -> dict[int, Memory]:
    search, longest = pool.search, pool.search.inventory.config.max_positions
    contexts = sorted({search.work.context, *(max(1, round(longest / 2 ** (n / 2))) for n in range(21))})
    return {context: search.with_work(context=context).memory(pool.first.degrees) for context in contexts}


def _compiled(declaration: Declaration, pools: list[Pool], int8_inputs: bool) -> compiled.Compiled:
    search, (decode, prefill) = pools[0].search, (pool.first.degrees for pool in (pools[0], pools[-1]))
    inventory, work = search.inventory, search.reserved(decode)
    return compiled.in_subprocess(
        declaration, search.chip, prefill, decode, inventory.dtype, inventory.engine, work, int8_inputs
    )
