"""What counts as a right reply, and how samples are summed up. No model runs here."""

import itertools
import random
from decimal import Decimal
from fractions import Fraction

import pytest

import hla_jax
from hla_jax.evaluation.scoring import matching
from hla_jax.evaluation.scoring.choices import Choices, continuations, right_choices, with_lettered_choices
from hla_jax.evaluation.scoring.extraction import final_letter, marked_answer
from hla_jax.evaluation.scoring.matching import TEXT_MATCHES, matches_text, ruler_score
from hla_jax.evaluation.scoring.numerals import Tolerance, as_number
from hla_jax.evaluation.scoring.rules import Rule
from hla_jax.evaluation.scoring.samples import majority, pass_at_k

ALL = "contains starts exact"
NOT_FOUR = (
    "48",
    "4.5",
    "0.4",
    "-4",
    "1,4",
    "3/4",
    ".4",
    "\N{MINUS SIGN}4",
    "\N{SUPERSCRIPT FOUR}",
    "",
    "4.0.1",
)


@pytest.mark.parametrize(
    ("output", "answer", "matches"),
    [
        (" Paris.", "paris", ALL),
        ("Paris, of course", "Paris", "contains starts"),
        ("It is  New\nYork", "new york", "contains"),
        ("答案是北京。", "北京", "contains"),
        ("Parisian", "Paris", ""),
        ("", ".", ""),
        *((output, answer, "") for output in NOT_FOUR for answer in ("4", "4.00")),
        *(("417", answer, ALL) for answer in ("417.0", "417.00", "4.17E+02", "+417", "417,0", "$417")),
        *((output, "417", ALL) for output in ("417.0", "417.00.", "**417**", "0417")),
        ("It is 417, I think", "417.0", "contains"),
        ("答案是417。", "417.0", "contains"),
        ("1,000,000", "1000000.0", ALL),
        ("1000", "1,000", ALL),
        ("0.00001", "1e-05", ALL),
        ("\N{MINUS SIGN}3 degrees", "-3.0", "contains starts"),
        ("3", "-3.0", ""),
        ("2.50", "2.5", ALL),
        (".5", "0.50", ALL),
        ("50 %", "50.0%", ALL),
        ("50", "50.0%", ""),
        ("1.1", "1.10", ""),
        ("Python 3.10", "3.1", ""),
        ("Python 3.10", "3.10", "contains"),
        ("$1.10", "1.1", ALL),
        ("0.2", "0.20", ALL),
        ("(3,0)", "3", ""),
        ("52", "052", ""),
        ("at 10:05 on 2024-05-01", "5", ""),
        ("9007199254740992", "9007199254740993.0", ""),
        ("9" * 5000, "1.0", ""),
    ],
    ids=lambda value: value[:20],
)
def test_what_counts_as_right(output, answer, matches):
    assert [match for match in TEXT_MATCHES if matches_text(output, answer, match)] == matches.split()


def test_a_number_is_read_however_python_writes_it():
    draw = random.Random(0)
    for _ in range(200):
        value = Decimal(draw.randint(-(10**9), 10**9)).scaleb(draw.randint(-12, 3))
        for text in (f"{value:f}", f"{value:,f}", f"{value:.12E}", repr(float(value))):
            assert as_number(text) == Fraction(value), text


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"So \boxed{1} or rather \boxed{\frac{1}{2}}. Done", r"\frac{1}{2}"),
        (r"The answer is $\boxed{\text{Paris}}$", "Paris"),
        (r"The answer is 3, so \boxed{4", r"3, so \boxed{4"),
        ("#### Step 1\n2 + 2 = 4\n#### 4\n\nQuestion: more", "4"),
        ("#### Step 1\nWe add.", None),
        ("The answer is 3. No.\n**Final Answer:** 4\nI hope that helps", "4"),
        ("### Answer\n\n$$\n12\n$$", "12"),
        ("<answer>\n7\n</answer>", "7"),
        ("<|begin_of_box|>B<|end_of_box|>", "B"),
        ("答案是 42", "42"),
        (r"So $\boxed 2$.", "2"),
        ("The answer is not known", None),
        ("The answer is as follows:\n\nParis", "Paris"),
        ("A is wrong. The correct option is B", "B"),
    ],
)
def test_the_marked_answer(reply, answer):
    assert marked_answer(reply) == answer


