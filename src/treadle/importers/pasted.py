"""Taking off what chats, wikis and web pages put around a file."""

import re
import textwrap

_FENCE = re.compile(r"[ \t]*(```+|~~~+)[ \t]*[\w+-]*[ \t]*")
_RULE = re.compile(r"\|[ :|-]*---[ :|-]*")
_INVISIBLE = str.maketrans("", "", "\u200b\ufeff")
_HARD_SPACE = re.compile(r"\xa0(?:(?!\w)|(?<!\w.))")  # Between letters, it is part of a name.
_CURLY_QUOTES = str.maketrans("“”", '""')


def unwrap(text: str) -> str:
    """`text` without a fence, table bars or JSON's `//` lines. Lines keep their numbers."""
    text = text.translate(_INVISIBLE).replace("\r\n", "\n").replace("\r", "\n")
    text = _HARD_SPACE.sub(" ", text)
    if '"' not in text and re.search(r"[”“]:|: [”“]", text):
        text = text.translate(_CURLY_QUOTES)
    lines = _without_bars(_inside_fence(_without_bars(text.split("\n"))))
    code = ["" if line.lstrip().startswith("//") else line for line in lines]
    is_json = "".join(code).lstrip().startswith(("{", "["))
    return textwrap.dedent("\n".join(code if is_json else lines))


def _without_bars(lines: list[str]) -> list[str]:
    rows = [line.strip() for line in lines]
    if not all(row.startswith("|") for row in rows if row):
        return lines
    if len(filled := [row for row in rows if row]) == 1:
        # The table has lost its line breaks too, and two bars stand where each was.
        rows = [f"|{cell}" for cell in re.split(r"\| \|", filled[0][1:])]
    cells = ("" if _RULE.fullmatch(row) else row[1:].rstrip("| ") for row in rows)
    return [cell.removeprefix(" ").replace("\\|", "|") for cell in cells]


def _inside_fence(lines: list[str]) -> list[str]:
    fences = [number for number, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if len(fences) == 1 and not any(line.strip() for line in lines[fences[0] + 1 :]):
        return lines[: fences[0]]
    if len(fences) > 2:
        raise ValueError(f"line {fences[2] + 1} starts a second block of code. Keep one")
    if fences:
        start, end, *_ = *fences, len(lines)
        return [""] * (start + 1) + lines[start + 1 : end]
    filled = [line.strip() for line in lines if line.strip()]
    if len(filled) == 1 and filled[0].startswith("```"):
        return [re.sub(r"^```+(json|ya?ml)?", "", filled[0], flags=re.IGNORECASE).rstrip("`")]
    return lines
