"""`hla chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import hla_jax
from hla_jax.cli import options
from hla_jax.cli.terminal import remark, show_text
from hla_jax.errors import PromptError
from hla_jax.files import decode_text
from hla_jax.prompts.inputs import PromptReader
from hla_jax.prompts.thinking import EFFORTS


def chat(
    source: options.Source,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    thinking: Annotated[
        str | None,
        typer.Option(help=f"on, off, or an effort: {', '.join(EFFORTS)}. By default, the model's."),
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image file for the first message. May be repeated.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = 4096,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    dtype: options.Dtype = "auto",
    activations: options.Activations = None,
    adapter: options.Adapter = None,
    override: options.Override = None,
    backend: options.Backend = "auto",
    mesh: options.Mesh = None,
    prefill_mesh: options.PrefillMesh = None,
    redundant_experts: options.RedundantExperts = None,
    rebalance_steps: options.RebalanceSteps = None,
    engine: options.Engine = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
) -> None:
    """Talk to a model, one line per message. Reasoning goes to stderr, and answers to stdout.

    On a terminal, sampling options that you leave out are the publisher's. Otherwise decoding is greedy.
    """
    kwargs = options.checked_options(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop,
    )
    effort = options.parse_thinking(thinking)
    opening = [{"role": "system", "content": system}] if system else []
    pictures: list[Any] = list(image or [])

    def check(prompts: PromptReader) -> None:
        pictures[:] = prompts.pictures(pictures)
        prompts.read_chat([*opening, _question("", pictures)], thinking=effort)

    llm = options.load_model(
        source,
        dtype,
        backend,
        mesh,
        check,
        settings=options.with_flags(
            engine, redundant_experts=redundant_experts, rebalance_steps=rebalance_steps
        ),
        activations=activations,
        adapter=adapter,
        overrides=override,
        prefill_mesh=prefill_mesh,
        draft=draft,
        draft_tokens=draft_tokens,
    )
    if sys.stdin and sys.stdin.isatty():
        defaults = {name: value for name, value in llm.sampling_defaults.items() if name not in kwargs}
        kwargs |= defaults
        if defaults:
            remark(f"The publisher's settings: {', '.join(f'{k}={v}' for k, v in defaults.items())}.")
    attaching = "/image FILE adds an image to the next message, " if llm.image_placeholder else ""
    remark(usage := f"{attaching}/reset starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
    history = opening
    for line in _messages():
        command, _, argument = line.strip().partition(" ")
        try:
            if line.strip().lower() == "/reset":
                history, pictures = opening, []
            elif line.strip().lower() == "/help":
                remark(usage)
            elif command.lower() == "/image":
                pictures.append(llm.engine.prompts.picture(argument.strip().strip("'\""), "the image"))
            else:
                asked, pictures, before = [*history, _question(line, pictures)], [], llm.stats
                history = [*asked, _show_reply(llm.stream_chat(asked, thinking=effort, **kwargs)).message]
                if draft:
                    remark(options.acceptance(llm.stats, before))
        except (KeyboardInterrupt, PromptError) as error:
            if not sys.stdin.isatty():
                raise
            remark(f"\n{str(error) or 'Stopped'}. That message is left out of the conversation.")


def _question(text: str, pictures: list[Any]) -> dict[str, Any]:
    images = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def _messages() -> Iterator[str]:
    if sys.stdin is None:
        return
    for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
        if line.strip().lower() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_text(line, "standard input", PromptError).rstrip("\n")


def _show_reply(stream: hla_jax.Stream[hla_jax.Delta]) -> hla_jax.Completion:
    reasoning = False
    with contextlib.closing(stream):
        for delta in stream:
            if reasoning and delta.kind == "text":
                show_text("\n", aside=True)
            reasoning = delta.kind == "reasoning"
            show_text(delta.text, aside=reasoning)
    show_text("\n", aside=reasoning)
    assert stream.completion is not None
    if stream.completion.finish_reason == "length":
        advice = "raise --max-new-tokens" + (", or lower --thinking" if reasoning else "")
        remark(f"The reply was cut after {len(stream.completion.tokens)} tokens; {advice}.")
    return stream.completion
