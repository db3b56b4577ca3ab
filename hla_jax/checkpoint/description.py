"""Lists a model's weights and their stored tensors, from the config alone or with the files."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from flax import nnx

from hla_jax.checkpoint.shards import StoredTensor, dtype_name
from hla_jax.config import GeluProjectorConfig, ModelConfig
from hla_jax.families.layout import Piece, Shape, Tensor
from hla_jax.families.quantised import compressed_tensors
from hla_jax.families.quantised.scheme import Scheme, first_tensors, stored_name
from hla_jax.families.release import DraftRelease, Release
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from hla_jax.layers.quantised import Encoding, QuantisedWeight
from hla_jax.layers.vision import Tower
from hla_jax.layers.weights import ArrayFormat, format_of, metadata, named_weights

_log = logging.getLogger("hla_jax")
Found = Mapping[str, StoredTensor]
Module = TypeVar("Module", bound=nnx.Module)
TABLES = "embedding", "head"
IMAGE_ROTATION = "vision.merger.projector.rotation"


class Described(NamedTuple):
    path: str
    variable: nnx.Variable
    pieces: Iterator[Piece]


class StoredPiece(NamedTuple):
    piece: Piece
    """Its tensor is as it would be in floats."""
    scheme: Scheme | None


def describe_model(
    release: Release, backend: str = "auto", dtype: Any = "float32", found: Found | None = None
) -> Model:
    """Builds a model of shapes only. Where the tensors `found` and the config disagree, the tensors win."""
    return _with_packed_weights(release, Model(_config_as_stored(release, found), backend, dtype), found)


def describe_draft(release: DraftRelease, found: Found | None = None) -> DraftModel:
    """Builds a draft model of shapes only, as `describe_model` builds its target."""
    return _with_packed_weights(release, release.build(), found)


def describe_module(release: Release, found: Found | None = None) -> nnx.Module:
    """Builds the model or the draft model that a release stands for."""
    if isinstance(release, DraftRelease):
        return describe_draft(release, found)
    return describe_model(release, found=found)


def _with_packed_weights(release: Release, model: Module, found: Found | None) -> Module:
    for path, weight in list(named_weights(model, whole=True)) if release.recipe else ():
        if isinstance(weight, nnx.Variable) and (packed := _packed(release, path, weight, found)):
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, model), name, packed)
    return model


def describe_storage(
    release: Release, model: nnx.Module, found: Found | None = None
) -> Iterator[tuple[str, Any, Iterator[StoredPiece]]]:
    """Yields each weight with its path and its pieces. A quantised weight comes as one object."""
    for path, weight in named_weights(model, whole=True):
        yield path, weight, _stored_pieces(release, path, format_of(weight).shape, found)


def describe_weights(release: Release, model: nnx.Module, found: Found | None = None) -> Iterator[Described]:
    """Yields each array of each weight. The tensors of a quantised one have their shapes in memory."""
    for path, weight, pieces in describe_storage(release, model, found):
        if not isinstance(weight, QuantisedWeight):
            yield Described(path, weight, (each.piece for each in pieces))
            continue
        for variable, array in zip(weight.variables, weight.arrays, strict=True):
            dtype = dtype_name(variable.get_value().dtype)
            pieces = _stored_pieces(release, path, weight.shape, found)
            yield Described(f"{path}.{array.attribute}", variable, _as_held(array, dtype, pieces))


def expected_matrices(release: Release, found: Found | None = None) -> dict[str, StoredPiece]:
    """Returns a piece of every tensor that the model uses, by its name as floats."""
    weights = describe_storage(release, describe_module(release, found), found)
    return {each.piece.tensor.name: each for _, _, pieces in weights for each in pieces}


def tensors_of(stored: StoredPiece, found: Found | None = None) -> list[Tensor]:
    tensor, scheme = stored.piece.tensor, stored.scheme
    return [each for _, each in scheme.tensors(tensor, found)] if scheme else [tensor]


def expected_tensors(release: Release, found: Found | None = None) -> dict[str, Tensor]:
    """Returns every tensor that the model uses, as the config declares it or as the files store it."""
    expected = {}
    for _, _, pieces in describe_storage(release, describe_module(release, found), found):
        # A stack's codes come before its scales. Random checkpoints draw their values in this order.
        for tensors in itertools.zip_longest(*(tensors_of(each, found) for each in pieces)):
            expected.update({tensor.name: tensor for tensor in tensors if tensor})
    return expected


def min_weight_bytes(model: nnx.Module) -> int:
    """Returns the weights' size if no float takes more than two bytes."""
    shapes = [variable.get_value() for _, variable in named_weights(model)]
    return sum(shape.size * min(2, shape.dtype.itemsize) for shape in shapes)


