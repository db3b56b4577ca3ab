"""Resolves a checkpoint's path, URL or Hugging Face id to a local folder."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hla_jax.checkpoint import bucket, disk, hub
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, refuse_lone_adapter
from hla_jax.checkpoint.destination import PARTIAL
from hla_jax.checkpoint.listing import NameTest, filter_index, read_index
from hla_jax.checkpoint.orbax.manifest import HEADERS, MANIFEST, PIECES
from hla_jax.checkpoint.shards import MODELSLIM_NAMES, USUAL_NAMES, file_names
from hla_jax.errors import CheckpointError, brief
from hla_jax.families.quantised.modelopt import SETTINGS_FILE
from hla_jax.families.quantised.modelslim import DESCRIPTION
from hla_jax.files import expanded
from hla_jax.prompts.tokenizer import TOKENIZER_FILES

DEMO, BUNDLED = "demo", Path(__file__).parents[1] / "demo"
_CONFIGS = "config.json", ADAPTER_CONFIG
_INDEXES = USUAL_NAMES.index_file, MODELSLIM_NAMES.index_file
_ROTATION = "optional/quarot.safetensors"
# Code that comes with a checkpoint is never fetched or run.
_SMALL_FILES = [
    "config.json",
    DESCRIPTION,
    SETTINGS_FILE,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    *TOKENIZER_FILES,
]
# We read none of these, but a converted checkpoint keeps them for other programs.
_ALSO_KEPT = [
    "added_tokens.json",
    "merges.txt",
    "tokenizer.model",
    "vocab.json",
    "video_preprocessor_config.json",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
]
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A folder with the config and tokenizer files. Remote weights are fetched once they are known to fit."""

    folder: Path
    hub_id: str | None = None
    url: Any = None
    """The `epath.Path` of a bucket's folder, of which `folder` is a temporary copy."""

    @property
    def place(self) -> Path:
        """Where the checkpoint stays once the source is closed."""
        return self.url or self.folder.resolve()

    def config_path(self) -> Path:
        if (
            not os.path.lexists(path := self.folder / "config.json")
            and (self.folder / ADAPTER_CONFIG).exists()
        ):
            refuse_lone_adapter(self.folder)
        return path

    def fetch_index(self) -> None:
        self._fetch(["config.json"], _INDEXES)

    def fetch_weights(self, wanted: NameTest | None = None) -> None:
        if not self.hub_id and not self.url:
            return
        singles = USUAL_NAMES.single, MODELSLIM_NAMES.single
        self._fetch(["config.json", *singles, ADAPTER_WEIGHTS], [*_INDEXES, *_ALSO_KEPT])
        places, single = read_index(self.folder) or {}, file_names(self.folder).single
        # As in `transformers`, a single file makes the shards needless.
        if places and (single in places.values() or not (self.folder / single).exists()):
            self._fetch(sorted(set(filter_index(places, wanted).values())))
        elif self.url and not (self.folder / single).exists():
            self._fetch([USUAL_NAMES.any_shard, MODELSLIM_NAMES.any_shard, MANIFEST, HEADERS, PIECES])

    def fetch_adapter(self) -> None:
        self._fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS])

    def read_rotation(self) -> dict[str, bytes]:
        """Reads the file of a ModelSlim checkpoint's QuaRot matrix, which only other programs need."""
        if not (self.folder / DESCRIPTION).exists():
            return {}
        self._fetch(["config.json"], [_ROTATION])
        return {_ROTATION: disk.read_bytes(path)} if (path := self.folder / _ROTATION).is_file() else {}

    def _fetch(self, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
        if self.hub_id:
            hub.download(self.hub_id, self.folder.name, needed, optional)
        elif self.url:
            bucket.fetch(self.url, self.folder, [*needed, *optional])


def is_source(source: Any) -> bool:
    """Whether an argument has the form of a path, a URL or a Hugging Face id, or is the name of a file."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip() or "\0" in str(source):
        return False
    is_path = not isinstance(source, str) or "/" in source
    return is_path or os.path.lexists(expanded(source))


@contextlib.contextmanager
def open_source(source: str | os.PathLike[str]) -> Iterator[Source]:
    if not isinstance(source, str | os.PathLike) or not str(source).strip() or "\0" in str(source):
        raise CheckpointError(
            f"the source must be a folder, a Hugging Face id or {DEMO!r}, not {brief(source)}"
        )
    if source == DEMO:
        yield Source(BUNDLED)
        return
    if url := bucket.bucket_path(source):
        with bucket.local_copy(url) as copy:
            bucket.fetch(url, copy, [*_CONFIGS, *_SMALL_FILES])
            yield Source(copy, url=url)
        return
    folder = expanded(source)
    named = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if os.path.isdir(folder):  # noqa: PTH112 (Path's form raises on a name that is too long)
        yield Source(folder)
    elif os.path.lexists(folder):
        raise CheckpointError(f"{folder} is not a folder; name the checkpoint's folder")
    elif os.path.lexists(f"{os.path.realpath(folder)}{PARTIAL}"):
        raise CheckpointError(f"{folder} is not whole: the conversion or save that makes it has not finished")
    elif named:
        yield Source(hub.download(named[1], named[2], _CONFIGS, _SMALL_FILES, warn=True), named[1])
    else:
        raise CheckpointError(f"there is no folder {folder}, and that is not a Hugging Face id (owner/name)")


@contextlib.contextmanager
def open_config(source: str | os.PathLike[str]) -> Iterator[tuple[Path, Source | None]]:
    """Takes a config file or a checkpoint. Yields the config's path, and the checkpoint if there is one."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(source)):  # noqa: PTH111, PTH113
        yield Path(path), None
        return
    with open_source(source) as opened:
        yield opened.config_path(), opened


def read_small_files(folder: Path) -> dict[str, bytes]:
    """Reads the files that go with the weights: config, tokenizer, processor, templates and licence."""
    paths = sorted({path for pattern in (*_SMALL_FILES, *_ALSO_KEPT) for path in folder.glob(pattern)})
    return {path.relative_to(folder).as_posix(): disk.read_bytes(path) for path in paths if path.is_file()}


def write_small_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the config last, since nothing loads without it."""
    for name in sorted(files, key=lambda name: name == "config.json"):
        disk.write_file(folder / name, files[name])
