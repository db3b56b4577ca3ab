"""`hla eval sparsity`."""

from pathlib import Path
from typing import Annotated

import typer

from hla_jax import evaluation
from hla_jax.cli.options import Backend, Dtype, Mesh, Results, Source, parse_numbers
from hla_jax.cli.terminal import AsJson, show_report


def sparsity(
    source: Source = "demo",
    length: Annotated[int, typer.Option(help="Tokens in each prompt.")] = 16384,
    trials: Annotated[int, typer.Option(help="Pass keys, and prompts of each task.")] = 10,
    tasks: Annotated[
        str | None,
        typer.Option(
            help='Tasks of --ruler, or "" for none. By default, one of each kind; for demo, lookups.'
        ),
    ] = None,
    block_tokens: Annotated[str, typer.Option(help="Sizes of blocks, with commas.")] = "32,64,128",
    top_k_blocks: Annotated[str, typer.Option(help="How many blocks are kept.")] = "4,16",
    block_outliers: Annotated[str, typer.Option(help="Also summarise a block by this many keys.")] = "",
    cache_bits: Annotated[str, typer.Option(help='KV cache bits: 8, or "" for none.')] = "8",
    cache_dtype: Annotated[str | None, typer.Option(help="fp8 or int8. By default, the backend's.")] = None,
    cold_ranks: Annotated[str, typer.Option(help='Ranks of cold pages, or "" for none.')] = "16,24",
    haystack: Annotated[Path | None, typer.Option(help="A text file. By default, generated prose.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The haystack's, if it is not UTF-8.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the prompts.")] = 0,
    dtype: Dtype = "auto",
    backend: Backend = "auto",
    mesh: Mesh = None,
    output: Results = None,
    as_json: AsJson = False,
) -> None:
    """Compare block-first selection and compression with exact selection: recall, accuracy and speed."""
    result = evaluation.sparsity(
        source,
        length,
        trials,
        block_tokens=parse_numbers("--block-tokens", block_tokens, int),
        top_k_blocks=parse_numbers("--top-k-blocks", top_k_blocks, int),
        block_outliers=parse_numbers("--block-outliers", block_outliers, int),
        cache_bits=parse_numbers("--cache-bits", cache_bits, int),
        cold_ranks=parse_numbers("--cold-ranks", cold_ranks, int),
        haystack=haystack,
        encoding=encoding,
        seed=seed,
        dtype=dtype,
        backend=backend,
        mesh=mesh,
        output=output,
        cache_dtype=cache_dtype and cache_dtype.strip().lower(),
        tasks=tasks,
    )
    show_report(result, as_json)
