"""The options of `evaluation.answers`, which documents them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from hla_jax.engine.sampling_params import SamplingParams
from hla_jax.errors import ConfigError, brief, is_integer, require_integer
from hla_jax.evaluation.reasoning import thinking_setting
from hla_jax.evaluation.scoring.choices import READINGS
from hla_jax.evaluation.scoring.matching import compiled
from hla_jax.evaluation.scoring.numerals import Tolerance
from hla_jax.evaluation.scoring.rules import MATCHES

MAX_SAMPLES = 4096
_log = logging.getLogger("hla_jax")


def option(name: str) -> str:
    """Names an option for users of the command and of Python."""
    return f"--{name.replace('_', '-')} ({name}=)"


def one_of(name: str, value: object, known: Sequence[str]) -> str:
    if (text := str(value).strip().lower()) not in known:
        raise ConfigError(f"{name} must be one of {', '.join(known)}, not {brief(value)}")
    return text


@dataclasses.dataclass
class AnswerOptions:
    match: str | None = None
    chat: bool = False
    max_new_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    thinking: bool | str = False
    n: int = 1
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    pass_k: int | Sequence[int] | None = None
    extract: str | None = None
    tolerance: float | str | None = None
    all_of: bool = False
    answer_as: str | None = None
    by: str | Sequence[str] | None = None
    columns: Mapping[str, str] | str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        self._check_sampling()
        self.thinking = thinking_setting(self.thinking)
        if self.match is not None:
            self.match = one_of("match", self.match, MATCHES)
        if self.answer_as is not None:
            self.answer_as = one_of(option("answer_as"), self.answer_as, READINGS)
        if self.tolerance is not None:
            Tolerance.read(self.tolerance)
        if self.extract is not None:
            if not isinstance(self.extract, str) or not self.extract:
                raise ConfigError(f"{option('extract')} must be auto, none or a regular expression")
            compiled(self.extract)

    @property
    def ks(self) -> list[int]:
        """The k of each pass@k."""
        if self.pass_k is None:
            return sorted({*(2**power for power in range(self.n.bit_length())), self.n}) if self.n > 1 else []
        ks: list[Any] = [*self.pass_k] if isinstance(self.pass_k, list | tuple | range) else [self.pass_k]
        if not all(is_integer(k) and 1 <= k <= self.n for k in ks):
            raise ConfigError(
                f"{option('pass_k')} must be from 1 to {option('n')}, here {self.n}, not {brief(ks)}"
            )
        return sorted(set(map(int, ks)))

    @property
    def groups(self) -> list[str]:
        """The columns of the breakdown."""
        names = self.by.split(",") if isinstance(self.by, str) else self.by or ()
        return list(dict.fromkeys(name for each in names if (name := str(each).strip().lower())))

    @property
    def sampling(self) -> dict[str, Any]:
        """The engine's options that are not at their defaults."""
        given: dict[str, Any] = {"stop": list(SamplingParams(stop=self.stop).stop_strings)}
        if self.temperature:
            given["temperature"] = float(self.temperature)
            given["top_p"] = None if self.top_p in (None, 1) else float(self.top_p or 0)
            given["top_k"] = int(self.top_k or 0)
        return {name: value for name, value in given.items() if value}

    @property
    def reply_settings(self) -> dict[str, Any]:
        """What a stored reply depends on, beside its prompt and its limit. Defaults are left out."""
        seed = {"seed": int(self.seed or 0)} if self.temperature else {}
        thinking = {"thinking": self.thinking} if self.thinking else {}
        return {"chat": bool(self.chat), **self.sampling, **seed, **thinking}

    @property
    def scoring_settings(self) -> dict[str, Any]:
        """What may change in a folder, since stored replies are simply judged again."""
        given = {
            "n": self.n if self.n > 1 else None,
            "pass_k": self.ks or None,
            "extract": self.extract,
            "tolerance": None if self.tolerance is None else str(self.tolerance),
            "all_of": bool(self.all_of) or None,
            "answer_as": self.answer_as,
            "by": self.groups or None,
            "columns": dict(self.columns) if isinstance(self.columns, Mapping) else self.columns,
            "encoding": self.encoding,
            "sheet": self.sheet,
        }
        return {name: value for name, value in given.items() if value is not None}

    def _check_sampling(self) -> None:
        SamplingParams(0, self.temperature, self.top_k, self.top_p, self.seed, self.stop)
        if self.max_new_tokens is not None:
            require_integer("max_new_tokens", self.max_new_tokens, 1)
        require_integer("n", self.n, 1, MAX_SAMPLES)
        self.n = int(self.n)
        self.pass_k = self.ks
        if self.n > 1 and (not self.temperature or self.top_k == 1):
            remedy = f"raise {option('top_k')}" if self.temperature else f"give a {option('temperature')}"
            raise ConfigError(f"{self.n} greedy samples would all be the same; {remedy}")
        for name in ("top_p", "top_k", "seed"):
            if getattr(self, name) is not None and not self.temperature:
                _log.warning("%s has no effect without a %s.", option(name), option("temperature"))
