"""Constrained decoding with llguidance: compiles grammars, and says which tokens may come next."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import llguidance
import numpy as np
from jaxtyping import UInt32

from hla_jax.errors import ConfigError
from hla_jax.prompts.vocabulary import Vocabulary

MAX_DEFINITION_CHARACTERS, _CACHED_GRAMMARS, _CACHED_SCHEMAS = 2_000_000, 64, 256
_STACK_BYTES, _stack_size_lock = 512 << 20, threading.Lock()  # only what is used takes memory
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LONG_WORD = re.compile(r"(\S{60})\S+")  # such as a quoted pattern, which would crowd out the cause
_PLAIN_CAUSES = {
    "panic: assertion failed: grammar.symbols.len() < u16::MAX as usize - 10": "it has too many rules",
    "NoExtensionBias": "no text satisfies it",
    "oneOf constraints are not supported. Enable 'coerce_one_of' option to approximate oneOf with anyOf": (
        "the branches of a oneOf may overlap; use anyOf"
    ),
}
Result = TypeVar("Result")


class Reasoning(NamedTuple):
    """The free part of a reply. The grammar sees the tokens that open and end it, and none between."""

    is_open: bool = False  # whether the prompt has opened it
    opener: int | None = None
    enders: Collection[int] = ()
    banned: Collection[int] = ()


class Grammar(NamedTuple):
    """A compiled grammar, which requests share."""

    matcher: llguidance.LLMatcher  # at its start; each request advances a copy
    vocab_size: int
    reasoning: Reasoning


class GrammarCompiler:
    """Compiles grammars for one vocabulary while the caller waits, and caches the latest."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size, self._lock = vocabulary, vocab_size, threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None
        self.matcher = functools.lru_cache(_CACHED_GRAMMARS)(self._new_matcher)

    def compile(self, definition: str, reasoning: Reasoning | None = None) -> Grammar:
        if (size := len(definition)) > MAX_DEFINITION_CHARACTERS:
            raise ConfigError(
                f"the schemas make a grammar of {size:,} characters, past the limit of "
                f"{MAX_DEFINITION_CHARACTERS:,}"
            )
        return Grammar(self.matcher(definition), self._vocab_size, reasoning or Reasoning())

    def tokenizer(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                table = _TokenTable(self._vocabulary, self._vocab_size)
                self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(table))
            return self._tokenizer

    def _new_matcher(self, definition: str) -> llguidance.LLMatcher:
        matcher = _on_deep_stack(
            llguidance.LLMatcher, self.tokenizer(), definition, log_level=0, limits=_LIMITS
        )
        if not matcher.is_error():
            (trial := matcher.deep_copy()).compute_bitmask()  # some faults show only now
            if not trial.is_error():
                return matcher
            matcher = trial
        raise ConfigError(f"the schema or grammar cannot be enforced: {_cause(matcher.get_error())}")


class _TokenTable:
    """A vocabulary as llguidance reads it. Its EOS is one more id, which stands for every stop token."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, vocab_size
        self.tokens = [vocabulary.token_bytes(token, skip_special=False) for token in range(vocab_size)]
        self.tokens.append(b"")
        # No text may be spelt with a control token, with padding, or with a byte that UTF-8 never has.
        unusable = [token for token, data in enumerate(self.tokens) if not data or b"\xff" in data]
        for token in unusable:
            self.tokens[token] = b"<unusable %d>" % token
        self.special_token_ids = [*unusable, *vocabulary.markers.values()]

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode([data.decode()], continues=True)


class Constraint:
    """One request's progress through a grammar."""

    def __init__(self, grammar: Grammar, stop_ids: Collection[int]) -> None:
        self._matcher, self._reasoning = grammar.matcher.deep_copy(), grammar.reasoning
        self._is_reasoning, self._size = grammar.reasoning.is_open, grammar.vocab_size
        self._stop_ids = [token for token in stop_ids if 0 <= token < self._size]

    @property
    def is_complete(self) -> bool:
        """Whether the reply is valid, and nothing can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        """Returns a bit for each token. A stop token is allowed only where the reply is valid."""
        if self._is_reasoning:
            bits, may_stop = np.full(self._size // 32 + 1, 2**32 - 1, np.uint32), False
            _set_bits(bits, self._reasoning.banned, False)
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._size // 32 + 1].copy()
            may_stop = self._matcher.is_accepting()
        _set_bits(bits, [self._size], False)
        _set_bits(bits, self._stop_ids, may_stop)
        if self._matcher.is_error() or not bits.any():
            cause = _cause(self._matcher.get_error()) or "no token of the vocabulary continues it"
            raise ConfigError(f"the schema or grammar cannot be followed any further: {cause}")
        return bits

    def add(self, token: int) -> None:
        if not self._is_reasoning or token in self._reasoning.enders:
            self._matcher.consume_token(token)
            self._is_reasoning = token == self._reasoning.opener


def _set_bits(bits: UInt32[np.ndarray, " words"], tokens: Collection[int], value: bool) -> None:
    for word, place in (divmod(token, 32) for token in tokens):
        bits[word] = int(bits[word]) & ~(1 << place) | value << place


@functools.lru_cache(_CACHED_SCHEMAS)
def problem_with(definition: str) -> str:
    """Returns why llguidance refuses a grammar, or "" if it takes it."""
    return _cause(_on_deep_stack(llguidance.LLMatcher.validate_grammar, definition))


def _on_deep_stack(function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """llguidance recurses along references, so a long chain of them would overflow an ordinary stack."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function, *arguments, **options)
            finally:
                threading.stack_size(usual)
        return result.result()


def _cause(error: str) -> str:
    """Returns llguidance's error, without its excerpt of the grammar that was built around the caller's."""
    for obscure, plain in _PLAIN_CAUSES.items():
        error = error.replace(obscure, plain)
    causes = [
        _LONG_WORD.sub(r"\1...", line.strip())
        for line in error.partition("<backtrace>")[0].splitlines()
        if not re.match(r"\s*(\d+ )?\||\s*\^$|<non-verbose/?>", line)
    ]
    return re.sub(r"at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(causes))[:600]
