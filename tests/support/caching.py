"""Compares runs that use the cache's features with runs that do not."""

import jax
import numpy as np

from support.checkpoints import editing_json, within

REPLY = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": 20}
# As many pages as `load_small` has, so that layers without tiers share its executables.
TIERS = {"device_tokens": 48, "host_tokens": 464}


def assert_same_completions(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.tokens == theirs.tokens
        within(*([list(top.values()) for top in each.top_logprobs] for each in (ours, theirs)))


def assert_as_cold(completions, prompts, cold, images=()):
    expected = cold.generate(prompts, images, **REPLY)
    assert not any(each.cached_tokens for each in expected)
    assert_same_completions(completions, expected)


def poisoned(llm):
    """Fills all of the cache that is on the devices with NaN, and returns its `Storage`."""
    storage = llm.engine._core.runner.storage
    storage.caches = jax.tree.map(lambda x: x * np.nan if isinstance(x, jax.Array) else x, storage.caches)
    for pool in storage.tiered.values():
        pool.buffer = jax.tree.map(lambda x: x * np.nan, pool.buffer)
    return storage


def noise_image(seed):
    return np.random.default_rng(seed).integers(256, size=(56, 56, 3), dtype=np.uint8)


# As Qwen3.5's: a prompt ends with "<think>\n", which only the turns after the last user message keep.
FORGETFUL_TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for message in messages if message.role == 'user' %}{% set last.user = message %}{% endfor %}
{%- set after = namespace(user=false) %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.role == 'assistant' and after.user %}
    {{- '<think>\\n' + message.reasoning_content | default('') + '</think>' }}
  {%- endif %}
  {%- set after.user = after.user or message is sameas last.user %}
  {{- message.content | trim + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' }}"""


def with_template(folder, template):
    """Gives a copy of the demo checkpoint a Jinja template, and its markers in place of Kimi's."""
    (folder / "chat_template.jinja").write_text(template)
    with editing_json(folder / "tokenizer_config.json") as config:
        for number, name in enumerate(["<|im_end|>", "<|im_start|>", "<think>", "</think>"], 258):
            config["added_tokens_decoder"][str(number)]["content"] = name
    return folder


def shared_tokens(one, other):
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
