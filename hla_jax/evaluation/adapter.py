"""Adapts a loaded model to lm-evaluation-harness. Importing this needs the `eval` extra."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM

from hla_jax.errors import ConfigError
from hla_jax.evaluation.journal import Journal, Row, digest
from hla_jax.evaluation.likelihoods import likelihoods
from hla_jax.llm import LLM

_BATCH, _DEFAULT_TOKENS = 64, 256
_LENGTHS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"
# The harness passes a chat as text. Noncharacters mark our special tokens, so those in a task stay text.
_MARKED, _MARKER = "\ufdd0{}\ufdd1", re.compile("\ufdd0(.+?)\ufdd1")


class HarnessModel(TemplateLM):
    def __init__(self, llm: LLM, journal: Journal) -> None:
        super().__init__()
        self._llm, self._journal = llm, journal
        self._tokenizer = llm.engine.prompts.require_tokenizer("lm-evaluation-harness")
        self._markers, self._named = self._tokenizer.special_ids, self._tokenizer.vocabulary.named_tokens
        self._in_chat = False

    @property
    def eot_token_id(self) -> int:
        return self._markers.get(self._named.get("eos_token", ""), min(self._llm.engine.stop_ids, default=0))

    @property
    def prefix_token_id(self) -> int:
        return self._markers.get(self._named.get("bos_token", ""), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self._llm.origin.folder).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str:
        return self._llm.family if chat_template else ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is the start of the reply."""
        self._in_chat, names = True, {number: name for name, number in self._markers.items()}
        begun = not add_generation_prompt and chat_history[-1]["role"] == "assistant"
        messages = [each | {"content": each["content"].replace(_MARKED[0], "")} for each in chat_history]
        text, run = "", list[int]()
        for token in self._tokenizer.encode_chat(messages[:-1] if begun else messages, thinking=False):
            if token in names:
                text, run = text + self._spelling(run) + _MARKED.format(names[token]), []
            else:
                run.append(token)
        return text + self._spelling(run) + messages[-1]["content"] * begun

    def _spelling(self, ids: Sequence[int]) -> str:
        """Decodes part of a chat. Unlike `decode`, it keeps a space that the tokenizer put before it."""
        return b"".join(self._tokenizer.vocabulary.token_bytes(token, False) for token in ids).decode(
            errors="replace"
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        pieces = _MARKER.split(string) if self._in_chat else [string]
        ids = self._tokenizer.start_ids if add_special_tokens is not False and len(pieces) == 1 else []
        for nth, piece in enumerate(pieces):
            is_marker = nth % 2 and piece in self._markers
            ids += (
                [self._markers[piece]]
                if is_marker
                else self._tokenizer.vocabulary.encode([piece], len(pieces) > 1)
            )
        return ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        def compute(pairs: list[Any]) -> list[Row]:
            scores = likelihoods(self._llm, pairs)
            return [{"log_likelihood": total, "greedy": greedy} for total, greedy in scores]

        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        keys = list(map(digest, pairs))
        distinct = dict(zip(keys, pairs, strict=True))
        rows = dict(zip(distinct, self._journal.results(distinct, compute, _BATCH), strict=True))
        results = [(rows[key]["log_likelihood"], rows[key]["greedy"]) for key in keys]
        for (texts, *_), result in zip(requests, results, strict=True):
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        limits = self.prefix_token_id, self._llm.context_limit, 1
        texts = [list(utils.get_rolling_token_windows(self.tok_encode(r.args[0]), *limits)) for r in requests]
        windows = [(None, *utils.make_disjoint_window(window)) for text in texts for window in text]
        results = iter(self._loglikelihood_tokens(windows))
        return [sum(next(results)[0] for _ in text) for text in texts]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        repeats, groups, keys = collections.Counter[str](), collections.defaultdict[str, Any](dict), []
        for request in requests:
            context, given = request.args[:2]
            repeats[same := digest([context, given])] += 1
            keys.append(key := digest([same, repeats[same]]))
            groups[digest(given)][key] = context, given, int(key, 16)
        rows: dict[str, Row] = {}
        for group in groups.values():
            rows |= dict(zip(group, self._journal.results(group, self._generate, _BATCH // 4), strict=True))
        return [rows[key]["output"] for key in keys]

    def _generate(self, batch: list[Any]) -> list[Row]:
        contexts, (given, *_), seeds = zip(*batch, strict=True)
        options = {name: value for name, value in given.items() if value is not None}
        limit = int(next((options[name] for name in _LENGTHS if name in options), _DEFAULT_TOKENS))
        if unknown := options.keys() - {*_LENGTHS, "until", "do_sample", "temperature", "top_k", "top_p"}:
            raise ConfigError(f"the task asks for {min(unknown)}, which generation here does not have")
        if (room := self._llm.context_limit - limit) < 1:
            raise ConfigError(f"the task asks for {limit:,} new tokens, which leaves no room for a prompt")
        until = options.get("until", [])
        replies = self._llm.generate(
            [(self.tok_encode(context) or [self.prefix_token_id])[-room:] for context in contexts],
            max_new_tokens=limit,
            temperature=float(options.get("temperature", 0)) * options.get("do_sample", True),
            stop=[each for each in ([until] if isinstance(until, str) else until) if each],
            seed=list(seeds),
            **{name: options[name] for name in ("top_k", "top_p") if name in options},
        )
        return [{"output": reply.text} for reply in replies]
