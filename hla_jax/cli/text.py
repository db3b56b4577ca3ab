"""The commands that run a model: demo, generate and chat."""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import hla_jax
from hla_jax.cli.terminal import AsJson, remark, show_json, show_text
from hla_jax.engine.options import Sampling
from hla_jax.errors import PromptError, brief
from hla_jax.files import decode_text, read_all, read_text
from hla_jax.loading import load_for
from hla_jax.prompts.inputs import PromptReader

Source = Annotated[str, typer.Argument(help="A checkpoint's folder, a Hugging Face id, or demo.")]
Backend = Annotated[str, typer.Option(help="auto, native, xla or reference.")]
Dtype = Annotated[str, typer.Option(help="Of arithmetic and cache: auto, float32 or bfloat16.")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", help="The most tokens in a reply.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the fewest with this total probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="A string that ends the text. May be repeated.")]


def _load(source: str, dtype: str, backend: str, check: Callable[[PromptReader], object]) -> hla_jax.LLM:
    llm = load_for(check, source, dtype, backend, hla_jax.EngineConfig(max_sequences=1))
    remark(f"{llm.family}: {len(llm.model.layers)} layers, {llm.model.dtype}, {llm.model.backend} backend")
    return llm


def _checked(**options: Any) -> dict[str, Any]:
    """Fails on a bad option now, and not after a long load."""
    Sampling(**options)
    return options


def demo(as_json: AsJson = False) -> None:
    """Run a small Kimi K3.1 with random weights."""
    prompt = "Hybrid models mix linear attention with a few layers of sparse attention."
    llm = _load("demo", "auto", "auto", lambda prompts: prompts.read(prompt))
    layers = [
        (index, layer) for index, layer in enumerate(llm.trace(prompt).layers) if layer.index_ids is not None
    ]
    llm.generate(prompt, max_new_tokens=2, ignore_eos=True)  # compiles
    start = time.perf_counter()
    completion = llm.generate(prompt, max_new_tokens=48, ignore_eos=True)
    speed = len(completion.tokens) / (time.perf_counter() - start)
    if as_json:
        figures = {"weights": "random", "backend": llm.model.backend, "tokens_per_second": speed}
        show_json(figures | dataclasses.asdict(completion))
        return
    print(f"Prompt: {prompt}\nContinuation, from random weights: {completion.text!a}")
    print(f"{len(completion.tokens)} tokens at {speed:,.0f} per second, on the {llm.model.backend} backend.")
    for index, layer in layers:
        print(f"In layer {index}, the last token attends to positions {layer.index_ids[-1].tolist()}")
        print(f"  and goes to experts {layer.expert_ids[-1].tolist()}.")


def generate(
    source: Source,
    text: Annotated[str | None, typer.Argument(help="The prompt. By default, standard input.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    ids: Annotated[str | None, typer.Option(help="The prompt as token ids, such as 1,2,3.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image file, which goes before the text. May be repeated.")
    ] = None,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past a stop token.")] = False,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json: log-probabilities, and this many alternatives.")
    ] = None,
    dtype: Dtype = "auto",
    backend: Backend = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue a prompt. Without a tokenizer, it prints token ids."""
    if sum(given is not None for given in (text, prompt, prompt_file, ids)) > 1:
        raise PromptError(
            "give the prompt in one way only: as an argument, or by --prompt, --prompt-file or --ids"
        )
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
    options = _checked(max_new_tokens=max_new_tokens, ignore_eos=ignore_eos, logprobs=logprobs, **sampling)
    given = (
        _parse_ids(ids) if ids is not None else _prompt_text(prompt if text is None else text, prompt_file)
    )

    options["images"] = image or []

    def check(prompts: PromptReader) -> None:
        options["images"] = prompts.pictures(options["images"])  # read once: a file may be a pipe
        prompts.read(given, options["images"])
        if stop:
            prompts.require_tokenizer("a stop string")

    llm = _load(source, dtype, backend, check)
    if as_json:
        show_json(dataclasses.asdict(llm.generate(given, **options)))
    elif llm.tokenizer is None:
        print(*llm.generate(given, **options).tokens)
    else:
        for piece in llm.stream(given, **options):
            show_text(piece)
        print()


def _parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,;\[\]]+", text)
    if bad := [word for word in words if not re.fullmatch(r"-?\d{1,18}", word)]:
        raise PromptError(f"--ids takes whole numbers, not {brief(bad[0])}")
    return list(map(int, words))


def _prompt_text(text: str | None, file: Path | None) -> str:
    if file is not None:
        return read_text(file, PromptError)
    if text is not None and text != "-":
        return text
    if sys.stdin is None or (text is None and sys.stdin.isatty()):
        raise PromptError("there is no prompt: give one as an argument, or on standard input")
    return read_all(sys.stdin.buffer, "standard input", PromptError)


def chat(
    source: Source,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    thinking: Annotated[
        str | None,
        typer.Option(help="on, off, or an effort: low, medium, high or max. By default, the model's."),
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image file for the first message. May be repeated.")
    ] = None,
    max_new_tokens: MaxNewTokens = 4096,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    dtype: Dtype = "auto",
    backend: Backend = "auto",
) -> None:
    """Talk to a model, one line per message. Reasoning goes to stderr, and answers to stdout."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
    options = _checked(max_new_tokens=max_new_tokens, **sampling)
    effort = {"on": True, "off": False}.get(str(thinking).strip().lower(), thinking)
    opening = [{"role": "system", "content": system}] if system else []
    pictures: list[Any] = list(image or [])

    def check(prompts: PromptReader) -> None:
        pictures[:] = prompts.pictures(pictures)
        prompts.read_chat([*opening, _question("", pictures)], thinking=effort)

    llm = _load(source, dtype, backend, check)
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
                pictures.append(llm._prompts.picture(argument.strip().strip("'\""), "the image"))
            else:
                asked, pictures = [*history, _question(line, pictures)], []
                history = [*asked, _show_reply(llm.stream_chat(asked, thinking=effort, **options)).message]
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
