"""The whole engine on released, trained weights, from Hugging Face, against `transformers`."""

import json
from pydoc_data import topics

import numpy as np
import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.checkpoint.quantising import quantize

from support.checkpoints import within
from support.schemas import SCHEMAS, validate

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
QUESTIONS = [
    "What is the capital of France?",
    "Hi",
    "Write a haiku about winter.",
    "Explain gravity to a child.",
    "Write a Python function that reverses a string.",
    "Name three primary colours.",
    "What is 17 + 25?",
    "Translate 'good morning' into Spanish.",
    "¿Cuál es el río más largo del mundo?",
    "用一句话介绍北京。",
    "I feel great today 😀🎉 What should I do?",
    "Fix this:\n\n\tdef f(x):\n\t    return  x+1 \n",
    "Is <b>bold</b> valid HTML, and is a[0] > 1?",
    "List the planets, as JSON.",
    "  Why is the sky blue?  ",
    "Who wrote Pride and Prejudice, and in which year?",
    "Summarise: " + "The river rose in the night, and by morning the village had moved to the hill. " * 12,
]
CONVERSATIONS = [
    *([{"role": "user", "content": question}] for question in QUESTIONS),
    [{"role": "system", "content": "You are a pirate."}, {"role": "user", "content": "How is the weather?"}],
    [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "What do bees make?"}],
    [
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": "Hello, Ada."},
        {"role": "user", "content": "What is my name?"},
    ],
]


@pytest.fixture(scope="module")
def llm():
    return hla_jax.load(NAME, "float32", engine=hla_jax.EngineConfig(step_tokens=256), progress=False)


def test_twenty_chats_give_the_same_prompts_greedy_tokens_and_text(llm):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    replies = llm.chat(CONVERSATIONS, max_new_tokens=NEW_TOKENS)
    assert len(replies) == 20
    assert "Paris" in replies[0].text
    for messages, reply in zip(CONVERSATIONS, replies, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        assert llm.tokenizer.encode_chat(messages) == prompt["input_ids"][0].tolist()
        tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[
            0, reply.prompt_tokens :
        ]
        assert reply.tokens == tokens.tolist()
        assert reply.text == tokenizer.decode(tokens, skip_special_tokens=True)


def test_ten_samples_for_each_of_twenty_schemas_are_valid_unless_cut(llm):
    question, finished = [{"role": "user", "content": "Make up a record, as JSON."}], {}
    for name, schema in SCHEMAS.items():
        replies = llm.chat(question, json_schema=schema, n=10, temperature=1.0, seed=0, max_new_tokens=100)
        finished[name] = [each.text for each in replies if each.finish_reason != "length"]
        for text in finished[name]:
            validate(json.loads(text), schema)
    assert len(finished) == 20 and all(finished.values()) and sum(map(len, finished.values())) > 100


def test_perplexity_in_w8a8_is_within_two_percent(llm, tmp_path):
    (text := tmp_path / "text.txt").write_text(topics.topics["execmodel"])
    quantize(NAME, tmp_path / "w8a8", "w8a8", progress=False)
    engine = hla_jax.EngineConfig(step_tokens=256)
    rounded = hla_jax.load(tmp_path / "w8a8", "bfloat16", engine=engine, activations="int8", progress=False)
    exact, found = (evaluation.perplexity(each, text).metrics["perplexity"] for each in (llm, rounded))
    assert found != exact and found == pytest.approx(exact, rel=0.02)


def test_attention_weights_and_the_logit_lens_equal_those_of_transformers(llm):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, attn_implementation="eager"
    )
    ids = llm.tokenizer.encode_chat(CONVERSATIONS[-1])
    with torch.no_grad():
        theirs = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
        lens = model.lm_head(model.model.norm(torch.cat(theirs.hidden_states[1:-1])[:, -1:]))
    ours = llm.capture(ids, "layers.*.attention_weights")
    within(np.stack(list(ours.values())), torch.cat(theirs.attentions).transpose(1, 2).numpy(), 1e-4)
    within(llm.logit_lens(ids, positions=-1)[:-1], lens.numpy(), 1e-3)
