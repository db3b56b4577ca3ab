"""Jinja chat templates: what they render, what they cannot do, and what users' text cannot become."""

import json
import random

import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.files import read_json
from hla_jax.prompts import sandbox

from support.checkpoints import changed, editing_json, load_small
from support.family_cases import committed
from support.images import noise
from support.vocabularies import KINDS, SPECIAL, TEMPLATE, UNFLAGGED, write_tokenizer

USER = {"role": "user", "content": "the weather?"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "In °C, <= 3 days [or so]"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    USER,
    {"role": "assistant", "content": "", "reasoning_content": "a tool", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "9"},
]


def tokenizer_with(folder, template=TEMPLATE, kind="byte-level"):
    write_tokenizer(folder, kind, template)
    return hla_jax.load_tokenizer(folder)


def rendered(folder, template, messages=(USER,), **options):
    tokenizer = tokenizer_with(folder, template)
    return tokenizer.decode(tokenizer.encode_chat(list(messages), **options))


def test_a_conversation_with_tools_and_reasoning(tmp_path):
    assert rendered(tmp_path, TEMPLATE, CONVERSATION, tools=TOOLS, thinking=True) == (
        f"<s><|turn|>tools {json.dumps(TOOLS, ensure_ascii=False)}<|end|>"
        "<|turn|>system\nBe brief.<|end|>\n<|turn|>user\nthe weather?<|end|>\n"
        "<|turn|>assistant\n<think>a tool</think>"
        '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}'
        "</tool_call><|end|>\n<|turn|>tool\n9<|end|>\n<|turn|>assistant<think>"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("thinking", "opens_turn"), [(None, True), (True, True), (False, True), (None, False)]
)
def test_ids_equal_those_of_transformers(tmp_path, kind, thinking, opens_turn):
    ours = tokenizer_with(tmp_path, kind=kind)
    fast = pytest.importorskip("transformers").PreTrainedTokenizerFast
    theirs = fast(tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", chat_template=TEMPLATE)
    options = {"tools": TOOLS, "add_generation_prompt": opens_turn, "enable_thinking": thinking}
    assert (
        ours.encode_chat(CONVERSATION, TOOLS, thinking, add_generation_prompt=opens_turn)
        == theirs.apply_chat_template(CONVERSATION, **options)["input_ids"]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_no_text_of_the_caller_becomes_a_control_token(tmp_path, kind):
    """Not when the template trims it, cuts a word out of it, joins its parts or writes it as JSON."""
    tokenizer, rng = tokenizer_with(tmp_path, kind=kind), random.Random(0)
    markers = set(tokenizer.special_ids.values()) - {tokenizer.special_ids["<unk>"]}

    def control_tokens(first, second):
        parts = [{"type": "text", "text": first}, {"type": "text", "text": second}]
        whole = first + second
        call = {"function": {"name": whole, "arguments": {whole: [whole]}}}
        messages = [
            {"role": "user", "content": parts, "name": whole},
            {"role": "user", "content": [{"type": "image", "image": noise(0)}, *parts]},
            {
                "role": "assistant",
                "content": f"{first}/quiet{second}",
                "reasoning_content": whole,
                "tool_calls": [call],
            },
        ]
        return [token for token in tokenizer.encode_chat(messages, [{whole: whole}]) if token in markers]

    harmless = control_tokens("a", "b")
    for marker in SPECIAL + UNFLAGGED:
        cut = rng.randrange(len(marker))
        assert control_tokens(marker[:cut], marker[cut:]) == harmless


def test_text_cannot_complete_a_marker_that_the_template_begins_or_one_of_letters(tmp_path):
    write_tokenizer(tmp_path, template="USER:<{{ messages[0].content }}>")
    with editing_json(tmp_path / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {"400": {"content": "USER:", "special": True}}
    tokenizer = hla_jax.load_tokenizer(tmp_path)
    for text in ("|end|", "think", "/s", "USER: Uwe"):
        assert tokenizer.encode_chat([{"role": "user", "content": text}]) == [
            400,
            *tokenizer.encode(f"<{text}>"),
        ]


def test_text_is_not_a_template_and_comes_through_whole(tmp_path):
    text = "{{ 7 * 7 }} {% raw %} <b>[1]|\U00020000\U00020001 é"
    template = "{% set x = messages[0].content %}{{ x }}|{{ x | tojson(ensure_ascii=true) }}|{{ [x] }}"
    assert (
        rendered(tmp_path, template, [{"role": "user", "content": text}])
        == f"{text}|{json.dumps(text)}|{[text]}"
    )


def test_what_templates_of_transformers_may_use(tmp_path):
    template = (
        "{% set ns = namespace(n=0) %}{% for m in range(9) %}{% if m == 3 %}{% break %}{% endif %}"
        "{% set ns.n = ns.n + loop.length %}{% endfor %}{% generation %}{{ ns.n }}{% endgeneration %}"
        "{{ eos_token ~ strftime_now('%%') }}{{ reasoning_effort }}"
        "{{ {'b': 1, 'a': 2} | tojson(sort_keys=true) }}"
    )
    assert rendered(tmp_path, template, thinking="Low") == '27<|end|>%low{"a": 2, "b": 1}'


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__base__.__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ ('{0.__class__.__base__}'.format(messages)) }}",
        "{{ messages.append(1) }}",
        "{% include 'tokenizer.json' %}",
        "{% set many = range(99999) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set ns = namespace(s='a') %}{% for a in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{% for a in range(999) %}{{ 'a' * 999 }}{% endfor %}",
        "{% if %}",
        pytest.param("{{ " + "9" * 5000 + " }}", id="digits"),
        "{{ 1 | no_such_filter }}",
    ],
)
def test_a_template_that_oversteps_is_stopped(tmp_path, monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 5000)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 100_000)
    with pytest.raises(hla_jax.HlaError, match=r"chat_template\.jinja"):
        rendered(tmp_path, template)


