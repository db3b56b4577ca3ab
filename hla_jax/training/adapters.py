"""The LoRA options of `finetune`, checked against the adapters that a model already has."""

import dataclasses
from typing import Any

from hla_jax.checkpoint.lora_modules import expert_modules, linear_modules
from hla_jax.errors import ConfigError, brief, require_above, require_integer
from hla_jax.layers.lora import lora_weights
from hla_jax.llm import LLM
from hla_jax.training.lora import add_lora, targeted_modules


@dataclasses.dataclass(frozen=True)
class LoraOptions:
    rank: int
    alpha: float | None
    targets: list[str] | None

    @classmethod
    def checked(cls, llm: LLM, rank: Any, alpha: Any, targets: Any) -> "LoraOptions | None":
        if rank is None:
            if alpha is not None or targets is not None:
                raise ConfigError("lora_alpha and lora_targets need a lora_rank")
            return None
        require_integer("lora_rank", rank, 1)
        if alpha is not None:
            require_above("lora_alpha", alpha, 0)
        names = [targets] if isinstance(targets, str) else targets
        if not isinstance(names, list | tuple | set | frozenset | None):
            raise ConfigError(f'lora_targets must be a list of names such as "q_proj", not {brief(targets)}')
        options = cls(int(rank), alpha, None if names is None else sorted(str(x).strip() for x in names))
        if lora_weights(llm.model):
            options._require_fitting(llm)
        return options

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "lora_rank": self.rank,
            "lora_alpha": float(self.alpha or self.rank),
            "lora_targets": self.targets,
        }

    def add_unless_present(self, llm: LLM, seed: int) -> None:
        if not lora_weights(llm.model):
            add_lora(llm, self.rank, self.alpha, self.targets, seed)

    def _require_fitting(self, llm: LLM) -> None:
        present, start = lora_weights(llm.model), "the model already has an adapter"
        if self.rank not in (ranks := {each.rank for each in present.values()}):
            raise ConfigError(f"{start} of rank {max(ranks)}, so lora_rank cannot be {self.rank}")
        scales = {each.scale for each in present.values()}
        if self.alpha is not None and self.alpha / self.rank not in scales:
            raise ConfigError(f"{start} with an alpha of {max(scales) * self.rank:g}, not {self.alpha:g}")
        if self.targets is None:
            return
        release = llm.origin.release
        wanted = {module.name for module in targeted_modules(release, self.targets)}
        for module in linear_modules(release) + expert_modules(release):
            if (module.name in wanted) != module.is_adapted(present):
                raise ConfigError(f"{start}, which differs from lora_targets in {module.name}")
