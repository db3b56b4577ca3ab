"""Opens a checkpoint in either format."""

import logging
import os
from pathlib import Path

from hla_jax.checkpoint.adapter import merge_adapter
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, LoraConfig, refuse_lone_adapter
from hla_jax.checkpoint.listing import NameTest, NoWeightsError, read_shards
from hla_jax.checkpoint.orbax.manifest import MANIFEST, PIECES
from hla_jax.checkpoint.orbax.reader import read_orbax
from hla_jax.checkpoint.shards import Contents
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError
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
    return merge_adapter(contents, folder, release, lora)
