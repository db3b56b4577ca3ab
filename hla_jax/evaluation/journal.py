"""An evaluation's output folder: its settings, and a line for each result as it comes."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from hla_jax.checkpoint.progress import progress_bar
from hla_jax.errors import CheckpointError, ConfigError, brief
from hla_jax.files import expanded, read_json, replacing
from hla_jax.layers.quantised import activation_settings
from hla_jax.llm import LLM
from hla_jax.sessions.identity import weights_digest

FORMAT, SETTINGS, RESULTS = 1, "settings.json", "results.jsonl"
_SYNC_SECONDS = 1.0
Output = str | os.PathLike[str] | None
Row = dict[str, Any]
Item = TypeVar("Item")


def digest(data: Any) -> str:
    encoded = data if isinstance(data, bytes) else json.dumps(data, sort_keys=True, default=str).encode()
    return hashlib.sha256(encoded).hexdigest()[:16]


def model_settings(llm: LLM) -> dict[str, Any]:
    origin, config = llm.origin, llm.model.config
    return {
        "model": str(origin.folder),
        "checkpoint": digest([{name: digest(data) for name, data in origin.files.items()}, origin.stamps]),
        "layers": f"{config.numbers.start}:{config.numbers.stop}",
        **{"family": llm.family, "dtype": llm.model.dtype, "backend": llm.model.backend, "mesh": llm.mesh},
        **({"prefill_mesh": llm.prefill_mesh} if llm.prefill_mesh else {}),
        **llm.engine.config.approximations,
        **activation_settings(llm.model),
        **({"weights": weights_digest(llm.model, origin)} if llm.engine.weights_version() else {}),
        **({"hooks": [hooks.unique_id, *hooks.functions]} if (hooks := llm.engine.hooks) else {}),
    }


class Journal:
    """A context manager that saves results. Without a folder, it keeps none between calls."""

    def __init__(self, output: Output, llm: LLM, settings: Mapping[str, Any], *packages: str) -> None:
        self.folder = None if output is None else expanded(output)
        self.settings = json.loads(json.dumps({**settings, **model_settings(llm)}))
        self.versions = {name: version(name) for name in ("hla-jax", "jax", "jaxlib", "numpy", *packages)}
        self.resumed = 0
        self._rows: dict[str, Row] = {}
        self._file: BinaryIO | None = None
        self._synced_at = time.monotonic()

    def __enter__(self) -> "Journal":
        if self.folder:
            try:
                with self._writing():
                    self._open(self.folder)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a failed write has already been reported
                self._file.close()

    def results(
        self, items: Mapping[str, Item], compute: Callable[[list[Item]], Sequence[Row]], batch_size: int
    ) -> list[Row]:
        """Returns each item's result, from an earlier run with the same key or else from `compute`."""

        def in_batches(missing: dict[str, Item]) -> Iterator[dict[str, Row]]:
            keys = list(missing)
            for start in range(0, len(keys), batch_size):
                batch = keys[start : start + batch_size]
                yield dict(zip(batch, compute([missing[key] for key in batch]), strict=True))

        return self.stream(items, in_batches)

    def stream(
        self, items: Mapping[str, Item], compute: Callable[[dict[str, Item]], Iterable[Mapping[str, Row]]]
    ) -> list[Row]:
        """Does the same, but `compute` gets all missing items, and yields their rows by key as they end."""
        if not self.folder:
            self._rows = {}
        missing = {key: item for key, item in items.items() if key not in self._rows}
        self.resumed += len(items) - len(missing)
        with progress_bar("Evaluating", len(missing), None, of_bytes=False) as advance:
            for rows in compute(missing) if missing else ():
                self._add(rows)
                advance(len(rows))
        return [self._rows[key] for key in items]

    def _add(self, rows: Mapping[str, Row]) -> None:
        self._rows |= rows
        if self._file:
            lines = "".join(json.dumps({"key": key, **row}) + "\n" for key, row in rows.items())
            with self._writing():
                self._file.write(lines.encode())
                self._file.flush()  # enough to survive a kill; a power cut needs the slower sync
                if time.monotonic() > self._synced_at + _SYNC_SECONDS:
                    os.fsync(self._file.fileno())
                    self._synced_at = time.monotonic()

    def _open(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / SETTINGS).exists():
            if any(path.name != f"{SETTINGS}.partial" for path in folder.iterdir()):
                raise ConfigError(f"{folder} has other files in it; name a new folder for the results")
            with replacing(folder / SETTINGS) as file:
                header = {"format": FORMAT, "settings": self.settings, "versions": self.versions}
                file.write(json.dumps(header, indent=2).encode())
        self._require_same_run(folder)
        self._file = (folder / RESULTS).open("a+b")
        if os.name == "posix":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another evaluation is writing {folder}") from None
        self._file.seek(0)
        whole, line_end, _ = self._file.read().rpartition(b"\n")
        for number, line in enumerate(whole.split(b"\n"), 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    self._rows[row.pop("key")] = row
            except (ValueError, KeyError, TypeError, AttributeError):
                raise CheckpointError(
                    f"line {number} of {folder / RESULTS} is damaged; delete that line"
                ) from None
        self._file.truncate(len(whole + line_end))  # a kill may have cut the last line short

    def _require_same_run(self, folder: Path) -> None:
        saved = read_json(folder / SETTINGS)
        has_sections = all(isinstance(saved.get(key), dict) for key in ("settings", "versions"))
        if saved.get("format") != FORMAT or not has_sections:
            raise CheckpointError(f"{folder / SETTINGS} is not in format {FORMAT}, which this hla-jax reads")
        old, new = saved["settings"] | saved["versions"], self.settings | self.versions
        if changed := [key for key in old | new if old.get(key) != new.get(key)]:
            changes = (f"{key} was {brief(old.get(key))}, not {brief(new.get(key))}" for key in changed)
            raise ConfigError(f"{folder} holds another run: {'; '.join(changes)}. Name a new folder")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise CheckpointError(f"cannot write the results to {self.folder}: {cause.strerror}") from None
