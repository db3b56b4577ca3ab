"""Safetensors files: their index, their headers and their bytes.

The safetensors library is not used, since it cannot read into a given buffer and so would copy.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hla_jax.checkpoint.regions import Runs
from hla_jax.errors import CheckpointError, brief, is_integer
from hla_jax.families.layout import Shape, Tensor
from hla_jax.files import parse_object, refuse_lfs_pointer

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FP8, FLOATS = "F8_E4M3", ("F32", "BF16", "F16")
INTEGERS = "I8", "I32", "I64"
DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    FP8: np.dtype(np.uint8),  # kept as bytes
}


def dtype_name(dtype: Any) -> str:
    """Returns the safetensors name of an array's dtype."""
    return next(name for name, known in DTYPES.items() if known == dtype)


class FileNames(NamedTuple):
    """The names of a checkpoint's safetensors files, which all start with one stem."""

    stem: str

    @property
    def single(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def any_shard(self) -> str:
        return f"{self.stem}*.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self.single}.index.json"


USUAL_NAMES, MODELSLIM_NAMES = FileNames("model"), FileNames("quant_model_weights")
INDEX = USUAL_NAMES.index_file


def file_names(folder: Path) -> FileNames:
    """Returns the names of a folder's weights. ModelSlim's come first, since it copies a source's others."""
    return MODELSLIM_NAMES if any(folder.glob(f"{MODELSLIM_NAMES.any_shard}*")) else USUAL_NAMES


@dataclasses.dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a safetensors file. Subclasses find its values elsewhere."""

    name: str
    shape: Shape
    dtype: str
    file: Path
    start: int
    size: int

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        """Reads `runs`, or else from the start. `target` must be contiguous, with this tensor's dtype."""
        starts = [0] if runs is None else runs.starts.tolist()
        try:
            with self.file.open("rb", buffering=0) as file:
                for start, run in zip(starts, target.reshape(len(starts), -1).view(np.uint8), strict=True):
                    file.seek(self.start + start * target.itemsize)
                    rest = run.data
                    while len(rest) and (count := file.readinto(rest)):
                        rest = rest[count:]
                    if len(rest):
                        raise CheckpointError(f"{self.file} is cut short inside {self.name}")
        except OSError as cause:
            raise CheckpointError(f"cannot read {self.name} from {self.file}: {cause.strerror}") from None


class Contents(NamedTuple):
    """A checkpoint's tensors, with the headers and index needed to rewrite its safetensors files."""

    headers: dict[str, bytes]  # by file name
    index_file: bytes | None
    tensors: Mapping[str, StoredTensor]

    @property
    def index_name(self) -> str:
        is_modelslim = any(name.startswith(MODELSLIM_NAMES.stem) for name in self.headers)
        return (MODELSLIM_NAMES if is_modelslim else USUAL_NAMES).index_file


def escapes_folder(file: str) -> bool:
    """Whether a path escapes its folder. Symlinks are ignored: Hugging Face's cache is made of them."""
    paths = PurePosixPath(file), PureWindowsPath(file)
    return "\0" in file or any(path.anchor or ".." in path.parts for path in paths)


def weight_map(index: Mapping[str, object], path: Path) -> dict[str, str]:
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise CheckpointError(f"{path} needs a weight_map from tensor names to file names")
    return places


def tensors_in(folder: Path, headers: Mapping[str, bytes]) -> dict[str, StoredTensor]:
    """Lists the tensors in these headers. Their files need not exist."""
    found: dict[str, StoredTensor] = {}
    for name, header in headers.items():
        add_tensors(found, parse_header(folder / name, header))
    return found


def add_tensors(found: dict[str, StoredTensor], tensors: Iterable[StoredTensor]) -> None:
    for tensor in tensors:
        if (first := found.setdefault(tensor.name, tensor)) is not tensor:
            raise CheckpointError(f"{tensor.name} is stored twice, in {first.file} and in {tensor.file}")


def read_header(path: Path) -> tuple[bytes, list[StoredTensor]]:
    """Returns a file's header and its tensors, and checks that the file is complete."""
    try:
        if not path.is_file():
            raise CheckpointError(f"the shard {path} is absent")
        with path.open("rb") as file:
            start, size = file.read(64), path.stat().st_size
            refuse_lfs_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            if size < 8 + length:
                raise CheckpointError(f"{path} is cut short: it ends inside its header, after {size} bytes")
            file.seek(8)
            header = file.read(length)
    except OSError as cause:
        raise CheckpointError(f"cannot read {path}: {cause.strerror}") from None
    tensors = parse_header(path, header)
    if size != (end := 8 + length + sum(tensor.size for tensor in tensors)):
        problem = "is cut short" if size < end else "has bytes after its last tensor"
        raise CheckpointError(f"{path} {problem}: it has {size:,} bytes, and its header says {end:,}")
    return header, tensors


def parse_header(path: Path, header: bytes) -> list[StoredTensor]:
    """Returns a safetensors header's tensors, in file order."""
    entries, end = parse_object(header, f"the header of {path}"), 8 + len(header)
    entries.pop("__metadata__", None)
    tensors = [_entry(path, end, name, entry) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.size))
    for tensor in tensors:
        if tensor.start != end:
            raise CheckpointError(
                f"{path} is damaged: {tensor.name} does not start where the tensor before it ends"
            )
        end += tensor.size
    return tensors


def _entry(path: Path, data_start: int, name: str, entry: Any) -> StoredTensor:
    try:
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        valid = isinstance(dtype, str) and all(is_integer(n) and n >= 0 for n in (*shape, begin, end))
        size = math.prod(shape) * DTYPES[dtype].itemsize if valid and dtype in DTYPES else abs(end - begin)
        if valid and size == end - begin:
            return StoredTensor(name, shape, dtype, path, data_start + begin, size)
    except (TypeError, KeyError, ValueError):
        pass
    raise CheckpointError(f"{path} is damaged: its header describes {name} as {brief(entry)}")


def tensor_bytes(tensor: Tensor | StoredTensor) -> int:
    if isinstance(tensor, StoredTensor):  # it may have a dtype that we do not know
        return tensor.size
    return math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize


def header_for(tensors: Sequence[Tensor | StoredTensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        begin, end = end, end + tensor_bytes(tensor)
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(entries).encode()
    return text + b" " * (-len(text) % 8)


def index_for(shards: Mapping[str, Sequence[Tensor | StoredTensor]]) -> bytes:
    places = {tensor.name: file for file, tensors in shards.items() for tensor in tensors}
    total = sum(tensor_bytes(tensor) for tensors in shards.values() for tensor in tensors)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": places}).encode()


def write_shards(
    folder: Path, shards: Sequence[Sequence[Tensor]], values: Callable[[Tensor], Iterable[np.ndarray]]
) -> None:
    """Writes shards and an index. `values` yields each tensor in parts, so none is held whole."""
    files = {f"model-{n:05d}-of-{len(shards):06d}.safetensors": each for n, each in enumerate(shards, 1)}
    for name, tensors in files.items():
        with (folder / name).open("wb") as file:
            file.write(len(header := header_for(tensors)).to_bytes(8, "little") + header)
            for tensor in tensors:
                file.writelines(part.reshape(-1).view(np.uint8).data for part in values(tensor))
    (folder / INDEX).write_bytes(index_for(files))
