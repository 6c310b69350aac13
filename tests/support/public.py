"""The names that users' scripts and files rely on, as the program has them today."""

import dataclasses
import inspect
import re
from typing import Literal, get_args, get_origin

import treadle
from treadle.campaign.grid.definition import Campaign
from treadle.cli.main import build_app
from treadle.importers.detect import read_recipe
from treadle.inference.loading import LoadedModel
from treadle.ladder.definition import Ladder
from treadle.mixture.definition import Search
from treadle.model.generate import Sampling
from treadle.recipe.validation import inner_section
from treadle.run_folder import Result
from treadle.training.hooks.base import RunInfo, StepReport

# What can be reached, but is in neither the manual nor `--help`.
_NOT_PUBLIC = re.compile(
    r"""command:\ campaign\ work.*
    | python:\ (LoadedModel\.stored | RunInfo\.shape | Recipe\.identity.*)
    | python:\ (Block\.normed.* | Block\.forward\([2-9].*)
    | python:\ ParameterSpec\.(?!(module|size|kind|start)$).*
    | python:\ .*\((is_done|stop_ids|origin)\)
    | recipe:\ data\.(validation|test|withhold)\..*loop_drills  # These keys are always refused.
    | search:\ targets\.NAME\.task\.(half|label).*
    """,
    re.VERBOSE,
)


def commands(app=None, words=()):
    """Each command's arguments, by its words."""
    app, found = app or build_app(), {}
    for name in (name for name in app if not name.startswith("-")):
        inner = app[name]
        if inner.default_command is None:
            found |= commands(inner, (*words, name))
        else:
            found[" ".join((*words, name))] = inner.assemble_argument_collection()
    return found


def flags(arguments):
    return {name for argument in arguments for name in argument.names if name.startswith("-")}


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _keys(section, prefix=""):
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key
        yield from (f"{key}={choice}" for choice in _choices(field.annotation))
        if inner := inner_section(field.annotation):
            is_named = get_origin(field.annotation) is dict
            yield from _keys(inner, f"{key}.NAME." if is_named else f"{key}.")


def _call(name, function):
    """An argument that can be given by position has its number."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for number, parameter in enumerate(parameters, 1):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{number} "
        yield f"{name}({place}{parameter.name})"


def _members(kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for name in vars(kind):
        if not name.startswith(("_", "model_")) and inspect.isroutine(getattr(kind, name)):
            yield from _call(f"{kind.__name__}.{name}", getattr(kind, name))


def _python():
    for name in treadle.__all__:
        value = getattr(treadle, name)
        yield from [name, *_members(value)] if inspect.isclass(value) else _call(name, value)
    for kind in (Result, RunInfo, StepReport, LoadedModel):  # What those calls hand out.
        yield from _members(kind)
    yield from _call("treadle.model.generate.Sampling", Sampling)
    yield from _call("treadle.importers.detect.read_recipe", read_recipe)


def public_names():
    names = {f"python: {name}" for name in _python()}
    for command, arguments in commands().items():
        names.add(f"command: {command}")
        names |= {f"command: {command} {flag}" for flag in flags(arguments)}
    files = {"recipe": treadle.Recipe, "campaign": Campaign, "search": Search, "ladder": Ladder}
    for kind, section in files.items():
        names |= {f"{kind}: {key}" for key in _keys(section)}
    return {name for name in names if not _NOT_PUBLIC.fullmatch(name)}
