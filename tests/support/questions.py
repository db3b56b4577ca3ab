"""Files of questions, and scripted replies to them."""

import contextlib
import json
from unittest import mock

from support.scripted import saying


def write_questions(folder, rows):
    (path := folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def replying(llm, *texts):
    """Makes the model say these texts in turn, each to its end. Gives the prompts that it then gets."""
    tokenizer, engine, prompts = llm.tokenizer, llm.engine, []

    def noting(prepared, options, build=engine.generations):
        prompts.extend(tokenizer.decode(each.tokens.ids) for each in prepared)
        requests = build(prepared, options)
        for each in requests:  # takes its script now, since the scheduler may change their order
            each.sampling_metadata(each.prompt_tokens - 1)
        return requests

    scripts = ([*tokenizer.encode(text, allow_special=True), min(tokenizer.stop_ids)] for text in texts)
    with saying(*scripts), mock.patch.object(engine, "generations", noting):
        yield prompts
