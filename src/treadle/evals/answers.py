"""Finding the answer in a reply, and judging it against the right ones."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Sequence
from itertools import pairwise

Judge = Callable[[str, Sequence[str]], dict[str, float]]
"""From a reply and the right answers to each metric."""

_ARTICLES = ("a", "an", "the")
_THOUGHT_STARTS = ("<think>", "[THINK]")
_THOUGHT_ENDS = re.compile(r"</think>|\[/THINK\]")
# Each finds a marked answer. In Markdown #### is a heading, so words after it must end the text.
_MARKED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"<answer>((?s:.*?))</answer>",
        r"(?<!#)####[ \t]*([^#\n]+$|[-$\d.,]*\d(?=[ \t]*\n))",
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
        r"(?:^|\n|[.!,] )\W{0,3}(?:so |thus |therefore )?(?:the )?(?:final |correct )?"
        r"answer(?: is\b:?|\**:)\s*(\S.*)$",
    )
]
_CURRENCY = re.compile(r"[$¢-¥֏؋৳฿៛\u20a0-\u20c0]")
_NUMBER = re.compile(
    rf"(?:{_CURRENCY.pattern} ?)?(?P<sign>(?<![\w)%-])-{_CURRENCY.pattern}?)?"
    r"(?P<letters>(?<![a-z])[a-z]+)?"
    r"(?P<digits>(?:(?<![\w.)])\.)?\d+(?:[.,/:^-]\d+|\^-\d+)*)(?P<percent> ?%)?"
    rf"(?: ?{_CURRENCY.pattern}(?! ?\d))?"
)
_DECIMAL = re.compile(r"([1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.(\d+))?")
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # 1.000 is a thousand in much of the world.
# Symbols that change a meaning, and the characters of scripts that write no spaces.
_STANDS_ALONE = re.compile(r"[+<=>^%\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|(?<=\w)#")
_SAME_CHARACTERS = str.maketrans("\u2212\u2010\u2013\u2044\u0131", "---/i")
_GSM8K_ANSWER = re.compile(r"#### (-?[0-9.,]+)")


def split_thought(reply: str, prompt: str = "") -> tuple[str, str | None]:
    """A reply's reasoning, and what follows it: None if the reasoning has not ended.

    Some chat templates open the reasoning themselves, at the end of `prompt`.
    """
    if ends := list(_THOUGHT_ENDS.finditer(reply)):
        return reply[: ends[-1].end()], reply[ends[-1].end() :].lstrip()
    if prompt.rstrip().endswith(_THOUGHT_STARTS) or reply.lstrip().startswith(_THOUGHT_STARTS):
        return reply, None
    return "", reply


def final_answer(text: str) -> str:
    """What a text marks as its answer, else all that follows its reasoning."""
    text = (split_thought(text)[1] or "").strip()
    while marked := next(filter(None, (pattern.findall(text) for pattern in _MARKED)), None):
        text = marked[-1].strip()
    return text


def answer_words(text: str, endings: Container[tuple[str, ...]] = ()) -> list[str]:
    """A text's words, without case, punctuation and articles.

    A number is one word, with its sign and its marks. Its currency symbol comes first.
    """
    folded = _folded(text)
    words, position = [], 0
    for number in _NUMBER.finditer(folded):
        currency = "".join(_CURRENCY.findall(number[0])[:1])
        words += [*_plain_words(folded[position : number.start()]), currency + _spelled(number)]
        position = number.end()
    words += _plain_words(folded[position:])
    # In "vitamin A" it is no article: at the end, or where a right answer ends in those two words.
    pairs = pairwise(["", *words[:-1]])
    kept = [word for last, word in pairs if word not in _ARTICLES or (last, word) in endings]
    return kept + words[-1:] or folded.split()


def squad_words(text: str) -> list[str]:
    """A text's words as SQuAD and its successors have them: even numbers lose their punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    words = "".join(c for c in folded if not _is_punctuation(c)).split()
    return [word for word in words if word not in _ARTICLES] or words or folded.split()


