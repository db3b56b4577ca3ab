"""`hla quantize`: streams a checkpoint into a quantised one, a matrix at a time."""

import contextlib
import functools
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hla_jax.checkpoint.adapter_config import read_adapter_config
from hla_jax.checkpoint.conversion import fingerprint, write_draft
from hla_jax.checkpoint.declaration import Declaration, read_declaration, unquantised
from hla_jax.checkpoint.description import describe_module, describe_storage
from hla_jax.checkpoint.destination import destination_at
from hla_jax.checkpoint.drafts import mtp_release
from hla_jax.checkpoint.formats import read_contents, read_model_contents
from hla_jax.checkpoint.packed_tensors import HeldMatrix
from hla_jax.checkpoint.planning import plan_weights, tensor_reader
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.rounding import round_rows
from hla_jax.checkpoint.shards import (
    DTYPES,
    FLOATS,
    MODELSLIM_NAMES,
    USUAL_NAMES,
    Contents,
    FileNames,
    StoredTensor,
    header_for,
    index_for,
)
from hla_jax.checkpoint.source import open_source, read_small_files
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.layout import Piece, Shape, Tensor
from hla_jax.families.quantised import SECTION, modelopt, modelslim
from hla_jax.families.quantised.presets import WRITTEN, Preset, preset_name
from hla_jax.families.quantised.scheme import Scheme
from hla_jax.families.quantised.values import Arrays
from hla_jax.families.release import Release
from hla_jax.layers.weights import format_of

SHARD_BYTES = 2 << 30
_STEP_VALUES = 1 << 18  # rounded at once, so that they stay in the CPU's cache
_OTHER_SETTINGS = modelslim.DESCRIPTION, modelopt.SETTINGS_FILE
_log = logging.getLogger("hla_jax")


class Quantisation(NamedTuple):
    destination: Path
    format: str
    tensors: int
    tensor_bytes: int
    source_bytes: int
    resumed_bytes: int  # written by an earlier run
    errors: dict[str, float]
    """For each quantised matrix, the Frobenius norm of its rounding error over its own."""


class _Job(NamedTuple):
    """A matrix to quantise, which is some rows of a tensor."""

    matrix: Tensor
    scheme: Scheme
    source: StoredTensor
    first_row: int


def quantize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str,
    force: bool = False,
    progress: bool | None = None,
) -> Quantisation:
    """Writes a checkpoint in `format`, one of w8a8, w4a8, int4 and mxfp4. It resumes as `convert` does."""
    name = preset_name("--format", format, WRITTEN)
    with (
        open_source(source) as opened,
        destination_at(destination, opened.url or opened.folder, force) as target,
    ):
        folder, declaration = opened.folder, read_declaration(opened.config_path())
        release, lora = declaration.release(), read_adapter_config(folder)
        opened.fetch_weights()
        stored, files = read_model_contents(folder, release, lora), read_small_files(folder)
        preset, errors = WRITTEN[name](release.config), dict[str, float]()
        jobs, others = _divide(release, preset, stored.tensors, folder)
        if not jobs:
            raise ConfigError(f"no matrix of {source} has rows that divide into the groups of {name}")
        contents, written = _new_checkpoint(declaration, preset, jobs, others, files, errors)
        stamp = functools.partial(fingerprint, folder, stored, files, name)
        resumed = write_draft(target, contents, written, "safetensors", stamp, "Quantising", progress)
        read_contents(target.draft)
        target.publish()
    sizes = (sum(tensor.size for tensor in each.tensors.values()) for each in (contents, stored))
    return Quantisation(target.path, name, len(contents.tensors), next(sizes), next(sizes), resumed, errors)


def _divide(
    release: Release, preset: Preset, found: Mapping[str, StoredTensor], folder: Path
) -> tuple[list[_Job], list[StoredTensor]]:
    """Returns the matrices to quantise, and the tensors that stay floats. Quantised sources are decoded."""
    (jobs, floats), is_used = _divide_module(release, preset, found, folder), uses(release)
    others = [tensor for name, tensor in found.items() if not is_used(name)]
    # An MTP layer of floats is kept as it is. A quantised one is converted with the model, if it would load.
    with contextlib.suppress(ConfigError, CheckpointError):
        in_mtp = uses(mtp := mtp_release(release))
        if any(tensor.dtype not in FLOATS for tensor in others if in_mtp(tensor.name)):
            more_jobs, more_floats = _divide_module(mtp, preset, found, folder)
            jobs, floats = jobs + more_jobs, floats + more_floats
            others = [tensor for tensor in others if not in_mtp(tensor.name)]
    return jobs, [*floats, *_unused_floats(release, others)]


def _divide_module(
    release: Release, preset: Preset, found: Mapping[str, StoredTensor], folder: Path
) -> tuple[list[_Job], list[StoredTensor]]:
    plan_weights(release, model := describe_module(release, found), found, folder)
    jobs, floats, as_floats = dict[str, _Job](), dict[str, StoredTensor](), tensor_reader(found)
    for path, weight, pieces in describe_storage(release, model, found):
        experts = functools.cache(functools.partial(_experts, release, path, format_of(weight).shape))
        for stored in pieces:
            source, tensor = as_floats(stored), stored.piece.tensor
            if len(tensor.shape) == 3 and ".feed_forward." in path:
                matrices = _unstacked(stored.piece, experts(tensor.name.partition("layers.")[0]))
            else:
                matrices = [(tensor, 0)]
            if matrices and (scheme := preset.announced(path, matrices[0][0])):
                jobs |= {matrix.name: _Job(matrix, scheme, source, row) for matrix, row in matrices}
            else:
                floats[source.name] = source
    return list(jobs.values()), list(floats.values())


