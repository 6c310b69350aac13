"""Writes `docs/recipe.md` from the schema: `python -m treadle.recipe.reference`."""

import ast
import inspect
import json
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from treadle.recipe.schema import Recipe, keys_with
from treadle.recipe.validation import inner_section
from treadle.recipe.yaml_files import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from treadle.sections.marks import Role

_TYPE_NAMES = {int: "whole number", float: "number", str: "text", bool: "true or false"}


def reference() -> str:
    hardware, housekeeping, selection = (
        ", ".join(f"`{key}`" for key in keys_with(role))
        for role in (Role.HARDWARE, Role.HOUSEKEEPING, Role.SELECTION)
    )
    introduction = f"""# Recipe reference

<!-- Generated from the schema by `make docs`. -->

A recipe is YAML 1.2 or JSON. Defaults come first, then the file, then `KEY=VALUE` on the command
line. Unknown keys are errors. Whole numbers may be written `20M` or `1.5B`. Paths in a file are
relative to that file, and paths in an override to the working folder. A file may have up to
{MAX_BYTES >> 20} MiB, {MAX_DEPTH} levels and {MAX_VALUES:,} values.

These keys concern only the hardware, and change no more than rounding: {hardware}.
These never change the training: {housekeeping}. Both kinds may change when a run resumes.
Under `train.final_model: best`, {selection} decide which step is chosen.
"""
    return "\n".join([introduction, *_sections(Recipe, "", {})])


def _sections(section: type[BaseModel], key: str, seen: dict[type, str]) -> Iterator[str]:
    seen[section] = key
    described = _descriptions(section)
    rows = []
    below: list[str] = []
    for name, field in section.model_fields.items():
        full = f"{key}.{field.alias or name}".lstrip(".")
        text = described.get(name, "")
        if inner := inner_section(field.annotation):
            place = f"{full}.NAME" if get_origin(field.annotation) is dict else full
            if inner not in seen:
                below += _sections(inner, place, seen)
            anchor = seen[inner].replace(".", "").lower()
            text = f"{text} See [`{seen[inner]}`](#{anchor}).".strip()
        rows.append(
            f"| `{field.alias or name}` | {_kind(field.annotation)} | {_default(field)} | {text} |"
        )
    heading = f"## {key or 'Top level'}\n\n{inspect.getdoc(section)}\n"
    yield "\n".join([heading, "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""])
    yield from below


def _descriptions(section: type[BaseModel]) -> dict[str, str]:
    """The string under each key in the class's source."""
    definition = ast.parse(inspect.getsource(section)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(key.target): " ".join(ast.literal_eval(text.value).split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _kind(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (Union, types.UnionType):
        return ", or ".join(_kind(each) for each in arguments if each is not type(None))
    if origin in (list, dict):
        return f"{'list' if origin is list else 'names'} of {_kind(arguments[-1])}"
    return _TYPE_NAMES.get(annotation, "section")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


if __name__ == "__main__":
    print(reference(), end="")
