"""Tiny tokenizer.json files, made by the `tokenizers` library, and chat templates for them."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SPECIAL = [
    "<s>",
    "</s>",
    "<unk>",
    "<|turn|>",
    "<|end|>",
    "<|begin_of_image|>",
    "<|image|>",
    "<|end_of_image|>",
]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CORPUS = [
    "the user asks the assistant to think about the weather",
    "a tool is called, and it ends the turn",
] * 9
TEMPLATE = """\
{{ bos_token }}
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
<|turn|>{{ message.role }}
  {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {% if message.content is string %}
    {{- message.content | replace('/quiet', '') | trim }}
  {%- else %}
    {% for part in message.content %}
      {{- part.text if part.type == 'text' else '<|begin_of_image|><|image|><|end_of_image|>' }}
    {%- endfor %}
  {% endif %}
  {% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|end|>
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant{{ '<think>' if enable_thinking }}{% endif %}"""


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return tokenizer, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)


def _sentencepiece():
    """As Llama 2's: a space goes before the text, and unknown characters are spelt in bytes."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer, trainers.BpeTrainer(vocab_size=50, show_progress=False)


def _unigram():
    """The markers are also pieces of the model itself."""
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    options = {
        "special_tokens": SPECIAL,
        "unk_token": "<unk>",
        "initial_alphabet": list(map(chr, range(10, 256))),
    }
    return tokenizer, trainers.UnigramTrainer(vocab_size=300, show_progress=False, **options)


KINDS = {"byte-level": _byte_level, "sentencepiece": _sentencepiece, "unigram": _unigram}


def write_tokenizer(folder, kind="byte-level", template=TEMPLATE, markers=()):
    """Returns the library's own tokenizer for the file."""
    tokenizer, trainer = KINDS[kind]()
    tokenizer.train_from_iterator(_CORPUS, trainer)
    if kind == "sentencepiece":
        definition = json.loads(tokenizer.to_str())
        vocab = definition["model"]["vocab"]
        vocab |= {
            f"<0x{byte:02X}>": number for byte, number in enumerate(range(len(vocab), len(vocab) + 256))
        }
        tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in (*UNFLAGGED, *markers, "jaxjax")])
    if kind == "sentencepiece":
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": {"content": "<|end|>"}})
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer
