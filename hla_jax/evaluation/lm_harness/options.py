"""Reads a task's `generation_kwargs`, and the seed of the run."""

import random
import traceback
from collections.abc import Mapping
from typing import Any

from hla_jax.engine.sampling_params import checked_params
from hla_jax.errors import ConfigError, brief, is_number

_DEFAULT_TOKENS = 256
_LENGTHS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"
_SAME_NAMES = (
    *("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "ignore_eos"),
)
# Options of transformers and vLLM, with the one value at which they ask for what happens here.
_ONLY_VALUES = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "n", "best_of", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "min_tokens", "min_length"), 0),
    **dict.fromkeys(("early_stopping", "spaces_between_special_tokens", "include_stop_str_in_output"), False),
    **dict.fromkeys(("skip_special_tokens", "use_cache"), True),
}
_KNOWN = "until", "stop", *_LENGTHS, "do_sample", "temperature", *_SAME_NAMES


def with_temperature(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """`do_sample` without a temperature samples at 1, the default of transformers and of vLLM."""
    if given.get("do_sample") and given.get("temperature") is None:
        return {**given, "temperature": 1.0}
    return given


def generation_options(given: Mapping[str, Any], task: str | None) -> dict[str, Any]:
    """Translates `generation_kwargs` into options of `LLM.generate`, and refuses those that it lacks."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        asked = f"{task or 'the task'} asks for {name}={brief(value)}"
        if name in _ONLY_VALUES and value != _ONLY_VALUES[name]:
            raise ConfigError(f"{asked}, and generation here has only {name}={_ONLY_VALUES[name]}")
        if name not in _ONLY_VALUES and name not in _KNOWN:
            raise ConfigError(f"{asked}, which generation here does not have; it has {', '.join(_KNOWN)}")
    limit = next((given[name] for name in _LENGTHS if name in given), _DEFAULT_TOKENS)
    options = {name: given[name] for name in _SAME_NAMES if name in given}
    if options.get("top_k") == -1:  # vLLM's way to switch it off
        del options["top_k"]
    stops = [*_listed(given.get("until", [])), *_listed(given.get("stop", []))]
    options["stop"] = [each for each in stops if each != ""]
    options["max_new_tokens"] = int(limit) if is_number(limit) or str(limit).isdecimal() else limit
    options["temperature"] = given.get("temperature", 0.0) if given.get("do_sample", True) else 0.0
    checked_params(options)
    return options


def seed_of_run() -> int:
    """Returns the `random_seed` of the `simple_evaluate` that is running, or else a draw from `random`.

    The harness tells a model no seed. It seeds `random`, but some of its tasks then seed that again.
    """
    for frame, _ in traceback.walk_stack(None):
        is_harness = frame.f_globals.get("__name__") == "lm_eval.evaluator"
        if is_harness and (seed := frame.f_locals.get("random_seed")) is not None:
            return int(seed)
    return random.getrandbits(64)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
