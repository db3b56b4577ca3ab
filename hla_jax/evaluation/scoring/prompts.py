"""Turns a question into tokens: a prompt to reply to, or a context and its choices to score."""

import os
from collections.abc import Sequence
from typing import Any

from hla_jax.errors import PromptError
from hla_jax.evaluation.journal import digest
from hla_jax.evaluation.reasoning import answer_parser, opens_reasoning, without_reasoning
from hla_jax.evaluation.scoring.cases import Case
from hla_jax.evaluation.scoring.choices import continuations, with_lettered_choices
from hla_jax.evaluation.scoring.options import AnswerOptions
from hla_jax.prompts.inputs import PreparedPrompt, PromptReader, Tokens
from hla_jax.prompts.template_reply import END_THINK, THINK, last_marker
from hla_jax.prompts.tokenizer import Tokenizer


def prompt_key(tokenizer: Tokenizer, tokens: Tokens) -> str:
    key = digest([tokens.ids, [span.picture.digest.hex() for span in tokens.images]])
    # Release 143ed6b stored reasoning as the answer where <think> was spelt as text, so that is not reused.
    is_spelt = (
        opens_reasoning(tokenizer, tokens.ids) and last_marker(tokenizer.vocabulary, tokens.ids) != THINK
    )
    return digest([key, THINK]) if is_spelt else key


def reply_prompt(reader: PromptReader, case: Case, options: AnswerOptions) -> PreparedPrompt:
    question, tokenizer = case.question, reader.require_tokenizer("an evaluation")
    if not (options.chat or question.messages):
        tokens = reader.read(_shown(question.prompt, case, False) + question.answer_prefix, question.images)
        return PreparedPrompt(tokens, answer_parser(tokenizer, tokens.ids))
    prompt = reader.read_chat(_messages(case), None, options.thinking, question.images)
    is_open = opens_reasoning(tokenizer, prompt.tokens.ids)
    # An answer cannot be begun before reasoning that was asked for.
    if question.answer_prefix and not options.thinking:
        tokens = _begun(reader, prompt.tokens, question.answer_prefix)
        return PreparedPrompt(tokens, reader.plain_reply if is_open else prompt.new_reply)
    if is_open and END_THINK not in tokenizer.special_ids:
        return prompt._replace(new_reply=answer_parser(tokenizer, prompt.tokens.ids))
    return prompt


def choice_tokens(reader: PromptReader, case: Case, options: AnswerOptions) -> tuple[Tokens, list[list[int]]]:
    """Returns the tokens that all choices share, and the rest of each.

    A choice is tokenised with its context. If it merges with the last token, every choice scores that.
    """
    question = case.question
    if options.chat or question.messages:
        chat = reader.read_chat(_messages(case), None, False, question.images).tokens
        stem, endings = continuations(question.answer_prefix, question.choices.texts)
        context, *wholes = (_begun(reader, chat, stem + ending) for ending in ["", *endings])
    else:
        stem, endings = continuations(question.prompt + question.answer_prefix, question.choices.texts)
        pictures = reader.pictures(question.images)
        context, *wholes = (reader.read(stem + ending, pictures) for ending in ["", *endings])
    common = os.path.commonprefix([context.ids, *(whole.ids[:-1] for whole in wholes)])  # noqa: RUF071
    if not common:
        raise PromptError(
            "its prompt merges into one token with a choice, which leaves nothing to predict from"
        )
    return Tokens(list(common), context.images), [whole.ids[len(common) :] for whole in wholes]


def _begun(reader: PromptReader, chat: Tokens, text: str) -> Tokens:
    """Returns a chat's prompt, and the start of an answer that has no reasoning before it."""
    ids = without_reasoning(reader.require_tokenizer("chat"), chat.ids)
    ids += reader.ids(text, ids)
    reader.require_length(len(ids))
    return Tokens(ids, chat.images)


def _shown(text: str, case: Case, in_chat: bool) -> str:
    question = case.question
    if case.rule.match == "letter" and question.choices.texts:
        return with_lettered_choices(text, question.choices, question.needs_all, in_chat)
    return text


def _messages(case: Case) -> Sequence[dict[str, Any]]:
    """Returns the conversation, with any lettered choices at the end of its last user message."""
    messages = list(case.question.messages or [{"role": "user", "content": case.question.prompt}])
    last = max((nth for nth, each in enumerate(messages) if each.get("role") == "user"), default=-1)
    content = messages[last].get("content")
    if isinstance(content, str):
        content = _shown(content, case, True)
    elif isinstance(content, list) and _shown(case.question.prompt, case, True) != case.question.prompt:
        content = [*content, {"type": "text", "text": _shown("", case, True)}]
    messages[last] = messages[last] | {"content": content}
    return messages
