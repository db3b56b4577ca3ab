"""Random filler text in several styles: prose, code, tables, digits and noise."""

import random
import string
from collections.abc import Callable

_WORDS = """
the of and to a in is that it was for on are as with his they at be this from have or by one had not but
what all were when we there can an your which their said if do will each about how up out them then she many
some so these would other into has more her two like him see time could no make than first been its who now
people my made over did down only way find use may water long little very after words called just where most
know get through back much before go good new write our used me man too any day same right look think also
around another came come work three must because does part even place well such here take why things help put
years different away again off went old number great tell men say small every found still between name should
home big give air line set own under read last never us left end along while might next sound below saw
river garden letter window market winter doctor engine island answer question section license chapter value
key keys pass passes passed passage password monkey code secret remember shape colour image picture
""".split()  # noqa: SIM905 (a list would take a line for each)
_SCRIPTS = (0xC0, 0x17F), (0x391, 0x3C9), (0x410, 0x44F), (0x2010, 0x2030), (0x3041, 0x30FF), (0x4E00, 0x9FFF)


def _syllable(rng: random.Random) -> str:
    start = rng.choice([*"bcdfghjklmnprstvwy", "th", "sh", "ch", "st", "pr", "tr", "qu", ""])
    return start + rng.choice([*"aeiouaei", "ea", "ou", "io"]) + rng.choice([*"nrstlmdx", "ss", "ng", "", ""])


def word(rng: random.Random) -> str:
    if rng.random() < 0.7:
        return rng.choice(_WORDS)
    return "".join(_syllable(rng) for _ in range(rng.randint(1, 3)))


def digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))


def _number(rng: random.Random) -> str:
    whole = digits(rng, rng.choice([1, 2, 2, 3, 4, 5, 5, 5, 6, 8]))
    forms = f"{whole}.{digits(rng, 2)}", f"-{whole}", f"{whole}%", f"${whole}", f"0x{rng.getrandbits(24):x}"
    return rng.choice([whole] * 10 + [*forms, f"20{digits(rng, 2)}-{digits(rng, 2)}-{digits(rng, 2)}"])


def sentence(rng: random.Random) -> str:
    words = [_number(rng) if rng.random() < 0.04 else word(rng) for _ in range(rng.randint(3, 16))]
    text = " ".join(each + rng.choice([","] + [""] * 11) for each in words).rstrip(",")
    return text[0].upper() + text[1:] + rng.choice("......?!") + rng.choice([" "] * 6 + ["\n", "\n\n"])


def _styled(rng: random.Random) -> str:
    case = rng.choice(["upper", "title", "lower", "strip"])
    text = getattr(sentence(rng).strip(), case)()
    form = rng.choice(['"{}" ', "({}) ", "# {}\n", "- {}\n", "<p>{}</p>\n", "    {}\r\n", "**{}** "])
    return form.format(text)


def _code(rng: random.Random) -> str:
    names = [rng.choice(["_", "", "."]).join(word(rng) for _ in range(rng.randint(1, 2))) for _ in range(3)]
    forms = [
        *("def {0}({1}, {2}={3}):", "{0} = {1}({2}, {3})", "if {0} is {3}:", "return {0}[{3}] + {1}", "pass"),
        *("for {0} in {1}:", "import {0}", '"{0}": {3},', "int {0} = {3};", "while ({0} < {3}) {{", "}}"),
        *("// {0} {1} is {3}", "{0}: '{1}'", "self.{0} = {{'{1}': {3}}}", "/{0}/{1}?{2}={3}", "{0}={3}"),
    ]
    return rng.choice(["", "    ", "        ", "\t"]) + rng.choice(forms).format(*names, _number(rng)) + "\n"


def _table(rng: random.Random) -> str:
    gap, kinds = rng.choice([",", ";", "\t", " | ", "   "]), rng.choices([word, _number, _number], k=4)
    return "".join(gap.join(kind(rng) for kind in kinds) + "\n" for _ in range(rng.randint(1, 4)))


def _numbers(rng: random.Random) -> str:
    gap = rng.choice([" ", ", ", "", ". ", "\n"])
    return "".join(_number(rng) + gap for _ in range(rng.randint(2, 12)))


def _noise(rng: random.Random) -> str:
    count, (low, high) = rng.randint(2, 24), rng.choice(_SCRIPTS)
    other_script = "".join(chr(rng.randint(low, high)) for _ in range(count))
    repeated = rng.choice(string.printable[:95]) * 2 * count
    return rng.choice(["".join(rng.choices(string.printable[:97], k=count)), other_script, repeated]) + " "


STYLES: dict[str, Callable[[random.Random], str]] = {
    "prose": sentence,
    "styled": _styled,
    "code": _code,
    "table": _table,
    "digits": _numbers,
    "noise": _noise,
}


def filler(rng: random.Random, characters: int, style: str = "prose") -> str:
    pieces, size = [], 0
    while size < characters:
        pieces.append(STYLES[style](rng))
        size += len(pieces[-1])
    return "".join(pieces)[:characters]