def is_tied(release: Release) -> bool:
    """Whether the config ties the head to the embedding, in a family that has a name for a stored head."""
    return release.config.tied_head and all("head" in layout.outer for layout in release.layouts)


def spellings(release: Release, path: str, shape: Shape) -> list[Tensor]:
    """Returns a weight's first tensor in each layout."""
    return [next(layout.pieces(release.config, path, shape)).tensor for layout in release.layouts]


def array_piece(array: ArrayFormat, piece: Piece) -> Piece:
    """Maps a piece of a quantised matrix, which is whole rows, to that of one array, such as its scales."""
    if piece.start is None:
        return piece
    rows, columns = piece.tensor.shape[-2:]
    (matrix, row), shape = divmod(piece.start // columns, rows), array.shape_for(piece.tensor.shape)
    return piece._replace(start=(matrix * shape[-2] + row // (array.block[0] or rows)) * shape[-1])


def _as_held(array: ArrayFormat, dtype: str, pieces: Iterator[StoredPiece]) -> Iterator[Piece]:
    for piece, scheme in pieces:
        assert scheme
        packing, matrix = scheme.packings[array.attribute], piece.tensor
        own = packing.dtype if dtype == "U8" and scheme.is_verbatim(array.attribute) else dtype
        tensor = Tensor(stored_name(matrix.name, packing.name), array.shape_for(matrix.shape), own)
        yield array_piece(array, piece)._replace(tensor=tensor)


def _stored_pieces(release: Release, path: str, shape: Shape, found: Found | None) -> Iterator[StoredPiece]:
    pieces, recipe = _pieces(release, path, shape, _names(release, found)), release.recipe
    if len(shape) == 3 and _is_mxfp4_stack(release.config, path):
        return (StoredPiece(piece, compressed_tensors.MXFP4) for piece in pieces)
    if recipe is None:
        return (StoredPiece(piece, None) for piece in pieces)
    # The tensor's shape counts, since a vector of the model may be stored as a linear layer with one row.
    return (
        StoredPiece(each, recipe.scheme_of(path, each.tensor, found) if len(each.tensor.shape) > 1 else None)
        for each in pieces
    )


def _is_mxfp4_stack(config: ModelConfig, path: str) -> bool:
    if not path.startswith("layers.") or path.split(".")[2] != "feed_forward":
        return False
    return getattr(config.layers[int(path.split(".")[1])].feed_forward, "mxfp4", False)


def _names(release: Release, found: Found | None) -> Collection[str] | None:
    """Returns the names of the checkpoint's tensors, if its files or its declaration give them."""
    return release.recipe.tensor_names if found is None and release.recipe else found


def _has(names: Collection[str], tensor: str) -> bool:
    return any(name in names for name in first_tensors(tensor))


def _pieces(release: Release, path: str, shape: Shape, names: Collection[str] | None) -> Iterator[Piece]:
    """Uses the first layout whose first tensor is among `names`, or else the released layout."""
    # Of two tied tensors, a tool may have saved either.
    paths = TABLES if path == "embedding" and is_tied(release) else [path]
    for stored_as, layout in itertools.product(paths, release.layouts if names else ()):
        first = next(pieces := layout.pieces(release.config, stored_as, shape))
        if names and _has(names, first.tensor.name):
            return itertools.chain([first], pieces)
    # Quantisers take a stack of experts apart, into linear layers.
    for layout in release.layouts if release.recipe and len(shape) == 3 and ".feed_forward." in path else ():
        if len((first := next(pieces := layout.pieces(release.config, path, shape))).tensor.shape) == 2:
            return itertools.chain([first], pieces)
    return release.layouts[0].pieces(release.config, path, shape)


def _config_as_stored(release: Release, found: Found | None) -> ModelConfig:
    config = release.config
    if (names := _names(release, found)) is None:
        return config

    def first_tensor(path: str, shape: Shape) -> str:
        return next(_pieces(release, path, shape, names)).tensor.name

    # As in `transformers`, a stored head is used even if the config ties it to the embedding.
    if is_tied(release):
        embedding, head = (first_tensor(path, (config.vocab_size, config.width)) for path in TABLES)
        config = dataclasses.replace(config, tied_head=not _has(names, head) or head == embedding)
    if not (vision := config.vision):
        return config
    tower = named_weights(Tower(vision, config.width), "vision.")
    if not any(_has(names, first_tensor(path, variable.get_value().shape)) for path, variable in tower):
        if found is not None:
            _log.warning("The checkpoint has none of its vision tower's tensors, so it takes text only.")
        return dataclasses.replace(config, vision=None)
    is_named = IMAGE_ROTATION in release.layouts[0].outer
    may_rotate = is_named and isinstance(vision.projector, GeluProjectorConfig)
    if may_rotate and _has(names, first_tensor(IMAGE_ROTATION, (config.width, config.width))):
        projector: Any = vision.projector
        vision = dataclasses.replace(vision, projector=dataclasses.replace(projector, rotated=True))
    return dataclasses.replace(config, vision=vision)


def _packed(
    release: Release, path: str, variable: nnx.Variable, found: Found | None
) -> QuantisedWeight | None:
    """Returns a text-model matrix in its packed format, if it can keep one. Others are decoded on load."""
    shape, axes = variable.get_value().shape, metadata(variable)["logical_axes"]
    if len(shape) < 2 or axes[-1] is None or not path.startswith(("layers.", "head")):
        return None
    pieces = _stored_pieces(release, path, shape, found)
    if not (first := next(pieces)).scheme or not (encoding := first.scheme.encoding).holds(shape[-1]):
        return None
    if encoding.reordered and len(shape) > 2:  # each expert would need its input in another order
        return None
    scale_dtypes = set()
    for piece, scheme in itertools.chain([first], () if found is None else pieces):
        if not scheme or scheme.encoding != encoding or not _is_whole_blocks(piece, shape, encoding):
            return None
        scale_dtypes.add(_scale_dtype(piece.tensor, scheme, found))
    return QuantisedWeight(encoding, *zip(shape, axes, strict=True), bf16_scales=scale_dtypes == {"BF16"})


def _is_whole_blocks(piece: Piece, shape: Shape, encoding: Encoding) -> bool:
    stored = piece.tensor.shape
    if piece.start is None:
        return piece.view is None and stored == shape[len(piece.place) :]
    row, column = divmod(piece.start, shape[-1])
    return stored[-1] == shape[-1] and not column and row % stored[-2] % encoding.block[0] == 0


def _scale_dtype(matrix: Tensor, scheme: Scheme, found: Found | None) -> str:
    """Returns the dtype of a matrix's scales. Those that are computed from several tensors are float32."""
    packing = scheme.packings["scale"]
    if packing.dtype == "F32":
        return "F32"
    stored = (found or {}).get(stored_name(matrix.name, packing.name))
    return (stored and stored.dtype) or packing.dtype or matrix.dtype
