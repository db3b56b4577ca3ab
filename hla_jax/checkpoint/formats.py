"""Opens a checkpoint in either format, with any adapter."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hla_jax.checkpoint.adapter import Applied, apply_adapter
from hla_jax.checkpoint.adapter_config import (
    ADAPTER_CONFIG,
    LoraConfig,
    read_adapter_config,
    refuse_lone_adapter,
)
from hla_jax.checkpoint.listing import NameTest, NoWeightsError, read_shards
from hla_jax.checkpoint.orbax.manifest import MANIFEST, PIECES, has_saved_adapter
from hla_jax.checkpoint.orbax.reader import read_orbax
from hla_jax.checkpoint.shards import Contents
from hla_jax.checkpoint.source import Source, open_source
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError, ConfigError, brief
from hla_jax.families import Release

_log = logging.getLogger("hla_jax")


def read_contents(folder: Path, wanted: NameTest | None = None, needed: NameTest = bool) -> Contents:
    """Lists the stored tensors, without any adapter. The tests of names are those of `read_shards`."""
    if os.path.lexists(folder / MANIFEST):
        return read_orbax(folder)
    if (folder / PIECES).is_dir() and not any(folder.glob("model*.safetensors*")):
        raise CheckpointError(f"{folder} is not a whole checkpoint: it has {PIECES}/, but no {MANIFEST}")
    try:
        return read_shards(folder, wanted, needed)
    except NoWeightsError:
        if (folder / ADAPTER_CONFIG).exists():
            refuse_lone_adapter(folder)
        raise


def read_model_contents(
    folder: Path, release: Release, lora: LoraConfig | None, wanted: NameTest | None = None
) -> Contents:
    """Lists the tensors that the model is made of, with the folder's adapter merged into them."""
    is_used, tied_head = uses(release), "lm_head.weight" if release.config.tied_head else None
    contents = read_contents(folder, wanted, lambda name: is_used(name) and name != tied_head)
    if lora is None:
        return contents
    _log.info("Merging the LoRA adapter in %s into the weights.", folder)
    return apply_adapter(contents, folder, release, lora).contents


class Adapter(NamedTuple):
    """The PEFT adapter that a caller has named."""

    source: Source
    config: LoraConfig


@contextlib.contextmanager
def open_adapter(adapter: str | os.PathLike[str] | None) -> Iterator[Adapter | None]:
    if adapter is None:
        yield None
        return
    if not isinstance(adapter, str | os.PathLike) or not str(adapter).strip():
        raise ConfigError(f"adapter must be a folder or a Hugging Face id, not {brief(adapter)}")
    with open_source(adapter) as source:
        if not os.path.lexists(source.folder / ADAPTER_CONFIG) or not (
            lora := read_adapter_config(source.folder)
        ):
            raise CheckpointError(f"{adapter} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        source.fetch_adapter()
        yield Adapter(source, lora)


def read_adapted_contents(
    source: Source,
    release: Release,
    own: LoraConfig | None,
    named: Adapter | None,
    wanted: NameTest | None,
    keep_apart: bool,
) -> Applied:
    """Merges the checkpoint's `own` adapter, and applies the `named` one, or the one that `save` wrote."""
    if own and (named.source.place == source.place if named else has_saved_adapter(source.folder)):
        named, own = Adapter(source, own), None
    elif own and named and has_saved_adapter(source.folder):
        # An adapter that was saved from this model is `own`, or `own` trained further, and would count twice.
        _log.warning("adapter= takes the place of the adapter that %s was saved with.", source.place)
        own = None
    elif own and named:
        _log.warning("%s has an adapter of its own, and adapter= is applied on top of it.", source.place)
    contents = read_model_contents(source.folder, release, own, wanted)
    if not named:
        return Applied(contents)
    return apply_adapter(contents, named.source.folder, release, named.config, True, keep_apart)
