"""A tokenizer for each form of tool call: with a short template of our own, or with the released one."""

import json

import numpy as np

import hla_jax
from hla_jax.prompts.constraints import Constraint
from hla_jax.prompts.inputs import PromptReader

from support.checkpoints import released
from support.vocabularies import write_tokenizer

USER = {"role": "user", "content": "Go"}
_TURN = (
    "{% if tools %}<|turn|>{{ tools | map(attribute='function') | map(attribute='name') | join }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}<|text|>{{ m.content }}CALLS<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant<|text|>"
    "{% if enable_thinking %}<think>{% elif documents %}</think>{% endif %}{% endif %}"
)
_EACH = "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}"
_PAIRS = "{% for k, v in f.arguments | items %}{% set v = v if v is string else v | tojson %}PAIR{% endfor %}"
_NINE = "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
_CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "qwen": "<tool_call>\n<function={{ f.name }}>\n"
    + _PAIRS.replace("PAIR", "<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}"
    + _PAIRS.replace("PAIR", "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
    + "</tool_call>",
    "llama": "{{ raise_exception('one call') if not loop.first }}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    "mistral": _NINE + "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}"
    "{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}",
    "mistral-args": _NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
    "kimi-linear": "{{ '<|tool_calls_section_begin|>' if loop.first }}"
    "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
    "{{ f.arguments | tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}",
}
TEMPLATES = {name: _TURN.replace("CALLS", _EACH.replace("CALL", call, 1), 1) for name, call in _CALLS.items()}
RELEASED = [
    "qwen3.5-35b-a3b",
    "qwen3.6-35b-a3b-nvfp4",
    "qwen3-0.6b",
    "glm-5.3-flash",
    "llama-3.1-8b",
    "llama-3.2",
]
FORMATS = [*TEMPLATES, "kimi", *RELEASED]
MARKERS = (  # noqa: SIM905
    "<|text|> <arg_key> </arg_key> <arg_value> </arg_value> [TOOL_CALLS] [ARGS] [CALL_ID] <|python_tag|> "
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> "
    "<|tool_call_argument_begin|> <|im_start|> <|im_end|> <|user|> <|assistant|> <|observation|> "
    "<|eot_id|> <|start_header_id|> <|end_header_id|>"
).split()
_PHRASES = "\n</parameter>", "</parameter>\n", "\n<parameter=a>\n", "\n</function>\n", "null", "12"
_ENDS = "<|end|>", "<|im_end|>", "<|user|>", "<|observation|>", "<|eot_id|>", "<|end_of_msg|>"


def write_format(folder, name, kind="byte-level"):
    if name == "kimi":
        return write_tokenizer(folder, kind, None, ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"])
    template = TEMPLATES.get(name) or (released(name) / "chat_template.jinja").read_text()
    return write_tokenizer(folder, kind, template, MARKERS)


class Chat:
    """Runs a format's grammar and parser without a model."""

    def __init__(self, folder, name):
        self.name, self.tokenizer = name, hla_jax.load_tokenizer(folder)
        self.reader = PromptReader(name, self.tokenizer, None, self.tokenizer.vocab_size + 3, 10**6, 10**6)
        self.stop_ids = [number for end, number in self.tokenizer.special_ids.items() if end in _ENDS]
        pieces = [self.tokenizer.vocabulary.token_bytes(n, False) for n in range(self.reader.vocab_size)]
        # Tokens that end something come often, so that a walk ends too.
        is_ending = np.array([len(piece) == 1 and piece in b'"]}<[\n,' for piece in pieces])
        is_ending[list(self.tokenizer.special_ids.values())] = True
        self._weights = np.where(is_ending, len(pieces) / 10, 1.0)
        self._phrases = [self.tokenizer.vocabulary.encode([each], continues=True) for each in _PHRASES]

    def prompt(self, tools=None, thinking=False, **options):
        return self.reader.read_chat([USER], tools, thinking, **options)

    def written(self, calls, tools):
        """The tokens of a turn with these (name, arguments), as the format writes it into a later prompt."""
        listed = [
            {"id": f"c{nth}", "function": {"name": n, "arguments": a}} for nth, (n, a) in enumerate(calls)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": listed}
        ids, start = (self.tokenizer.encode_chat(m, tools, False) for m in ([USER, turn, USER], [USER]))
        first = next(
            at for at, (one, other) in enumerate(zip(ids, [*start, None], strict=False)) if one != other
        )
        return ids[first : next(at for at in range(first, len(ids)) if ids[at] in self.stop_ids)]

    def read(self, made, tools=None, thinking=False, stop=(), cut=False, **options):
        reply = self.prompt(tools, thinking, **options).new_reply(stop)
        for token in self.tokens(made):
            reply.add(token)
        reply.finish(cut)
        return reply

    def tokens(self, made):
        return self.tokenizer.encode(made, allow_special=True) if isinstance(made, str) else made

    def allows(self, prompt, made):
        """Whether the prompt's grammar takes this as a whole reply."""
        constraint = Constraint(prompt.grammar, self.stop_ids)
        for token in [*self.tokens(made), self.stop_ids[0]]:
            if not self._allowed(constraint)[token]:
                return False
            constraint.add(token)
        return True

    def walk(self, prompt, rng):
        """Parses a reply of random tokens that the grammar allows."""
        constraint, reply = Constraint(prompt.grammar, self.stop_ids), prompt.new_reply(())
        due = []
        for _ in range(3000):
            allowed = self._allowed(constraint)
            if not due or not allowed[due[0]]:
                totals = np.cumsum(self._weights * allowed)
                due = [int(np.searchsorted(totals, rng.random() * totals[-1], "right"))]
                due += rng.choice(self._phrases) * (rng.random() < 0.3)
            if (token := due.pop(0)) in self.stop_ids:
                reply.finish()
                return reply
            constraint.add(token)
            reply.add(token)
        raise AssertionError(f"no end to {''.join(delta.text for delta in reply.deltas)[:200]!r}")

    def _allowed(self, constraint):
        return np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")[: len(self._weights)]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def calls_of(reply):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls
    ]
