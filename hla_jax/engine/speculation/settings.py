"""A draft and its number of tokens, checked against the model that it is for."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax

from hla_jax.config import ModelConfig
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.speculation.backoff import DraftBudget
from hla_jax.engine.speculation.draft import Draft
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.hook_points import row_shapes
from hla_jax.layers.state_check import require_replayable

MAX_DRAFT_TOKENS = 63
_FREE_ROWS_ON_CPU, _FREE_ROWS_ON_ACCELERATOR = 16, 64


@dataclasses.dataclass(frozen=True)
class Speculation:
    draft: Draft
    tokens: int
    taps: Mapping[int, frozenset[str]]
    """The draft's hook points inside layers: their fields, by the index of the layer in the model."""

    @classmethod
    def of(cls, draft: Draft, tokens: Any, config: ModelConfig) -> "Speculation":
        if getattr(draft.propose, "__func__", None) is Draft.propose:
            raise ConfigError(f"a draft must define propose, and {type(draft).__name__} does not")
        most = MAX_DRAFT_TOKENS if draft.max_tokens is None else draft.max_tokens
        require_integer("a draft's max_tokens", most, 1)
        require_integer("a draft's default_tokens", draft.default_tokens, 1)
        most = min(most, MAX_DRAFT_TOKENS)
        tokens = min(draft.default_tokens, most) if tokens is None else tokens
        require_integer("draft_tokens", tokens, 1, most)
        require_integer("a draft's probe_interval", draft.probe_interval, 1)
        require_replayable(config)
        return cls(draft, int(tokens), _taps(draft.hook_points, config))

    @property
    def module(self) -> DraftModel | None:
        """The draft's network, if it is one that the engine runs."""
        return self.draft.module if isinstance(self.draft, ModelDraft) else None

    def budget(self, options: EngineConfig, on_cpu: bool | None = None) -> DraftBudget:
        """By default, one sequence always has room for all its drafts."""
        on_cpu = jax.default_backend() == "cpu" if on_cpu is None else on_cpu
        free = max(_FREE_ROWS_ON_CPU if on_cpu else _FREE_ROWS_ON_ACCELERATOR, self.tokens + 1)
        return DraftBudget(self.tokens, min(options.draft_step_tokens or free, options.step_tokens))

    def lookahead(self, count: int) -> int:
        """Counts the positions, from the anchor's on, that need pages while `count` tokens are drafted."""
        return max(count + 1, self.module.lookahead(self.tokens) if self.module else 0)


def _taps(names: Any, config: ModelConfig) -> dict[int, frozenset[str]]:
    if not isinstance(names, list | tuple):
        raise ConfigError(f"a draft's hook_points must be a list of names, not {brief(names)}")
    taps = defaultdict[int, frozenset[str]](frozenset)
    for name in (each for each in names if each != "final_hidden"):
        shape = row_shapes(config).get(name) if isinstance(name, str) else None
        if shape is None or None in shape or not name.startswith("layers.") or name.endswith(".kda_state"):
            raise ConfigError(
                f"a draft cannot read {brief(name)} of this model. It may read final_hidden, and the layers' "
                "points in llm.hook_points but for kda_state, index_scores and attention_weights"
            )
        _, number, field = name.split(".")
        taps[int(number) - config.first_layer] |= {field}
    return dict(taps)
