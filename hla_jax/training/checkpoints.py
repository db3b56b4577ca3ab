"""A run's checkpoints, kept by Orbax's `CheckpointManager`."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from hla_jax.checkpoint.orbax.arrays import without_logs as without_logs
from hla_jax.errors import CheckpointError, ConfigError, brief, failure_text
from hla_jax.files import expanded, make_folder, read_json, writing_error
from hla_jax.training.interrupts import deferring_interrupt
from hla_jax.training.learner import Learner

FORMAT = 1
_STEP_FOLDER = re.compile(r"\d+(\.orbax-checkpoint-tmp.*)?")


@contextlib.contextmanager
def checkpoint_manager(folder: Path) -> Iterator[Any]:
    """Opens a manager that keeps the last step. It deletes what a kill has left half written."""
    import orbax.checkpoint as ocp  # it is slow to import

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with without_logs(), ocp.CheckpointManager(folder.absolute(), options=options) as manager:
        yield manager


class Checkpoints:
    """A step has the items `params` and `optimizer`, without a mesh's padding, and `run`, in JSON."""

    def __init__(self, folder: Path, manager: Any, settings: Mapping[str, Any]) -> None:
        self._folder, self._manager, self._settings = folder, manager, dict(settings)
        self.step: int = manager.latest_step() or 0
        self.history: dict[str, list[Any]] = {}
        self._optimizer: str | None = None
        if self.step:
            saved = _read_run(folder, self.step)
            self.history, self._optimizer = saved["history"], saved.get("optimizer")
            self._require_same(saved["settings"], self._settings)

    def restore(self, learner: Learner, optimizer: str | None) -> None:
        """Gives the learner the last step's state, if there is one. `optimizer` describes a custom one."""
        import orbax.checkpoint as ocp

        if self.step:
            self._require_same({"optimizer": self._optimizer}, {"optimizer": optimizer})
            trees = _items(learner)
            # Without `strict`, Orbax pads each array with zeros, as this mesh needs it.
            items = {name: ocp.args.StandardRestore(tree, strict=False) for name, tree in trees.items()}
            try:
                restored = self._manager.restore(self.step, args=ocp.args.Composite(**items))
            except Exception as cause:
                where = self._folder / str(self.step)
                raise CheckpointError(f"cannot read {where}: {failure_text(cause)[:300]}") from cause
            learner.parameters.assign(restored["params"])
            learner.state = restored["optimizer"]["state"]
        self._optimizer = optimizer

    def save(self, step: int, learner: Learner, history: Mapping[str, list[Any]]) -> None:
        import orbax.checkpoint as ocp

        shapes = learner.parameters.unpadded_shapes()

        def unpadded(path: Any, array: Any) -> Any:
            """An optimiser's array belongs to the parameter whose path ends its own."""
            keys = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
            names = (".".join(keys[at:]) for at in range(len(keys)))
            shape = next((shapes[name] for name in names if name in shapes), ())
            is_padded = shape and len(shape) == array.ndim and shape != array.shape
            return array[tuple(map(slice, shape))] if is_padded else array

        trees = jax.tree.map_with_path(unpadded, _items(learner))
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        run = {"format": FORMAT, "settings": self._settings, "optimizer": self._optimizer, "history": history}
        try:
            with deferring_interrupt():  # Orbax's threads would go on writing
                self._manager.save(step, args=ocp.args.Composite(**items, run=ocp.args.JsonSave(run)))
        except OSError as cause:
            raise writing_error(self._folder, cause) from None
        except ValueError as cause:  # how TensorStore reports a full disk
            raise CheckpointError(f"cannot write {self._folder}: {failure_text(cause)[:300]}") from cause

    def _require_same(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        if changed := [key for key in {**old, **new} if old.get(key) != new.get(key)]:
            changes = (f"{key} was {brief(old.get(key))}, not {brief(new.get(key))}" for key in changed)
            raise ConfigError(
                f"{self._folder} holds another run: {'; '.join(changes)}. Name a new folder, or delete it"
            )


@contextlib.contextmanager
def open_checkpoints(path: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Checkpoints]:
    """Opens a new folder, or that of an earlier run with the same settings. Any other is left as it is."""
    make_folder(folder := checkpoint_folder(path))
    for entry in folder.iterdir():
        if not entry.name.startswith(".") and not (_STEP_FOLDER.fullmatch(entry.name) and entry.is_dir()):
            raise ConfigError(f"{folder} has other files in it, such as {entry.name}; name a new folder")
    if steps := [int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal()]:
        _read_run(folder, max(steps))  # before Orbax cleans up anything
    with _locked(folder), checkpoint_manager(folder) as manager:
        yield Checkpoints(folder, manager, settings)


def checkpoint_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path) or not str(path):
        raise ConfigError(f"checkpoint_dir must be a folder on a disk, not {brief(path)}")
    return expanded(path)


def has_checkpoint(folder: Path) -> bool:
    return any(entry.name.isdecimal() for entry in folder.glob("*"))


def _items(learner: Learner) -> dict[str, Any]:
    # Orbax refuses a tree without arrays, which is the state of plain SGD.
    optimizer = {"state": learner.state, "arrays": len(jax.tree.leaves(learner.state))}
    return {"params": learner.parameters.trained(), "optimizer": optimizer}


def _read_run(folder: Path, step: int) -> dict[str, Any]:
    if not (file := folder / str(step) / "run" / "metadata").is_file():
        raise ConfigError(f"{folder / str(step)} is not a checkpoint of finetune; name a new folder")
    if (saved := read_json(file)).get("format") != FORMAT:
        raise CheckpointError(
            f"{folder} is in format {brief(saved.get('format'))}, and this hla-jax reads format {FORMAT}"
        )
    if not all(isinstance(saved.get(key), dict) for key in ("settings", "history")):
        raise CheckpointError(f"{file} is damaged: it lacks the run's settings or history")
    return saved


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a second run from deleting this one's checkpoints."""
    with contextlib.ExitStack() as stack:
        try:
            if os.name == "posix" and jax.process_index() == 0:
                import fcntl

                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {folder}") from None
        except OSError:
            pass  # not every file system has locks
        yield
