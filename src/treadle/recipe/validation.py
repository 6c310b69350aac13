"""Checking values against a section, with errors that name the key and the remedy."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from treadle.errors import RecipeError
from treadle.sections.marks import EDITION, Role

SectionT = TypeVar("SectionT", bound=BaseModel)
_MOST_PROBLEMS = 10


def validate(
    section: type[SectionT],
    values: Mapping[str, Any],
    *,
    folder: Path | None,
    origin: str,
    edition: int = EDITION,
) -> SectionT:
    """Build `section`. Paths are relative to `folder`, and each error starts with `origin`."""
    try:
        return section.model_validate(values, context={"folder": folder, "edition": edition})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        details = error.errors()
        for detail in details:
            if _is_other_choice(detail, details):
                continue
            key, message = _describe(section, detail)
            problems.setdefault(key, []).append(message)
        lines = [
            ": ".join(filter(None, (origin, key, ", or ".join(dict.fromkeys(messages)))))
            for key, messages in problems.items()
        ]
        raise RecipeError("\n".join(lines[:_MOST_PROBLEMS])) from None


def inner_section(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone or in a list or mapping."""
    if get_origin(annotation) is None and isinstance(annotation, type):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(inner_section, get_args(annotation))), None)


def dotted_keys(
    section: type[BaseModel], prefix: str = "", role: Role | None = None
) -> Iterator[str]:
    """Every key at or below a section, or those with `role`. NAME stands for a user's own name."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        if role is None or role in field.metadata:
            yield key
        if inner := inner_section(field.annotation):
            named = get_origin(field.annotation) is dict
            yield from dotted_keys(inner, f"{key}.NAME." if named else f"{key}.", role)


def _is_other_choice(detail: ErrorDetails, details: list[ErrorDetails]) -> bool:
    """Whether it only says that a section, whose own fault is named, is no word like `none`."""
    if detail["type"] != "literal_error" or not isinstance(detail["input"], Mapping):
        return False
    *key, member = detail["loc"]
    return str(member).startswith("literal[") and any(
        other is not detail and list(other["loc"][: len(key)]) == key for other in details
    )


def _describe(root: type[BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    parts, section = _follow(root, detail["loc"])
    if detail["type"] == "extra_forbidden":
        unknown = str(detail["loc"][-1])
        return ".".join([*parts, unknown]), f"unknown key. {_suggest(root, section, unknown)}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if detail["type"] == "missing":
        message = "this key is required"
    elif detail["type"] in ("model_type", "dict_type"):
        message = "should be a section of `key: value` lines"
    elif detail["type"] != "value_error":
        message += f" (got {str(detail['input'])[:60]})"
    elif isinstance(cause := detail.get("ctx", {}).get("error"), ValidationError):
        message = cause.errors()[0]["msg"].removeprefix("Value error, ")
    return ".".join(parts), message


def _follow(
    section: type[BaseModel], location: Sequence[str | int]
) -> tuple[list[str], type[BaseModel]]:
    """The user's keys in an error's location, without pydantic's names of union members."""
    parts: list[str] = []
    expects_name = False
    for part in location:
        fields = {field.alias or name: field for name, field in section.model_fields.items()}
        if expects_name or isinstance(part, int):
            parts.append(str(part))
            expects_name = False
        elif part in fields:
            parts.append(part)
            expects_name = get_origin(fields[part].annotation) is dict
            section = inner_section(fields[part].annotation) or section
    return parts, section


def _suggest(root: type[BaseModel], section: type[BaseModel], unknown: str) -> str:
    siblings = [field.alias or name for name, field in section.model_fields.items()]
    elsewhere = [key for key in dotted_keys(root) if key.endswith(f".{unknown}") or key == unknown]
    close = difflib.get_close_matches(_USUAL_NAMES.get(unknown, unknown), siblings, n=1)
    is_typo = difflib.get_close_matches(_USUAL_NAMES.get(unknown, unknown), close, cutoff=0.8)
    longer = [name for name in siblings if elsewhere and name.startswith(f"{unknown}_")]
    if guess := is_typo or longer or elsewhere or close:
        return f"Did you mean '{guess[0]}'?"
    return f"The keys here are {', '.join(siblings)}."


_USUAL_NAMES = {
    "learning_rate": "lr",
    "hidden_size": "width",
    "dim": "width",
    "d_model": "width",
    "intermediate_size": "ffn",
    "max_grad_norm": "clip",
}
