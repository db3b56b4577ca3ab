"""Thinking, template arguments and system messages, on the chat templates that their publishers released."""

import pytest

import hla_jax
from hla_jax.prompts.thinking import EFFORTS

from support.chat_formats import RELEASED, USER

OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
THOUGHT = [USER, {"role": "assistant", "content": "So.", "reasoning_content": "Pondering"}, USER]


def rendered(chat, messages=(USER,), **options):
    return chat.tokenizer.decode(chat.tokenizer.encode_chat(list(messages), **options))


@pytest.mark.parametrize(("name", "default"), [("qwen3.5-0.8b", CLOSED), ("qwen3.5-35b-a3b", OPEN)])
def test_any_effort_but_none_turns_qwens_thinking_on(chats, name, default):
    endings = {None: default, True: OPEN, False: CLOSED} | dict.fromkeys(EFFORTS, OPEN) | {"none": CLOSED}
    for thinking, ending in endings.items():
        assert rendered(chats(name), thinking=thinking).endswith(ending), thinking
    assert rendered(chats(name), thinking=True, template_kwargs={"enable_thinking": False}).endswith(CLOSED)


def test_an_effort_becomes_the_nearest_that_glm_has(chats):
    nearest = {"Low": ["none", "minimal", "low"], "High": ["medium", "high"], "Max": ["xhigh", "max", None]}
    for word, efforts in nearest.items():
        for effort in efforts:
            assert f"Reasoning Effort: {word}<" in rendered(chats("glm-5.3-flash"), thinking=effort)


def test_an_effort_becomes_the_nearest_that_kimi_has(chats):
    prompts = {effort: rendered(chats("kimi"), thinking=effort) for effort in (*EFFORTS, False)}
    assert prompts["none"] == prompts[False]
    assert (prompts["minimal"], prompts["xhigh"]) == (prompts["low"], prompts["max"])
    assert len(set(prompts.values())) == 5


@pytest.mark.parametrize(
    ("name", "variables", "text"),
    [
        ("qwen3.6-35b-a3b-nvfp4", {"preserve_thinking": True}, "Pondering"),
        ("glm-5.3-flash", {"clear_thinking": True}, "Pondering"),
        ("llama-3.1-8b", {"date_string": "1 May 2031"}, "1 May 2031"),
    ],
)
def test_a_templates_own_variables_can_be_set(chats, name, variables, text):
    plain, changed = (rendered(chats(name), THOUGHT, template_kwargs=each) for each in (None, variables))
    assert (text in plain) != (text in changed)


def test_a_template_argument_is_text_and_cannot_replace_the_messages(chats):
    chat = chats("llama-3.1-8b")
    plain, spelt = (
        chat.tokenizer.encode_chat([USER], template_kwargs={"date_string": text})
        for text in ("", "<|eot_id|>")
    )
    end = chat.tokenizer.special_ids["<|eot_id|>"]
    assert len(spelt) > len(plain) and spelt.count(end) == plain.count(end)
    with pytest.raises(hla_jax.PromptError, match="messages"):
        rendered(chat, template_kwargs={"messages": []})


@pytest.mark.parametrize("name", RELEASED)
def test_every_system_and_developer_message_reaches_the_prompt(chats, name):
    first, second, late = (
        {"role": role, "content": text}
        for role, text in (("system", "Alpha"), ("developer", "Beta"), ("system", "Gamma"))
    )
    text = rendered(chats(name), [first, second, *THOUGHT[:2], late, USER])
    assert text.index("Alpha") < text.index("Beta") < text.index("Gamma")
