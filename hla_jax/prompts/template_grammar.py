"""The grammar of a whole reply to a templated prompt."""

from hla_jax.prompts.calls.call_format import CallFormat
from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.constraints import Reasoning
from hla_jax.prompts.lark import ANY_TEXT, Lark, either
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.prompts.template_reply import CALL_MARKERS, END_THINK, THINK
from hla_jax.prompts.vocabulary import Vocabulary

_NO_BARE_CALL = r"/[\s;]*([^\s;{](?s:.*))?/"


def reply_grammar(
    vocabulary: Vocabulary,
    choice: ToolChoice,
    call_format: CallFormat,
    output: OutputFormat,
    is_reasoning: bool,
    may_open_reasoning: bool,
) -> tuple[str, Reasoning]:
    """Returns the Lark grammar of the permitted replies, and the reasoning that it leaves free."""
    lark, markers = Lark(vocabulary.markers), vocabulary.markers
    tools = choice.signatures()
    calls = lark.rule(call_format.rule(lark, tools, choice.parallel)) if tools else None
    answer = output.rule(lark) if output.given else None
    if choice.must_call:
        body = lark.rule(f"{calls}")
    elif answer or call_format.is_bare:
        body = lark.rule(either(filter(None, [answer or _NO_BARE_CALL, calls])))
    else:
        body = lark.rule(f"{ANY_TEXT} {calls}?")
    # The parser drops the space with which such a vocabulary starts a text, so that one is not the answer's.
    at_start = f'" " {body}' + f" | {calls}" * bool(calls) if vocabulary.adds_space else body
    if END_THINK not in markers or THINK not in markers or not (is_reasoning or may_open_reasoning):
        return lark.definition(at_start), Reasoning()
    # A call ends the reasoning too, since models often leave out </think> before one.
    openers = (
        [name for name in (*call_format.section, call_format.opener) if name in markers][:1] if calls else []
    )
    endings = either([rf"{lark.tag(END_THINK)} /\n{{1,2}}/? {body}", *[f"{calls}"] * len(openers)])
    start = endings if is_reasoning else f"{lark.tag(THINK)} {endings} | {at_start}"
    enders = [markers[name] for name in (END_THINK, *openers)]
    # Any other call in the reasoning would be read without having been constrained.
    banned = [markers[name] for name in CALL_MARKERS if calls and name in markers and name not in openers]
    return lark.definition(start), Reasoning(is_reasoning, markers[THINK], enders, banned)
