"""`hla demo`."""

import random
import time
from pathlib import Path
from typing import Annotated

import typer

import hla_jax
from hla_jax.analysis.selection_picture import draw_selection, selections
from hla_jax.checkpoint.progress import progress_bar
from hla_jax.cli.options import Backend, Draft, DraftTokens, acceptance
from hla_jax.cli.terminal import AsJson, show_json
from hla_jax.errors import require_integer
from hla_jax.evaluation import filler, retrieval
from hla_jax.evaluation.needles import SHORTEST, needle_prompt
from hla_jax.files import replacing
from hla_jax.tools.demo import drawings

_NEW_TOKENS, _USUAL_TOKENS, _QUESTION = 24, 32768, "What is this?"
_PICTURE = Path("hla-demo.png")


def demo(
    tokens: Annotated[int | None, typer.Option(help="The document's length. By default 32,768.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the document, the key and the shape.")] = 0,
    picture: Annotated[Path, typer.Option(help="Where to save what the indexer selected.")] = _PICTURE,
    backend: Backend = "auto",
    draft: Draft = None,
    draft_tokens: DraftTokens = None,
    as_json: AsJson = False,
) -> None:
    """Find a key in a long document and name a shape, with the small trained Kimi K3.1 that is bundled."""
    llm = hla_jax.load("demo", backend=backend, draft=draft, draft_tokens=draft_tokens)
    rng = random.Random(seed)
    tokens = min(_USUAL_TOKENS, llm.context_limit - _NEW_TOKENS) if tokens is None else tokens
    require_integer("--tokens", tokens, SHORTEST, llm.context_limit - _NEW_TOKENS)
    tokenizer = llm.engine.prompts.require_tokenizer("the demo")
    key = retrieval.pass_key(rng)
    drawing = drawings.draw(rng)
    hay = tokenizer.encode(filler.filler(rng, min(tokens, 1 << 17)))
    prompt, needle = needle_prompt(tokenizer, hay, key, tokens, rng.uniform(0.1, 0.9))

    with replacing(picture) as file:
        with progress_bar("Compiling", 2, not as_json, of_bytes=False) as advance:
            named = llm.generate(_QUESTION, [drawing.image], _NEW_TOKENS).text.strip()
            advance(1)
            # This ends with steps of the same sizes as the document, and shares no prefix with it.
            step = hla_jax.EngineConfig.step_tokens
            llm.generate(prompt[::-1][: 4 * step + len(prompt) % step], max_new_tokens=3, ignore_eos=True)
            advance(1)
        document = llm.engine.prompts.read(prompt)
        (request,) = llm.engine.continuations([document], {"max_new_tokens": _NEW_TOKENS})
        with progress_bar("Reading", tokens, not as_json, of_bytes=False) as advance:
            start, before, read = time.perf_counter(), llm.stats, 0
            for _ in llm.engine.steps([request]):
                now = min(llm.stats.tokens - before.tokens + (request.cached_tokens or 0), tokens)
                advance(now - read)
                read = now
        speed, found = tokens / (time.perf_counter() - start), request.completion()
        picks = selections(llm, prompt + found.tokens[:-1], len(found.tokens))
        rows = [(tokenizer.decode([token]), own) for token, own in zip(found.tokens, picks, strict=True)]
        digits = [row for row in rows if row[0].isdigit()] or rows
        needle_texts = [tokenizer.decode([prompt[at]]) for at in needle]
        draw_selection(digits, tokens, needle, needle_texts).save(file, "PNG")

    drawn = f"{drawing.colour} {drawing.shape}"
    if as_json:
        run = {"backend": llm.model.backend, "tokens": tokens, "tokens_per_second": speed}
        answers = {"key": key, "found": found.text, "drawn": drawn, "named": named}
        for name in ("drafted_tokens", "accepted_tokens") if draft else ():
            run[name] = getattr(llm.stats, name) - getattr(before, name)
        show_json({**run, "picture": str(picture), **answers})
    else:
        print(f"The key {key} is hidden at token {needle.start:,} of {tokens:,}.")
        print(f"  {retrieval.QUESTION} {retrieval.ANSWER_START}{found.text}")
        print(f"The image is of this shape: {drawn}.\n  {_QUESTION} {named}")
        print(f"It read {speed:,.0f} tokens per second, on the {llm.model.backend} backend.")
        if draft:
            print(acceptance(llm.stats, before))
        print(f"Each token attends to {len(picks[-1])} others. {picture} shows which.")
    if key not in found.text or drawn not in named:
        raise typer.Exit(1)
