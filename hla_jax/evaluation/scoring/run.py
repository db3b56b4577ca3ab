"""One run over a user's file. The file and the options are checked before a model is needed."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hla_jax.errors import ConfigError, HlaError, PromptError
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.likelihoods import likelihoods
from hla_jax.evaluation.questions import read_questions, refuse_rows
from hla_jax.evaluation.reasoning import REASONING_TOKENS, opens_reasoning
from hla_jax.evaluation.replies import generate_replies
from hla_jax.evaluation.reports.answers import AnswersReport
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.evaluation.scoring.cases import Case, make_cases
from hla_jax.evaluation.scoring.extraction import marked_answer
from hla_jax.evaluation.scoring.options import AnswerOptions, option
from hla_jax.evaluation.scoring.prompts import choice_tokens, prompt_key, reply_prompt
from hla_jax.evaluation.scoring.rows import choice_row, question_row, sample_row, summed_up
from hla_jax.evaluation.scoring.rules import AUTOMATIC, Rule
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PreparedPrompt, PromptReader

_REPLY_TOKENS, _RULER_TOKENS, _CHOICE_BATCH = 64, 128, 32
_log = logging.getLogger("hla_jax")


class AnswersRun:
    """It takes the options of `evaluation.answers`, and may run on several models."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._path, self._options = os.fspath(path), AnswerOptions(**options)
        given = self._options
        questions = read_questions(path, columns=given.columns, encoding=given.encoding, sheet=given.sheet)
        self._cases = make_cases(questions, given, self._path)

    def check(self, reader: PromptReader) -> tuple[list[str], int]:
        """Checks that every question suits the model. Returns their keys, and the limit of a reply."""
        tokenizer, options = reader.require_tokenizer("an evaluation"), self._options
        keys, problems, reasons = [], [], bool(options.thinking)
        if options.chat or any(case.question.messages for case in self._cases):
            # Without a chat format, every row would be blamed.
            reader.read_chat([{"role": "user", "content": "?"}], thinking=options.thinking)
        for case in self._cases:
            try:
                if case.rule.match == "likelihood":
                    context, choices = choice_tokens(reader, case, options)
                    keys.append(digest([prompt_key(tokenizer, context), choices]))
                else:
                    tokens = reply_prompt(reader, case, options).tokens
                    keys.append(prompt_key(tokenizer, tokens))
                    reasons = reasons or opens_reasoning(tokenizer, tokens.ids)
            except HlaError as error:
                problems.append((case.question.line, str(error)))
        refuse_rows(self._path, problems, self._cases[0].question.unit)
        usual = _RULER_TOKENS if self._cases[0].question.layout == "ruler" else _REPLY_TOKENS
        return keys, int(options.max_new_tokens or (REASONING_TOKENS if reasons else usual))

    def run(self, llm: LLM, output: Output = None) -> Evaluation:
        (keys, limit), options = self.check(llm.engine.prompts), self._options
        settings = {"kind": "answers", **options.reply_settings, "max_new_tokens": limit}
        questions = [question_row(case, options.groups) for case in self._cases]
        # A result depends on its prompt alone, so only the new rows of an edited file are run.
        with Journal(output, llm, settings) as journal:
            cases = dict(zip(keys, self._cases, strict=True))
            compared = {key: case for key, case in cases.items() if case.rule.match == "likelihood"}
            asked = {key: case for key, case in cases.items() if key not in compared}
            results = self._compare(llm, journal, compared) | self._ask(llm, journal, asked, limit)
            verdicts, samples = self._judge(keys, results)
            rows = [question | verdict for question, verdict in zip(questions, verdicts, strict=True)]
            matches = sorted({case.rule.match for case in self._cases})
            journal.settings |= {"file": self._path, "match": ",".join(matches), **options.scoring_settings}
            scores = AnswersReport({}, rows, journal.settings, []).scores()
            metrics = {name: each.value for name, each in scores.items()} | _counts(rows, samples)
            return finished(journal, metrics, rows, samples if options.n > 1 else ())

    def _compare(self, llm: LLM, journal: Journal, cases: dict[str, Case]) -> dict[str, Row]:
        def compute(batch: list[Case]) -> list[Row]:
            read = [choice_tokens(llm.engine.prompts, case, self._options) for case in batch]
            scores = iter(
                likelihoods(llm, [(context, each) for context, choices in read for each in choices])
            )
            return [{"log_likelihoods": [next(scores)[0] for _ in choices]} for _, choices in read]

        return dict(zip(cases, journal.results(cases, compute, _CHOICE_BATCH), strict=True)) if cases else {}

    def _ask(self, llm: LLM, journal: Journal, cases: dict[str, Case], limit: int) -> dict[str, Row]:
        options = self._options

        def prompts(missing: dict[str, Case]) -> Iterator[tuple[str, PreparedPrompt, int]]:
            last = None
            for key, case in missing.items():
                if case is not last:
                    last, prompt = case, reply_prompt(llm.engine.prompts, case, options)
                # A hash, since consecutive seeds would give two runs or two questions the same draws.
                yield key, prompt, int(digest([int(options.seed or 0), key]), 16)

        def compute(missing: dict[str, Case]) -> Iterator[dict[str, Row]]:
            return generate_replies(llm, prompts(missing), {"max_new_tokens": limit, **options.sampling})

        samples = {each: case for key, case in cases.items() for each in self._sample_keys(key)}
        return dict(zip(samples, journal.stream(samples, compute), strict=True)) if cases else {}

    def _sample_keys(self, key: str) -> list[str]:
        return [f"{key}/{nth}" for nth in range(self._options.n)] if self._options.temperature else [key]

    def _judge(self, keys: Sequence[str], results: dict[str, Row]) -> tuple[list[Row], list[Row]]:
        """Returns a verdict for each question, and a row for each reply."""
        verdicts, samples, versions, unfinished = [], list[Row](), [], 0
        for key, case in zip(keys, self._cases, strict=True):
            rule, line = case.rule, case.question.line
            if rule.match == "likelihood":
                verdicts.append(choice_row(case, results[key]["log_likelihoods"]))
                continue
            try:
                own = [sample_row(case, results[each]) for each in self._sample_keys(key)]
            except ConfigError as error:
                raise PromptError(f"{self._path}, {case.question.unit} {line}: {error}") from None
            verdicts.append(summed_up(own))
            samples += ({"line": line, "sample": nth} | each for nth, each in enumerate(own))
            wrong = [each for each in own if not each["correct"]]
            versions += [line for each in wrong if rule.may_be_right_as_number(each["output"])]
            unfinished += sum(_may_have_gone_on_to_answer(each, rule) for each in wrong)
        if versions:
            _log.warning(
                "Replies that differ from the answer as 1.10 does from 1.1 count as wrong, since they may be "
                "versions: %d, first on line %d. With --match number they are right.",
                len(versions),
                versions[0],
            )
        if unfinished:
            advice = f"Raise {option('max_new_tokens')}"
            _log.warning(
                "Replies that were cut before their answer count as wrong: %d. %s.", unfinished, advice
            )
        return verdicts, samples


def _may_have_gone_on_to_answer(sample: Row, rule: Rule) -> bool:
    """Whether the length limit ended a reply in its reasoning, or before a final answer that was awaited."""
    if not sample.get("cut"):
        return False
    is_reasoning = "reasoning" in sample and not sample["output"].strip()
    awaits_final_answer = rule.extract == AUTOMATIC and not rule.is_continuation
    return is_reasoning or (awaits_final_answer and marked_answer(sample["output"]) is None)


def _counts(rows: Sequence[Row], samples: Sequence[Row]) -> dict[str, float]:
    counts: dict[str, float] = {"rows": len(rows)}
    if samples and all("cut" in each for each in samples):
        counts["cut"] = sum(each["cut"] for each in samples)
    if unanswered := sum(each["extracted"] is None for each in samples):
        counts["unanswered"] = unanswered
    return counts