@pytest.mark.parametrize(
    ("reply", "answer", "tolerance", "score"),
    [
        ("3 apples and 2 more make 5.", "5.0", 0, 1),
        ("5 apples less 2 make 3.", "5", 0, 0),
        ("The answer is 5, since 2 + 3 is not 6", "5", 0, 1),
        ("The answer is 2 + 3 = 5.", "5", 0, 1),
        (" 417\ndog=052", "417", 0, 1),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75", 0, 1),
        (r"\boxed{\$1{,}250}", "1250", 0, 1),
        (r"It is $1.5 \times 10^{3}$", "1500", 0, 1),
        ("From 3-5", "5", 0, 1),
        ("1.1", "1.10", 0, 1),
        ("17", "017", 0, 1),
        ("0.4", "0.3", 0.1, 1),  # in floating point, the difference is above 0.1
        ("0.41", "0.3", 0.1, 0),
        ("-101", "-100", "1%", 1),
        ("99", "98.01", "1%", 0),
        ("1/0", "0.5", 0, 0),
        ("no idea", "0", 1, 0),
        *((rf"\boxed{{{text}}}", "2", 0, 0) for text in (r"2\sqrt{3}", r"\frac{\pi}{2}", "2^{10}", "2, 3")),
        *((f"The answer is {text}", "2", 0, 0) for text in ("2 or 3", "2 + 3", "2 1/2")),
        *((rf"\boxed{{{text}}}", "2", 0, 1) for text in (r"2^\circ", r"2\text{ m}^2", "x = 2")),
        (r"\boxed{2\frac{1}{2}}", "2.5", 0, 1),
    ],
)
def test_numbers(reply, answer, tolerance, score):
    assert Rule("number", [answer], False, "auto", Tolerance.read(tolerance)).judge(reply).score == score


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        (r"\boxed{(3,\dfrac\pi{2})}", r"\left( 3, \frac\pi2 \right)", 1),
        (r"The answer is $2\sqrt3$, as $x^2 = 12$.", r"2\sqrt{3}", 1),
        (r"From $x^2 = 12$ we get \(x = 2 \sqrt{3}\).", r"2\sqrt{3}", 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{90}", r"90^\circ", 1),
        (r"\boxed{15}", r"15\mbox{ cm}^2", 1),
        (r"\boxed{5}", "x=5", 1),
        (r"\boxed{\text{east}}", r"\text{East}", 1),
        ("The answer is 72 dollars (since $x = 36$).", "72", 1),
        ("So she has 1,250 left.", r"\$1,\!250", 1),
        *(
            (rf"\boxed{{{text}}}", "2", 0)
            for text in (r"2\sqrt{3}", r"\frac{2}{3}", "2x", "2 + i", "(2,0)", "")
        ),
        (r"\boxed{\frac{1}{23}}", r"\frac{12}{3}", 0),
        (r"\boxed{[0, 1)}", "[0,1]", 0),
    ],
)
def test_formulas(reply, answer, score):
    assert Rule("math", [answer], extract="auto").judge(reply).score == score


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("It is Vitamin C.", "A"),
        ("E. coli", "B"),
        ("That is not true", "D"),
        ("It is true at 5 \N{DEGREE SIGN}E", "C"),
        ("A. Vitamin C\nB. E. coli\nC. True", None),
    ],
)
def test_a_choices_own_words_are_no_letter(text, letter):
    assert final_letter(text, "ABCDE", ["Vitamin C", "E. coli", "True", "Not true", "Other"]) == letter


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        *((text, "B") for text in (" B", "b", "(b)", "**B**", "B. A dog", "B) not C", "Option B", "a dog.")),
        *(
            (text, "B")
            for text in ("I think B is right", "A friend says B", "It is a dog", "B because A is not")
        ),
        ("B, as A is wrong", "B"),
        ("A, B", None),
        ("A", "A"),
        ("A is right", "A"),
        *((text, None) for text in ("A bird", "A or B", "(A) or (B)", "E", "a cat or a dog", "Bad", "D.C.")),
    ],
)
def test_the_letter_of_a_reply(text, letter):
    assert final_letter(text, "ABCD", ["a cat", "a dog", "a cow", "a hen"]) == letter


@pytest.mark.parametrize(
    ("match", "answers", "reply", "any_of", "all_of"),
    [
        ("contains", ["red", "blue"], "Blue and red", 1, 1),
        ("contains", ["red", "blue"], "Blue and reddish", 1, 0),
        ("number", ["2", "-3"], "x = -3 or x = 2.0", 1, 1),
        ("number", ["2", "-3"], "x = 3 or x = 2", 1, 0),
        ("regex", [r"^\d+$", "7"], " 17\n", 1, 1),
        ("regex", ["colou?r", "Red"], "color red", 1, 0),
        ("letter", ["A", "C"], "A and C", 0, 1),
        ("letter", ["A", "C"], "A, B, C", 0, 0),
        ("letter", ["A", "C"], "CA", 0, 1),
        ("ruler", ["12", "AB", "x"], "123 ab", 1, 2 / 3),
    ],
)
def test_any_and_all_of_the_answers(match, answers, reply, any_of, all_of):
    rules = (Rule(match, answers, needs_all) for needs_all in (False, True))
    assert [rule.judge(reply).score for rule in rules] == [any_of, all_of]


