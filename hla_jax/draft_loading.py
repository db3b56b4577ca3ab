"""The draft's part of `load`: its checks, its weights, and the speculation settings for each mesh."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from hla_jax.checkpoint.description import Found, describe_draft, min_weight_bytes
from hla_jax.checkpoint.drafts import NGRAM, OpenDraft, open_draft, require_mtp_tensors
from hla_jax.checkpoint.formats import read_model_contents
from hla_jax.checkpoint.listing import read_index
from hla_jax.checkpoint.origin import LoadedMtp
from hla_jax.checkpoint.planning import PlannedWeight, plan_weights
from hla_jax.checkpoint.source import Source
from hla_jax.config import ModelConfig
from hla_jax.engine.speculation.draft import Draft
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.errors import ConfigError, brief
from hla_jax.families import Release
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.placement import draft_mesh_problem
from hla_jax.planning.drafts import Drafting, drafting_of
from sharding.mesh import DeviceMesh


class PlannedDraft(NamedTuple):
    """The draft on one mesh. Only a draft model has a module and weights."""

    speculation: Speculation | None
    module: DraftModel | None = None
    weights: Sequence[PlannedWeight] = ()


class DraftLoader:
    """Follows the stages of `load`: `open`, `check`, `fetch` and `plan`. It holds the draft's source open."""

    def __init__(self, draft: Any, tokens: Any) -> None:
        self._draft, self._tokens, self._held = draft, tokens, contextlib.ExitStack()
        self._model: OpenDraft | None = None
        self._speculation: Speculation | None = None
        self._planned: list[PlannedDraft] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def open(self, whole: Release, config: ModelConfig) -> Drafting | None:
        """Checks the draft against the layers that are loaded. Returns it as the planner takes it."""
        if not isinstance(self._draft, Draft):
            self._model = self._held.enter_context(open_draft(self._draft, whole))
        if self._model and len(config.layers) < len(whole.config.layers):
            raise ConfigError(
                f"draft={brief(self._draft)} reads the hidden states of the whole model; "
                f'leave out layers, or use draft="{NGRAM}"'
            )
        if drafting := drafting_of(self._draft, self._tokens, self._model):
            draft = drafting.draft
            draft = draft if isinstance(draft, Draft) else ModelDraft(describe_draft(draft))
            self._speculation = Speculation.of(draft, self._tokens, config)
        return drafting

    def check(self, meshes: Sequence[DeviceMesh | None]) -> int:
        """Checks that each mesh can run the draft. Returns the least bytes that its weights can take."""
        self._planned = [PlannedDraft(self._speculation)] * len(meshes)
        if not self._model:
            return 0
        for mesh in meshes:
            if mesh and (problem := draft_mesh_problem(self._model.release.config, mesh.degrees)):
                raise ConfigError(f"the mesh {mesh} cannot run draft={brief(self._draft)}: {problem}")
        return min_weight_bytes(describe_draft(self._model.release))

    def fetch(self, target: Source) -> None:
        """Checks the draft's tensors as far as it can before the target's weights are fetched."""
        if not self._model:
            return
        if source := self._model.source:
            source.fetch_weights()
            self._plan(read_model_contents(source.folder, self._model.release, None).tensors, source.folder)
        elif target.hub_id or target.url:
            target.fetch_index()
            if names := read_index(target.folder):
                require_mtp_tensors(self._model.release, names, target.hub_id or target.place)

    def plan(self, target: Source, found: Found) -> list[PlannedDraft]:
        """Returns the draft for each mesh. An MTP layer's tensors are among those `found` in the target."""
        if self._model and not self._model.source:
            require_mtp_tensors(self._model.release, found, target.hub_id or target.place)
            self._plan(found, target.folder)
        return self._planned

    @property
    def mtp(self) -> LoadedMtp | None:
        """The draft model, if it is part of the target's checkpoint."""
        if self._model and not self._model.source and (module := self._planned[0].module):
            return LoadedMtp(self._model.release, module)
        return None

    def _plan(self, found: Found, folder: Path) -> None:
        """Gives each mesh a module of its own, in the formats of the tensors `found`."""
        assert self._model
        assert self._speculation
        for nth in range(len(self._planned)):
            module = describe_draft(self._model.release, found)
            speculation = dataclasses.replace(self._speculation, draft=ModelDraft(module))
            weights = plan_weights(self._model.release, module, found, folder)
            self._planned[nth] = PlannedDraft(speculation, module, weights)