def judge_final_answer(reply: str, answers: Sequence[str]) -> dict[str, float]:
    rights = [answer_words(final_answer(answer)) for answer in answers]
    whole = answer_words(reply, endings={tuple(right[-2:]) for right in rights})
    final = answer_words(final_answer(reply))
    scores = []
    for right in rights:
        plain = [_without_currency(words, right) for words in (final, whole, right)]
        scores.append(_compare(*plain))
    return _best(scores)


def judge_as_squad(reply: str, answers: Sequence[str]) -> dict[str, float]:
    words = squad_words(reply)
    return _best([_compare(words, words, squad_words(answer)) for answer in answers])


def judge_gsm8k(reply: str, answers: Sequence[str]) -> dict[str, float]:
    """The last number of the final answer, and strictly, as published, the first after `####`."""
    right = final_answer(answers[0])
    marked = _GSM8K_ANSWER.search(reply)
    return {
        "exact_match": int(last_number(final_answer(reply)) == last_number(right)),
        "exact_match_strict": int(marked is not None and _bare(marked[1]) == _bare(right)),
        "contains": int(last_number(right) in _numbers(reply)),
    }


def last_number(text: str) -> str | None:
    return next(reversed(_numbers(text)), None)


def _numbers(text: str) -> list[str]:
    """A text's numbers, without percent signs: GSM8K's answers leave the unit out."""
    found = _NUMBER.finditer(_folded(text))
    return [_spelled(number).removesuffix("%") for number in found if not number["letters"]]


def _bare(number: str) -> str:
    return number.replace(",", "").removesuffix(".")


def _best(scores: list[dict[str, float]]) -> dict[str, float]:
    """Each metric against the right answer that suits it best."""
    return {metric: max(one[metric] for one in scores) for metric in scores[0]}


def _compare(final: list[str], whole: list[str], right: list[str]) -> dict[str, float]:
    spans = (whole[start : start + len(right)] for start in range(len(whole)))
    return {
        "exact_match": int(bool(final) and final == right),
        "contains": int(bool(final and right) and (final == right or right in spans)),
        "f1": 2 * (Counter(final) & Counter(right)).total() / max(1, len(final) + len(right)),
    }


def _without_currency(words: list[str], right: list[str]) -> list[str]:
    """A currency symbol stays only on an amount that `right` gives in another currency."""
    amounts = {word[1:] for word in right if _CURRENCY.match(word)}
    wrong = {word for word in words if word[1:] in amounts and word not in right}
    return [w[1:] if len(w) > 1 and _CURRENCY.match(w) and w not in wrong else w for w in words]


def _folded(text: str) -> str:
    # NFKC alone would turn 3² into 32, and 3½ into 31/2.
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    text = re.sub(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}", r"\1/\2", text)
    text = re.sub(r"\\text\b|\\(?=[%$])|(?<=\d)(?:\{,\}|\\,|[\u00a0\u202f])(?=\d{3})", "", text)
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.translate(_SAME_CHARACTERS).replace("i\u0307", "i")


def _spelled(number: re.Match[str]) -> str:
    """One spelling for 1,000.50 and 1000.5."""
    digits = number["digits"]
    decimal = _DECIMAL.fullmatch(digits)
    if decimal and not number["letters"] and not _MAY_BE_THOUSANDS.fullmatch(digits):
        whole, fraction = decimal[1].replace(",", "") or "0", (decimal[2] or "").rstrip("0")
        digits = f"{whole}.{fraction}" if fraction else whole
    sign, percent = "-" if number["sign"] else "", "%" if number["percent"] else ""
    return f"{sign}{number['letters'] or ''}{digits}{percent}"


def _plain_words(text: str) -> list[str]:
    joined = re.sub(r"(?<=\w)[.-](?=\w)", "", text)  # U.S. is US, and e-mail is email.
    spaced = (
        f" {c} " if _STANDS_ALONE.match(joined, at) else " " if _is_punctuation(c) else c
        for at, c in enumerate(joined)
    )
    return "".join(spaced).split()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"
