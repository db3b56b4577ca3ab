"""Reads a checkpoint's config with the caller's overrides, and names those that its weights contradict."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.errors import CheckpointError, ConfigError, brief
from hla_jax.families.overrides import Override, overridden, resolve_overrides
from hla_jax.families.release import Release
from hla_jax.files import read_json
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights

_log = logging.getLogger("hla_jax")


class OverriddenConfig:
    def __init__(self, file: Path, overrides: Any) -> None:
        self._file, self._declaration = file, read_declaration(file)
        self._overrides = resolve_overrides(self._declaration.config, overrides)

    def release(self) -> Release:
        try:
            return self._release(self._overrides)
        except ConfigError as error:
            if not self._overrides:
                raise
            raise ConfigError(f"with the override {_listed(self._overrides)}: {error}") from None

    def files(self) -> dict[str, bytes]:
        """Returns config.json as it is to be saved, if it has changed."""
        if not self._overrides:
            return {}
        return {
            "config.json": json.dumps(overridden(read_json(self._file), self._overrides), indent=2).encode()
        }

    @contextlib.contextmanager
    def matching_weights(self) -> Iterator[None]:
        """Blames a mismatch with the tensors on the overrides that change the weights' shapes, if any do."""
        try:
            yield
        except CheckpointError as error:
            plain, own = self._shapes([]), self._overrides
            if self._shapes(own) == plain:
                raise
            blamed = [each for each in own if self._shapes([each]) != plain] or own
            raise ConfigError(
                f"the override {_listed(blamed)} contradicts the weights; hla_jax.create makes new ones. "
                f"With it, {error}"
            ) from None

    def warn_if_untied(self, model: Model) -> None:
        """Warns of an override that ties the head, if the checkpoint stores a head of its own."""
        tying = [each for each in self._overrides if each.keys[-1] == "tie_word_embeddings" and each.value]
        if tying and not model.config.tied_head:
            _log.warning("The override %s changes nothing: the stored head is used.", _listed(tying))

    def _release(self, overrides: Sequence[Override]) -> Release:
        declaration = self._declaration
        return declaration._replace(config=overridden(declaration.config, overrides)).release()

    def _shapes(self, overrides: Sequence[Override]) -> dict[str, Any] | None:
        with contextlib.suppress(ConfigError):
            return {path: each.shape for path, each in named_weights(Model(self._release(overrides).config))}
        return None


def _listed(overrides: Sequence[Override]) -> str:
    return ", ".join(dict.fromkeys(f"{name}={brief(value, 60)}" for name, _, value in overrides))
