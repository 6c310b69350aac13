"""The writer's prompts. A folder of the user's replaces those that it has."""

import re
from importlib.resources import files
from pathlib import Path

from treadle.errors import InputError
from treadle.tables.text_files import open_text

NAMES = ("generic", "directed", "apply", "paraphrase", "questions", "quiz")
_BLANK = re.compile(r"\{(subject|document|strategy)\}")
_MOST_CHARACTERS = 100_000


def load_prompts(folder: Path | None) -> dict[str, str]:
    own = files(__package__)
    prompts = {name: own.joinpath(f"{name}.txt").read_text(encoding="utf-8") for name in NAMES}
    if folder is not None:
        known = ", ".join(f"{name}.txt" for name in NAMES)
        if not (paths := sorted(folder.glob("[!.]*.txt"))):
            raise InputError(f"--prompts: {folder} is no folder with one of {known}.")
        for path in paths:
            if path.stem not in NAMES:
                raise InputError(f"{path} replaces no prompt. Name it one of {known}.")
            prompts[path.stem] = _read(path)
    return {name: text.strip() for name, text in prompts.items()}


def fill(prompt: str, **values: str) -> str:
    """In one pass, so that braces in a document stay as they are."""
    return _BLANK.sub(lambda blank: values[blank[1]], prompt)


def _read(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} is over the limit of {_MOST_CHARACTERS:,} characters.")
    needed = {"document", "strategy"} if path.stem == "apply" else {"document"}
    if set(_BLANK.findall(text)) - {"subject"} != needed:
        blanks = " and ".join(f"{{{name}}}" for name in sorted(needed))
        raise InputError(f"{path} must have {blanks}, and beside that only {{subject}}.")
    return text