def _experts(release: Release, path: str, shape: Shape, prefix: str) -> list[Tensor]:
    """Returns a stack's matrices as separate tensors, as other programs want them, if a layout names any."""
    for layout in release.layouts:
        if layout.layer_prefix.partition("layers.")[0] == prefix:
            tensors = [piece.tensor for piece in layout.pieces(release.config, path, shape)]
            if len(tensors[0].shape) == 2:
                return tensors
    return []


def _unstacked(piece: Piece, experts: list[Tensor]) -> list[tuple[Tensor, int]]:
    """Returns the experts in a piece of a stacked tensor, which is one or all, each with its first row."""
    if experts and piece.start is not None and isinstance(expert := piece.place[0], int):
        return [(experts[expert], piece.start // piece.tensor.shape[-1])]
    return [(matrix, nth * matrix.shape[0]) for nth, matrix in enumerate(experts)]


def _unused_floats(release: Release, unused: list[StoredTensor]) -> list[StoredTensor]:
    """Returns what the model does not read, such as a draft layer, but for modules that are quantised."""
    if not release.recipe:
        return unused
    modules = {tensor.name.rpartition(".")[0] for tensor in unused if tensor.dtype not in FLOATS}
    if modules:
        _log.warning("%s and %d more unused, quantised modules are left out.", min(modules), len(modules) - 1)
    old_scales = re.compile("|".join(release.recipe.unused) or "(?!)")
    return [x for x in unused if x.name.rpartition(".")[0] not in modules and not old_scales.match(x.name)]


def _new_checkpoint(
    source: Declaration,
    preset: Preset,
    jobs: list[_Job],
    others: list[StoredTensor],
    files: dict[str, bytes],
    errors: dict[str, float],
) -> tuple[Contents, dict[str, bytes]]:
    """Returns the tensors and the small files to write. Matrices are rounded as their tensors are read."""

    @functools.lru_cache(maxsize=1)  # a matrix's tensors are written one after another
    def rounded(nth: int) -> Arrays:
        arrays, errors[jobs[nth].matrix.name] = _round(jobs[nth])
        return arrays

    groups, labels = [[tensor] for tensor in others], dict.fromkeys((x.name for x in others), modelslim.FLOAT)
    for nth, (matrix, scheme, _, _) in enumerate(jobs):
        held = HeldMatrix(matrix, scheme, functools.partial(rounded, nth), {}, {})
        groups.append([held.tensor(*each) for each in scheme.tensors(matrix)])
        labels |= dict.fromkeys((tensor.name for tensor in groups[-1]), scheme.title)
    files = {name: data for name, data in files.items() if name not in _OTHER_SETTINGS}
    config, description = unquantised(source.config), None
    if preset.settings is None:
        description = modelslim.new_description(labels)
        files[modelslim.DESCRIPTION] = json.dumps(description, indent=2).encode()
    else:
        config[SECTION] = preset.quantization_config([job.matrix for job in jobs], others)
    Declaration(source.file, config, description).release()  # refuses sizes that the format cannot take
    files["config.json"] = json.dumps(config, indent=2).encode()
    return _in_shards(groups, USUAL_NAMES if description is None else MODELSLIM_NAMES), files


def _in_shards(groups: list[list[StoredTensor]], names: FileNames) -> Contents:
    """Fills shards in the natural order of the tensors' names, so that `layers=` needs few of them."""
    shards: list[list[StoredTensor]] = [[]]
    room = SHARD_BYTES
    for group in sorted(groups, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(9), each[0].name)):
        if (size := sum(tensor.size for tensor in group)) > room and shards[-1]:
            shards.append([])
            room = SHARD_BYTES
        shards[-1] += group
        room -= size
    files: dict[str, Any] = {
        f"{names.stem}-{nth:05d}-of-{len(shards):05d}.safetensors": each for nth, each in enumerate(shards, 1)
    }
    tensors = {tensor.name: tensor for shard in shards for tensor in shard}
    return Contents({file: header_for(each) for file, each in files.items()}, index_for(files), tensors)


def _round(job: _Job) -> tuple[Arrays, float]:
    """Returns a matrix's arrays, and its relative error."""
    (rows, inputs), encoding = job.matrix.shape, job.scheme.encoding
    scale_dtype = DTYPES[job.scheme.packings["scale"].dtype or job.matrix.dtype]
    step, packed, scales, squares = max(1, _STEP_VALUES // inputs), [], [], np.zeros(2)
    for start in range(job.first_row, job.first_row + rows, step):
        part = range(start, min(start + step, job.first_row + rows))
        if not np.isfinite(values := read_box(job.source, part).astype(np.float32)).all():
            raise CheckpointError(f"{job.source.name} in {job.source.file} has a value that is not finite")
        codes, scale, nearest = round_rows(encoding, values, scale_dtype)
        packed.append(codes)
        scales.append(scale)
        squares += [np.einsum("ij,ij->", x, x) for x in (values - nearest.reshape(values.shape), values)]
    error = math.sqrt(squares[0] / squares[1]) if squares[1] else 0.0
    return {"packed": np.concatenate(packed), "scale": np.concatenate(scales)}, error
