"""Lists a model's weights and their stored tensors, from the config alone or with the files."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from hla_jax.checkpoint.shards import FP8, StoredTensor
from hla_jax.config import ModelConfig
from hla_jax.families.layout import Piece, Shape, Tensor
from hla_jax.families.quantisation import Fp8Storage
from hla_jax.families.release import Release
from hla_jax.layers.model import Model
from hla_jax.layers.vision import Tower
from hla_jax.layers.weights import ArrayFormat, Fp8Weight, format_of, named_weights
from pallas_kernels.matmul.formats import scale_shape

_log = logging.getLogger("hla_jax")
Found = Mapping[str, StoredTensor]
TABLES = "embedding", "head"


class Described(NamedTuple):
    path: str
    variable: nnx.Variable
    pieces: Iterator[Piece]


def describe_model(
    release: Release, backend: str = "auto", dtype: Any = "float32", found: Found | None = None
) -> Model:
    """Builds a model of shapes only. Where the tensors `found` and the config disagree, the tensors win."""
    model = Model(release.config if found is None else _config_as_stored(release, found), backend, dtype)
    if fp8 := release.fp8:
        for path, variable in list(named_weights(model)):
            if _stays_fp8(release, fp8, path, variable, found):
                *owners, name = path.split(".")
                setattr(functools.reduce(getattr, owners, model), name, Fp8Weight(variable, fp8.block))
    return model


def describe_weights(release: Release, model: Model, found: Found | None = None) -> Iterator[Described]:
    for path, weight in named_weights(model, whole=True):
        weight_format = format_of(weight)
        for variable, array in zip(weight_format.variables, weight_format.arrays, strict=True):
            own_path = f"{path}.{array.attribute}".rstrip(".")
            if array.tensor:
                pieces = _pieces(release, path, weight_format.shape, found)
                pieces = map(functools.partial(_in_array, array), pieces)
            else:
                pieces = _pieces(release, own_path, variable.get_value().shape, found)
            yield Described(own_path, variable, pieces)


def expected_tensors(release: Release, found: Found | None = None) -> dict[str, Tensor]:
    """Returns every tensor that the model uses, as the config declares it or as the files store it."""
    weights = describe_weights(release, describe_model(release, found=found), found)
    return {piece.tensor.name: piece.tensor for weight in weights for piece in weight.pieces}


def min_weight_bytes(model: Model) -> int:
    """Returns the weights' size if no float takes more than two bytes."""
    shapes = [variable.get_value() for _, variable in named_weights(model)]
    return sum(shape.size * min(2, shape.dtype.itemsize) for shape in shapes)


def fp8_scales_of(tensor: Tensor, block: tuple[int, int]) -> Tensor:
    return Tensor(f"{tensor.name}_scale_inv", scale_shape(tensor.shape, block), "F32")


def is_tied(release: Release) -> bool:
    """Whether the config ties the head to the embedding, in a family that has a name for a stored head."""
    return release.config.tied_head and all("head" in layout.outer for layout in release.layouts)


def spellings(release: Release, path: str, shape: Shape) -> list[Tensor]:
    """Returns a weight's first tensor in each layout."""
    return [next(layout.pieces(release.config, path, shape)).tensor for layout in release.layouts]


def _pieces(release: Release, path: str, shape: Shape, found: Found | None) -> Iterator[Piece]:
    """Uses the first layout whose first tensor is in `found`, or else the released layout."""
    # Of two tied tensors, a tool may have saved either.
    paths = TABLES if path == "embedding" and is_tied(release) else [path]
    for stored_as, layout in itertools.product(paths, release.layouts if found else ()):
        first = next(pieces := layout.pieces(release.config, stored_as, shape))
        if found and first.tensor.name in found:
            return itertools.chain([first], pieces)
    return release.layouts[0].pieces(release.config, path, shape)


def _config_as_stored(release: Release, found: Found) -> ModelConfig:
    config = release.config

    def first_tensor(path: str, shape: Shape) -> str:
        return next(_pieces(release, path, shape, found)).tensor.name

    # As in `transformers`, a stored head is used even if the config ties it to the embedding.
    if is_tied(release):
        embedding, head = (first_tensor(path, (config.vocab_size, config.width)) for path in TABLES)
        config = dataclasses.replace(config, tied_head=head not in found or head == embedding)
    if config.vision:
        tower = named_weights(Tower(config.vision, config.width), "vision.")
        if not any(first_tensor(path, variable.get_value().shape) in found for path, variable in tower):
            _log.warning("The checkpoint has none of its vision tower's tensors, so it takes text only.")
            config = dataclasses.replace(config, vision=None)
    return config


def _stays_fp8(
    release: Release, fp8: Fp8Storage, path: str, variable: nnx.Variable, found: Found | None
) -> bool:
    """Whether this is a text-model matrix made of whole FP8 blocks. Others are dequantised on load."""
    shape, axes = variable.get_value().shape, variable.get_metadata()["logical_axes"]
    if len(shape) < 2 or axes[-1] is None or not path.startswith(("layers.", "head")):
        return False

    def fits(piece: Piece) -> bool:
        name, stored_shape = piece.tensor[:2]
        if piece.start is None:
            whole_blocks = piece.view is None and stored_shape == shape[len(piece.place) :]
        else:
            whole_blocks = piece.start // shape[-1] % stored_shape[-2] % fp8.block[0] == 0
        is_fp8 = fp8.announces(name) if found is None else name in found and found[name].dtype == FP8
        return is_fp8 and whole_blocks

    return all(map(fits, _pieces(release, path, shape, found)))


def _in_array(array: ArrayFormat, piece: Piece) -> Piece:
    """Maps a piece of a quantised matrix to the piece of one of its arrays, such as its scales."""
    assert array.tensor
    (suffix, dtype), shape = array.tensor, array.shape_for(piece.tensor.shape)
    tensor = piece.tensor._replace(name=piece.tensor.name + suffix, shape=shape, dtype=dtype)
    if piece.start is None:
        return piece._replace(tensor=tensor)
    rows, columns = piece.tensor.shape[-2:]
    (matrix, row), column = divmod(piece.start // columns, rows), piece.start % columns
    start = (matrix * shape[-2] + row // array.block[0]) * shape[-1] + column // array.block[1]
    return piece._replace(tensor=tensor, start=start)
