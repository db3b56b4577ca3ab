"""Kimi K3's built-in chat format, and the grammar of its replies."""

import functools
from collections.abc import Sequence

from hla_jax.prompts.calls.argument_grammar import ANY_KEY, Value, arguments_rule
from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.chat_format import ChatFormat
from hla_jax.prompts.constraints import Reasoning
from hla_jax.prompts.kimi_chat import CLOSE, OPEN, SEP, encode_conversation, escaped
from hla_jax.prompts.kimi_reply import KimiReply
from hla_jax.prompts.lark import ANY_TEXT, Lark, either, literal
from hla_jax.prompts.messages import Conversation
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.prompts.replies import Reply
from hla_jax.prompts.thinking import nearest_effort
from hla_jax.prompts.vocabulary import Vocabulary


class KimiChat(ChatFormat):
    def __init__(self, vocabulary: Vocabulary, model_type: str) -> None:
        self._vocabulary = vocabulary
        self._efforts = ["low", *["medium"] * (model_type.lower() != "kimi_k3"), "high", "max"]

    def encode(self, conversation: Conversation) -> list[int]:
        return encode_conversation(self._vocabulary, conversation, self._effort(conversation))

    def reply(self, conversation: Conversation, prompt: Sequence[int], stop: Sequence[str]) -> Reply:
        return KimiReply(self._vocabulary, stop, conversation.choice, bool(self._effort(conversation)))

    def grammar(
        self, conversation: Conversation, prompt: Sequence[int], output: OutputFormat
    ) -> tuple[str, Reasoning]:
        lark, markers = Lark(self._vocabulary.markers), self._vocabulary.markers
        answer, choice = output.rule(lark) if output.given else ANY_TEXT, conversation.choice
        end_response, end_message = _closing(lark, "response"), f"({_closing(lark, 'message')})?"
        calls = _calls_rule(lark, choice)
        options = [] if choice.must_call else [f"{answer} ({end_response} {end_message})?"]
        if calls:
            preamble = "" if choice.must_call or output.given else ANY_TEXT
            options.append(f"{preamble} {end_response} {calls} {end_message}")
        if not self._effort(conversation):
            return lark.definition(either(options)), Reasoning()
        after = [
            f"{_opening(lark, literal('response'))} {either(options)}",
            *[f"{calls} {end_message}"] * bool(calls),
        ]
        reasoning = Reasoning(is_open=True, enders=[markers[CLOSE]], banned=[markers[OPEN]])
        return lark.definition(f"{_closing(lark, 'think')} {either(after)}"), reasoning

    def _effort(self, conversation: Conversation) -> str | None:
        if isinstance(thinking := conversation.thinking, str) and thinking != "none":
            return nearest_effort(thinking, self._efforts)
        return "max" if thinking in (None, True) else None


def _opening(lark: Lark, inside: str) -> str:
    return f"{lark.tag(OPEN)} {lark.terminal(inside)} {lark.tag(SEP)}"


def _closing(lark: Lark, name: str) -> str:
    return f"{lark.tag(CLOSE)} {literal(name)} {lark.tag(SEP)}"


def _calls_rule(lark: Lark, choice: ToolChoice) -> str | None:
    calls = []
    for tool in choice.signatures():
        head = literal(f'call tool="{escaped(tool.name)}" index="') + r' /[1-9][0-9]{0,2}/ "\""'
        arguments = arguments_rule(lark, tool, functools.partial(_argument_rule, lark))
        calls.append(f"{_opening(lark, head)} {arguments} {_closing(lark, 'call')}")
    if not calls:
        return None
    repeated = lark.rule(either(calls)) + "+" * choice.parallel
    return lark.rule(f"{_opening(lark, literal('tools'))} {repeated} {_closing(lark, 'tools')}")


def _argument_rule(lark: Lark, key: str | None, values: Sequence[Value]) -> str:
    name = ANY_KEY if key is None else literal(escaped(key))
    heads = (" ".join([literal('argument key="'), name, literal(f'" type="{each.kind}"')]) for each in values)
    forms = (f"{_opening(lark, head)} {value.expression}" for head, value in zip(heads, values, strict=True))
    return f"{either(forms)} {_closing(lark, 'argument')}"
