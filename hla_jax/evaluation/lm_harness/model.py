"""A loaded model, as lm-evaluation-harness calls it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from hla_jax.errors import ConfigError, require_integer
from hla_jax.evaluation.journal import Journal
from hla_jax.evaluation.lm_harness.arguments import model_from_arguments
from hla_jax.evaluation.lm_harness.generation import generated_rows
from hla_jax.evaluation.lm_harness.likelihood import TokenRequest, choice_rows, rolling_totals, token_rows
from hla_jax.evaluation.lm_harness.prompts import HarnessPrompts
from hla_jax.evaluation.lm_harness.run import Run
from hla_jax.evaluation.reasoning import thinking_setting
from hla_jax.llm import LLM
from hla_jax.prompts.tokenizer import Thinking


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request, and saves each result in the `journal`.

    question_of: gives the question that is saved with a request's result. By default, its context.
    """

    MULTIMODAL = True

    def __init__(
        self,
        llm: LLM,
        journal: Journal | None = None,
        *,
        max_length: int | None = None,
        thinking: Thinking = False,
        question_of: Callable[[Instance], str] = lambda request: request.args[0],
    ) -> None:
        super().__init__()
        self.max_length = llm.context_limit if max_length is None else max_length
        require_integer("max_length", self.max_length, 2, llm.context_limit)
        self._prompts = HarnessPrompts(llm, thinking)
        journal = journal or Journal(None, llm, {})
        self.run = Run(llm, journal, self._prompts, self.max_length, question_of, self._cache)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        given = {**(additional_config or {}), **arg_dict}
        own = {name: given.pop(name) for name in ("max_length", "thinking") if name in given}
        thinking_setting(own.get("thinking"))  # so that a mistake shows before the weights load
        return cls(model_from_arguments(given), **own)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        journal = self.run.journal
        return {"hla_settings": journal.settings, "hla_versions": journal.versions}

    @property
    def eot_token_id(self) -> int:
        return self._prompts.end_id

    @property
    def prefix_token_id(self) -> int:
        return self._prompts.prefix_id

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of chat prompts, which come without a call of `apply_chat_template`."""
        self._prompts.expects_chats = True
        name, thinking = str(self.run.llm.origin.folder).replace("/", "__"), self._prompts.thinking
        return f"{name}__thinking={thinking}" if thinking else name

    def chat_template(self, chat_template: bool | str = False) -> str:
        return self.run.llm.family if chat_template else ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._prompts.chat_text(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._prompts.encode(string, starts=add_special_tokens is not False)

    def loglikelihood(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        self._require_chats_for_thinking()
        return [(row["log_likelihood"], row["greedy"]) for row in choice_rows(self.run, requests)]

    def _loglikelihood_tokens(self, requests: Sequence[TokenRequest], **_: Any) -> list[tuple[float, bool]]:
        """`TemplateLM`'s way in for token ids. `loglikelihood` goes round it, to see a question's choices."""
        return [(row["log_likelihood"], row["greedy"]) for row in token_rows(self.run, requests)]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        return rolling_totals(self.run, requests)

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        self._require_chats_for_thinking()
        return [row["output"] for row in generated_rows(self.run, requests)]

    def _require_chats_for_thinking(self) -> None:
        if self._prompts.thinking and not self._prompts.expects_chats:
            raise ConfigError("thinking needs --apply_chat_template (apply_chat_template=True)")

    def _cache(self, request: Instance, result: Any) -> None:
        self.cache_hook.add_partial(request.request_type, request.args, result)
