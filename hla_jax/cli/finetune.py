"""`hla finetune`."""

import dataclasses
import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import jax
import optax
import typer

import hla_jax
from hla_jax.checkpoint.destination import destination_at
from hla_jax.checkpoint.saving import FORMATS
from hla_jax.cli.options import Adapter, Backend, Dtype, Mesh, Override, Source, load_model
from hla_jax.cli.terminal import AsJson, remark, show_json, show_text
from hla_jax.errors import ConfigError, brief, require_above, require_integer
from hla_jax.files import expanded
from hla_jax.training.checkpoints import has_checkpoint
from hla_jax.training.optimizers import default_rate
from hla_jax.training.rows import rows_of

_SMALL_CACHE = "device_tokens=1024"  # the command generates nothing


def finetune(
    source: Source,
    data: Annotated[Path, typer.Argument(help="JSON Lines, with messages, text or input_ids in each row.")],
    destination: Annotated[str, typer.Argument(help="The folder to make.")],
    steps: Annotated[int | None, typer.Option(help="By default, one epoch.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="By default 2e-5, or 2e-4 with LoRA.")] = None,
    warmup_steps: Annotated[int, typer.Option(help="Steps over which the rate rises.")] = 0,
    lora_rank: Annotated[int | None, typer.Option(help="Train only LoRA adapters of this rank.")] = None,
    lora_alpha: Annotated[float | None, typer.Option(help="By default, the rank.")] = None,
    lora_targets: Annotated[str | None, typer.Option(help="Modules such as q_proj,v_proj.")] = None,
    sequence_length: Annotated[int | None, typer.Option(help="The most tokens in a row.")] = None,
    batch_size: Annotated[int, typer.Option(help="The rows that are computed at once.")] = 1,
    accumulation_steps: Annotated[int, typer.Option(help="The batches in one step.")] = 1,
    packing: Annotated[bool, typer.Option(help="Let examples share rows.")] = True,
    weight_decay: float = 0.0,
    max_grad_norm: Annotated[float, typer.Option(help="Clip gradients to this norm.")] = 1.0,
    indexer_loss_weight: Annotated[float, typer.Option(help="0 leaves a DSA indexer as it is.")] = 1.0,
    seed: int = 0,
    checkpoint_steps: Annotated[int, typer.Option(help="The steps between checkpoints.")] = 100,
    format: Annotated[
        str | None,
        typer.Option(help="peft, safetensors or orbax. By default peft with LoRA, else safetensors."),
    ] = None,
    adapter: Adapter = None,
    override: Override = None,
    dtype: Dtype = "auto",
    backend: Backend = "auto",
    mesh: Mesh = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the destination, once the new one is whole.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model, and save it. If interrupted, the same command resumes."""
    format = (format or ("safetensors" if lora_rank is None else "peft")).strip().lower()
    if format not in FORMATS or (format == "peft" and lora_rank is None):
        raise ConfigError(f"--format takes safetensors, orbax, or with --lora-rank peft, not {brief(format)}")
    if "://" in destination:
        raise ConfigError(f"the destination must be a local folder, not {brief(destination)}")
    require_integer("--warmup-steps", warmup_steps, 0)
    rate = default_rate(lora_rank is not None) if learning_rate is None else learning_rate
    require_above("--learning-rate", rate, 0)
    if not os.path.exists(file := expanded(data)) or file.is_file():  # noqa: PTH110 (a pipe can be read once)
        rows_of(data)  # so that a wrong file is found before the model is loaded
    if Path(os.path.realpath(file)).is_relative_to(os.path.realpath(expanded(destination))):
        raise ConfigError(
            f"saving to {destination} would delete the data, {data}; name a folder apart from it"
        )
    llm = load_model(
        source, dtype, backend, mesh, settings=[_SMALL_CACHE], adapter=adapter, overrides=override
    )
    if jax.process_index() == 0:
        with destination_at(destination, llm.origin.folder, force):
            pass  # it refuses now what `save` would refuse after the run
    checkpoints = Path(f"{expanded(destination).resolve()}.checkpoints")
    try:
        run = hla_jax.finetune(
            llm,
            data,
            steps,
            optax.linear_schedule(rate / (warmup_steps + 1), rate, warmup_steps) if warmup_steps else rate,
            lora_rank,
            lora_alpha=lora_alpha,
            lora_targets=None if lora_targets is None else re.findall(r"[^\s,;]+", lora_targets),
            sequence_length=sequence_length,
            batch_size=batch_size,
            accumulation_steps=accumulation_steps,
            packing=packing,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            indexer_loss_weight=indexer_loss_weight,
            seed=seed,
            checkpoint_dir=checkpoints,
            checkpoint_steps=checkpoint_steps,
        )
    except KeyboardInterrupt:
        if has_checkpoint(checkpoints):
            remark(f"Stopped. The same command goes on from the last checkpoint in {checkpoints}.")
        else:
            remark("Stopped before the first checkpoint, so nothing is saved. See --checkpoint-steps.")
        raise
    llm.save(destination, force, format=format)
    if jax.process_index() == 0:
        shutil.rmtree(checkpoints, ignore_errors=True)
    if as_json:
        show_json({"destination": destination, "format": format, **dataclasses.asdict(run)})
    else:
        resumed = f", of which an earlier run had taken {run.resumed_steps:,}" * bool(run.resumed_steps)
        taken = f"{len(run.losses):,} step" + "s" * (len(run.losses) > 1)
        show_text(
            f"Wrote {destination} as {format} after {taken}{resumed}. "
            f"The loss went from {run.losses[0]:.4f} to {run.losses[-1]:.4f}.\n"
        )
