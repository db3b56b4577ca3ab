"""The options of generation."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from hla_jax.errors import (
    ConfigError,
    brief,
    is_integer,
    is_number,
    require_above,
    require_integer,
    require_share,
)
from hla_jax.prompts.output_format import OutputFormat

MAX_TOP_LOGPROBS, MAX_PRIORITY, MAX_SAMPLES = 20, 100, 1 << 16
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_log = logging.getLogger("hla_jax")


class KeywordOptions(TypedDict, total=False):
    """The keyword-only options of `LLM.generate` but `n`. That method documents them."""

    top_k: int | None
    top_p: float | None
    seed: int | Sequence[int] | None
    stop: str | Sequence[str] | None
    logprobs: bool | int | None
    priority: int
    timeout: float | None
    min_p: float | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


class SingleOptions(KeywordOptions, total=False):
    """Every option of generation but `n`, which changes what a call returns."""

    max_new_tokens: int
    temperature: float
    ignore_eos: bool


class GenerationOptions(SingleOptions, total=False):
    n: int | None


class ChatOptions(SingleOptions, total=False):
    tool_choice: str | Mapping[str, Any] | None
    response_format: Mapping[str, Any] | type | None
    parallel_tool_calls: bool
    template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class SamplingParams:
    """The checked `GenerationOptions` of one request."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: bool | int | None = None
    ignore_eos: bool = False
    priority: int = 0
    timeout: float | None = None
    n: int | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    json_schema: Any = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        require_integer("max_new_tokens", self.max_new_tokens, 0)
        if not is_number(self.temperature) or self.temperature < 0:
            raise ConfigError(f"temperature must be a number from 0 up, not {brief(self.temperature)}")
        require_integer("priority", self.priority, -MAX_PRIORITY, MAX_PRIORITY)
        if self.timeout is not None and not (is_number(self.timeout) and self.timeout > 0):
            raise ConfigError(f"timeout must be a number of seconds above 0, not {brief(self.timeout)}")
        if self.top_k is not None:
            require_integer("top_k", self.top_k, 0)
        if self.top_p is not None and not (is_number(self.top_p) and 0 < self.top_p <= 1):
            raise ConfigError(f"top_p must be above 0 and at most 1, not {brief(self.top_p)}")
        if self.seed is not None:
            require_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.logprobs, bool | None):
            require_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        stop = self.stop
        listed = isinstance(stop, str | list | tuple | None)
        if not listed or not all(isinstance(each, str) and each for each in self.stop_strings):
            raise ConfigError(f"stop must be a string or a list of strings, none empty, not {brief(stop)}")
        if self.n is not None:
            require_integer("n", self.n, 1, MAX_SAMPLES)
        if self.min_p is not None:
            require_share("min_p", self.min_p)
        require_above("repetition_penalty", self.repetition_penalty, 1e-30)
        for name in ("presence_penalty", "frequency_penalty"):
            if not is_number(value := getattr(self, name)):
                raise ConfigError(f"{name} must be a number, not {brief(value)}")

    def samples(self, seed: Any) -> list["SamplingParams"]:
        """Returns the parameters of each of one prompt's `n` samples."""
        if seed is None:
            return [self] * (self.n or 1)
        first = dataclasses.replace(self, seed=seed)
        later = range(int(seed) + 1, int(seed) + (self.n or 1))
        return [first, *(dataclasses.replace(self, seed=each % 2**64) for each in later)]

    @functools.cached_property
    def biases(self) -> dict[int, float]:
        """The checked `logit_bias`. Its ids may be strings of digits, as they are in JSON."""
        if not isinstance(given := {} if self.logit_bias is None else self.logit_bias, Mapping):
            raise ConfigError(f"logit_bias must map token ids to numbers, not {brief(given)}")
        for token, bias in given.items():
            is_id = is_integer(token) or (isinstance(token, str) and re.fullmatch("[0-9]{1,10}", token))
            if not is_id or not (is_number(bias) or bias in (-math.inf, math.inf)):
                raise ConfigError(f"logit_bias must map token ids to numbers, not {brief({token: bias})}")
        return {int(token): float(bias) for token, bias in given.items()}

    @property
    def changes_logits(self) -> bool:
        penalties = self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty
        return any(penalties) or bool(self.biases)

    @property
    def output(self) -> OutputFormat:
        return OutputFormat(self.json_schema, self.regex, self.choices, self.grammar)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    @property
    def alternatives(self) -> int:
        """How many of the likeliest tokens to report at each position."""
        return 0 if isinstance(self.logprobs, bool | None) else self.logprobs


OPTIONS = tuple(field.name for field in dataclasses.fields(SamplingParams))
CHAT_OPTIONS = tuple(name for name in ChatOptions.__annotations__ if name not in OPTIONS)


def checked_params(options: Mapping[str, Any]) -> SamplingParams:
    """Checks a call's options, apart from a list of seeds."""
    if unknown := [name for name in options if name not in OPTIONS]:
        raise ConfigError(f"there is no option {unknown[0]!r}; choose from {', '.join(OPTIONS)}")
    return SamplingParams(**{name: value for name, value in options.items() if name != "seed"})


def require_one_sample(options: Mapping[str, Any], call: str) -> None:
    if options.get("n") not in (None, 1):
        raise ConfigError(f"{call} makes one reply, so n must be 1; call it once for each sample")


def publisher_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a generation_config.json into options. An invalid value is left out, with a warning."""
    samples = config.get("do_sample")
    defaults: dict[str, Any] = {} if samples is None else {"temperature": 1.0 if samples else 0.0}
    for name in (*(() if samples is False else ("temperature", "top_k", "top_p", "min_p")), *_PENALTIES):
        if (value := config.get(name)) is None or (name == "top_k" and value == -1):
            continue
        try:
            SamplingParams(**{name: value})
            defaults[name] = value
        except ConfigError as error:
            _log.warning("A setting in generation_config.json is left out: %s.", error)
    return defaults