@pytest.mark.parametrize(("match", "first", "last"), [("letter", "B", "C"), ("number", "2", "3")])
@pytest.mark.parametrize(
    "form", [" {}.\nAnd now?\nAnswer: {}", " So it is {}.\n\nQuestion: And now?\nAnswer: {}"]
)
def test_a_continuations_further_questions_are_not_read(match, first, last, form):
    reply = form.format(first, last)
    rules = (Rule(match, [first], extract="auto", is_continuation=x) for x in (True, False))
    assert [rule.judge(reply).answer for rule in rules] == [first, last]


def test_ruler_takes_substrings_and_no_other_spelling():
    assert ruler_score("1234567 New\tYork 4.0", ["345", "new york", "4.00", "NEW"]) == 0.5


def test_a_users_pattern_takes_its_last_match_and_cannot_hang(monkeypatch):
    rule = Rule("exact", ["b"], extract=r"<(\w)>|\[(\w)\]")
    assert [rule.judge(reply) for reply in ("<a> [b]", "[b] <a>", "b")] == [(1, "b"), (0, "a"), (0, None)]
    monkeypatch.setattr(matching, "PATTERN_SECONDS", 0.01)
    with pytest.raises(hla_jax.ConfigError, match="took more than"):
        matching.search("(a|aa)+$", "a" * 99 + "b")
    for pattern in ("(", "((a{999}){999}){999}", "(" * 5000):
        with pytest.raises(hla_jax.ConfigError, match="not a valid regular expression"):
            matching.compiled(pattern)


def multiple_choice(choices, answers, labels=()):
    return [(Choices(tuple(choices), labels), [answer]) for answer in answers]


@pytest.mark.parametrize(
    ("choices", "answers", "answer_as", "places"),
    [
        ("xyz", ["b", "(C)"], None, [1, 2]),
        ("xyz", ["B. y", "(c) Z"], None, [1, 2]),
        ("xyz", ["Y", "z"], None, [1, 2]),
        ("xyz", ["0", "2.0"], None, [0, 2]),
        ("xyz", ["1", "3"], None, [0, 2]),
        ("xyz", ["1", "2"], "index1", [0, 1]),
        ("271", ["7", "1.0"], None, [1, 2]),
        ("271", ["0", "1"], None, [0, 1]),
        ("271", ["1", "2"], "text", [2, 0]),
        (["US", "us"], ["us"], None, [1]),
    ],
)
def test_how_answers_name_choices(choices, answers, answer_as, places):
    assert right_choices(multiple_choice(choices, answers), answer_as, "f") == [[each] for each in places]


def test_answers_that_may_be_texts_or_indexes_are_refused(caplog):
    with pytest.raises(hla_jax.PromptError, match="as text or index0 or index1; give --answer-as"):
        right_choices(multiple_choice("271", ["1", "2"]), None, "f")
    assert right_choices(multiple_choice("271", ["1"], ("1", "2", "3")), None, "f") == [[0]]
    assert right_choices(multiple_choice("xyz", ["1"]), None, "f") == [[1]] and "index1" in caplog.text


def test_choices_are_listed_once_and_joined_as_text_goes_on():
    def listed(text):
        return with_lettered_choices(text, Choices(("x", "y")), needs_all=False, in_chat=False)

    assert listed("Which?\nAnswer:") == "Which?\nA. x\nB. y\nAnswer:"
    for text in ("Which?\nA. x\nB. y\nAnswer:", "(a) x or (b) y?", "A - x, B - y", "**A:**\nx\n**B:**\ny"):
        assert listed(text) == text
    joined = [continuations(context, ["x"]) for context in ("It is", "It is ", "Q:\n", "cat=", "是", "답은")]
    assert [f"{a}|{b}" for a, (b,) in joined] == [
        "It is| x",
        "It is| x",
        "Q:|\nx",
        "cat=|x",
        "是|x",
        "답은| x",
    ]


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for n in range(1, 9):
        for right, k in itertools.product(range(n + 1), range(1, n + 1)):
            subsets = list(itertools.combinations(range(n), k))
            counted = sum(min(subset) < right for subset in subsets) / len(subsets)
            assert pass_at_k(n, right, k) == pytest.approx(counted, abs=1e-15)
    assert pass_at_k(4096, 1, 1024) == pytest.approx(0.25, abs=1e-12)


def test_the_majority_is_blind_to_the_right_answer():
    replies = "No idea", r"\boxed{7}", "The answer is 5.0", "So 7.00", "5", "6"
    for answer in "567":
        votes = [Rule("number", [answer], extract="auto").judge(reply).answer for reply in replies]
        assert (votes, majority(votes)) == ([None, "7", "5", "7", "5", "6"], 1)
    assert (majority([None, None, "a"]), majority([None])) == (2, None)