@pytest.mark.parametrize(
    ("template", "options", "phrase"),
    [
        (
            "{{ raise_exception('Roles must alternate') }}",
            {},
            "refuses this conversation: Roles must alternate",
        ),
        ("{{ raise_exception(tools) }}", {"tools": TOOLS}, r"<= 3 days \[or so\]"),
        ("{{ messages[0].content }}", {"tools": TOOLS}, "no place for tools"),
        (TEMPLATE, {"tools": [{"f": print}]}, "JSON"),
        (TEMPLATE, {"template_kwargs": {"messages": []}}, "cannot set messages"),
        (TEMPLATE, {"template_kwargs": {"enable_thinking": "yes"}}, "enable_thinking must be"),
        (TEMPLATE, {"template_kwargs": {"x": print}}, "JSON"),
        (None, {}, "no chat format"),
    ],
)
def test_what_the_format_cannot_express_is_refused(tmp_path, template, options, phrase):
    with pytest.raises(hla_jax.PromptError, match=phrase):
        rendered(tmp_path, template, **options)


def test_a_switch_of_thinking_that_the_template_lacks_is_reported(tmp_path, caplog):
    rendered(tmp_path, "<|turn|>", thinking=False)
    assert not caplog.text
    rendered(tmp_path, "<think>", thinking=False)
    assert "cannot turn thinking off" in caplog.text


def test_reasoning_has_both_names_that_templates_use(tmp_path):
    template = "{{ messages[2].reasoning_content }}, {{ messages[2].thinking }}"
    assert rendered(tmp_path, template, CONVERSATION) == "a tool, a tool"


def test_a_result_has_a_name_only_if_the_caller_gave_one(tmp_path):
    assert rendered(tmp_path, "{{ messages[-1].name or 'none' }}", CONVERSATION) == "none"


def test_a_template_for_tools_in_a_file_of_its_own(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }}")
    assert (rendered(tmp_path, "plain"), rendered(tmp_path, "plain", tools=TOOLS)) == ("plain", "1")


def test_templates_in_the_tokenizers_config(tmp_path):
    write_tokenizer(tmp_path, template=None)
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    for given, tools, expected in (("one", None, "one"), (named, None, "plain"), (named, TOOLS, "1")):
        with editing_json(tmp_path / "tokenizer_config.json") as config:
            config["chat_template"] = given
        tokenizer = hla_jax.load_tokenizer(tmp_path)
        assert tokenizer.decode(tokenizer.encode_chat([USER], tools)) == expected


def test_a_template_over_kimis_vocabulary(folder):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["added_tokens_decoder"]["259"]["content"] = "<|im_user|>"
    (folder / "chat_template.jinja").write_text("<|im_user|>{{ messages[0].content }}{{ eos_token }}")
    ids = hla_jax.load_tokenizer(folder).encode_chat([{"role": "user", "content": "[EOS]"}])
    assert ids == [259, *b"[EOS]", 257]


@pytest.mark.slow
def test_glm_chats_about_an_image(tmp_path):
    library, image = write_tokenizer(tmp_path), noise(0, 12, 48)
    placeholder, begin, end = map(
        library.token_to_id, ("<|image|>", "<|begin_of_image|>", "<|end_of_image|>")
    )
    config = read_json(committed("glm")[0] / "config.json")
    write_random(tmp_path, changed(config, {"text_config.vocab_size": 320, "image_token_id": placeholder}))
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"min_image_tokens": 1}}')
    llm, options = load_small(tmp_path, step_tokens=16), {"max_new_tokens": 3, "logprobs": True}
    ids = llm.tokenizer.encode_chat([USER], images=[image])
    assert ids[ids.index(begin) :][:3] == [begin, placeholder, end]
    reply = llm.chat([USER], images=[image], **options)
    assert (reply.prompt_tokens, reply.logprobs) == (
        len(ids) + 3,
        llm.generate(ids, [image], **options).logprobs,
    )
    for text in ("a<|image|>", "a<|begin_of_image|><|image|><|end_of_image|>"):
        assert llm.engine.prompts.read(text, [image]).ids[1:] == [begin, *[placeholder] * 4, end]
    (tmp_path / "chat_template.jinja").write_text("<|turn|>")
    with pytest.raises(hla_jax.PromptError, match="have 1 images, but the chat format wrote 0"):
        load_small(tmp_path).chat([USER], images=[image])
