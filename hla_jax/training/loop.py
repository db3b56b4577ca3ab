"""`finetune`, the training loop that joins this package's parts."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.errors import ConfigError, NonFiniteError, brief, is_number, require_integer
from hla_jax.layers.weights import Packed, named_weights
from hla_jax.llm import LLM
from hla_jax.sessions.identity import Fingerprint
from hla_jax.training import optimizers
from hla_jax.training.adapters import LoraOptions
from hla_jax.training.checkpoints import Checkpoints, checkpoint_folder, has_checkpoint, open_checkpoints
from hla_jax.training.examples import read_examples
from hla_jax.training.learner import Learner
from hla_jax.training.packing import Batches, examples_digest
from hla_jax.training.parameters import Parameters, require_room_to_train_all, to_float32
from hla_jax.training.run import Run, showing_progress

_log = logging.getLogger("hla_jax")


class _Start(NamedTuple):
    """What a model was before its last run with checkpoints, so that the same call can follow a Ctrl-C."""

    folder: str
    model: dict[str, Any]
    version_at_end: int


_starts = weakref.WeakKeyDictionary[LLM, _Start]()


def finetune(
    llm: LLM,
    examples: Any,
    steps: int | None = None,
    learning_rate: optimizers.LearningRate | None = None,
    lora_rank: int | None = None,
    *,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = None,
    sequence_length: int | None = None,
    batch_size: int = 1,
    accumulation_steps: int = 1,
    packing: bool = True,
    weight_decay: float = 0.0,
    max_grad_norm: float | None = 1.0,
    optimizer: Any = None,
    indexer_loss_weight: float = 1.0,
    remat: bool = True,
    seed: int = 0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_steps: int = 100,
    progress: bool = True,
    report: Callable[[Run], object] | None = None,
) -> Run:
    """Trains `llm` in place, on a list of chats, texts or token ids, or the `Path` of a JSON Lines file.

    steps: by default, one epoch.
    learning_rate: of AdamW: a number or an optax schedule. By default 2e-5, or 2e-4 with LoRA.
    lora_rank: trains only LoRA adapters: those that the model has, or else new ones. See `add_lora` for
        `lora_alpha` and `lora_targets`. Without it, all parameters are widened to float32 and trained.
    sequence_length: the most tokens in a row. By default 1,024, or the longest example's if that is more.
    batch_size: the rows that are computed at once, which a mesh splits over `dp`. A step takes
        `accumulation_steps` times as many.
    packing: whether examples share rows.
    optimizer: any of optax's, in place of `learning_rate`, `weight_decay` and `max_grad_norm`.
    indexer_loss_weight: of the loss that trains a DSA indexer. With 0, the indexer stays as it is.
    remat: whether the backward pass computes each layer's activations again, so that they are not kept.
    checkpoint_dir: gets the state every `checkpoint_steps` and at the end. The same call resumes from it.
    report: is called after each step, when `llm` has the new weights.
    """
    _require_trainable(llm)
    counts = {"batch_size": batch_size, "accumulation_steps": accumulation_steps}
    for name, count in (counts | {"checkpoint_steps": checkpoint_steps}).items():
        require_integer(name, count, 1)
    require_integer("steps", 1 if steps is None else steps, 1)
    if not (is_number(indexer_loss_weight) and indexer_loss_weight >= 0):
        raise ConfigError(f"indexer_loss_weight must be 0 or more, not {brief(indexer_loss_weight)}")
    if report is not None and not callable(report):
        raise ConfigError(f"report must be a function of the run, not {brief(report)}")
    lora = LoraOptions.checked(llm, lora_rank, lora_alpha, lora_targets)
    rate = optimizers.default_rate(lora is not None) if learning_rate is None else learning_rate
    if optimizer is not None:
        optimizers.require_optimizer(optimizer)
        if (learning_rate, weight_decay, max_grad_norm) != (None, 0, 1):
            raise ConfigError("give either an optimizer, or learning_rate, weight_decay and max_grad_norm")
    transformation = optimizer or optimizers.adamw(rate, weight_decay, max_grad_norm)
    if llm.model.mesh and batch_size % (ranks := llm.model.mesh.degrees.dp):
        _log.warning(
            "batch_size=%d is no multiple of dp=%d, so some ranks compute padding.", batch_size, ranks
        )
    read = read_examples(llm, examples, sequence_length)
    batches = Batches(read, sequence_length, batch_size * accumulation_steps, packing=packing, seed=seed)
    steps = batches.steps_per_epoch if steps is None else steps

    with contextlib.ExitStack() as stack:
        stack.enter_context(mesh_scope(llm.model.mesh is not None))
        saved: Checkpoints | None = None
        if checkpoint_dir is not None:
            settings = {
                **stack.enter_context(_model_at_start(llm, checkpoint_dir)),
                **(lora.settings if lora else {}),
                "data": examples_digest(read),
                "sequence_length": sequence_length and int(sequence_length),
                "batch_size * accumulation_steps": int(batch_size * accumulation_steps),
                "packing": bool(packing),
                "seed": int(seed),
                "learning_rate": None if optimizer else optimizers.described_rate(rate),
                "weight_decay": float(weight_decay),
                "max_grad_norm": max_grad_norm and float(max_grad_norm),
                "indexer_loss_weight": float(indexer_loss_weight),
            }
            saved = stack.enter_context(open_checkpoints(checkpoint_dir, settings))
            if saved.step > steps:
                raise ConfigError(f"{checkpoint_dir} is at step {saved.step:,}, past steps={steps:,}")
        parameters = _prepared(llm, lora, seed, uses_adamw=optimizer is None)
        learner, run = Learner(llm.model, parameters, transformation, indexer_loss_weight, remat), Run()
        if saved:
            saved.restore(
                learner, optimizer and optimizers.described_optimizer(optimizer, parameters.trained())
            )
            run = Run(**saved.history, resumed_steps=saved.step)
        show = stack.enter_context(showing_progress(run, steps, progress and jax.process_index() == 0))
        for step in range(run.resumed_steps, steps):
            _take_step(learner, batches[step].split(accumulation_steps), run)
            if saved and ((step + 1) % checkpoint_steps == 0 or step + 1 == steps):
                saved.save(step + 1, learner, {k: x for k, x in vars(run).items() if isinstance(x, list)})
            show()
            if report:
                report(run)
    return run


def _take_step(learner: Learner, microbatches: Any, run: Run) -> None:
    start = time.perf_counter()
    try:
        metrics = learner.step(microbatches)
    except NonFiniteError as error:
        advice = "; a lower learning rate may help" if run.losses else ""
        raise NonFiniteError(
            f"{error} in step {len(run.losses) + 1:,}, which has changed no weight{advice}"
        ) from None
    run.losses.append(metrics.loss)
    run.indexer_losses += [metrics.indexer_loss] * bool(learner.indexer_weight)
    run.gradient_norms.append(metrics.gradient_norm)
    run.tokens.append(int((microbatches.segment_ids > 0).sum()))
    run.seconds.append(time.perf_counter() - start)


def _prepared(llm: LLM, lora: LoraOptions | None, seed: int, uses_adamw: bool) -> Parameters:
    model = llm.model
    llm.engine.weights_version()  # so the engine checks the model, and puts NumPy weights on its devices
    if lora:
        lora.add_unless_present(llm, seed)
    else:
        require_room_to_train_all(model, copies=4 if uses_adamw else 2)  # with gradients, and AdamW's moments
        if any(isinstance(variable, Packed) for _, variable in named_weights(model)):
            _log.warning("Quantised weights stay packed, and are not trained.")
    to_float32(model, kind := nnx.LoRAParam if lora else nnx.Param)
    return Parameters(model, kind)


def _require_trainable(llm: Any) -> None:
    if not isinstance(llm, LLM):
        raise ConfigError(f"finetune takes what hla_jax.load or hla_jax.create returns, not {brief(llm, 60)}")
    if llm.engine.streams_weights:
        raise ConfigError("a model that was loaded with stream=True cannot be trained")
    if llm.prefill_mesh:
        raise ConfigError("a model with a prefill_mesh cannot be trained; load it with mesh alone")
    if llm.model.mesh and llm.model.mesh.degrees.pp > 1:
        raise ConfigError(
            f"training has no pipeline stages, and the mesh is {llm.mesh}; use dp, sp, ep and tp"
        )


@contextlib.contextmanager
def _model_at_start(llm: LLM, path: Any) -> Iterator[dict[str, Any]]:
    """Describes the model as it is, or as it was if only the run that is saved in `path` has changed it."""
    folder, last = checkpoint_folder(path), _starts.get(llm)
    now = os.path.realpath(folder), llm.engine.weights_version()
    if last and (last.folder, last.version_at_end) == now and has_checkpoint(folder):
        model = last.model
    else:
        model = {f"the model's {name}": x for name, x in Fingerprint(llm.engine, llm.origin)().items()}
    try:
        yield model
    finally:
        if (version := llm.engine.weights_version()) != now[1]:
            _starts[llm] = _Start(now[0], model, version)
