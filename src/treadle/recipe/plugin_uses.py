"""Where a recipe names something of a plug-in, and what it records of that plug-in."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.errors import RecipeError
from treadle.plugins.choosing import option_values
from treadle.plugins.registry import Offer, find_offer, loaded_offer, offered_names, require_offer
from treadle.recipe.validation import validate
from treadle.sections.choices import Choice

if TYPE_CHECKING:
    from treadle.recipe.schema import Recipe


@dataclass(frozen=True)
class Use:
    kind: str
    key: str
    """The dotted key of the section."""
    section: Choice

    @property
    def name(self) -> str:
        return str(getattr(self.section, self.section.name_key))

    @property
    def record_key(self) -> str:
        """Under `plugins`."""
        return f"{self.kind}/{self.name}"


class _Hook(Choice):
    """An entry of `hooks`, whose name is its key."""

    name_key = "hook"
    hook: str


def _choices(recipe: "Recipe") -> Iterator[Use]:
    """A new kind of plug-in needs a line here, and a base class with its `plugin_kind`."""
    if recipe.model.block:
        yield Use("block", "model.block", recipe.model.block)
    yield Use("objective", "objective", recipe.objective)
    for label, reward in recipe.objective.rewards.items():
        yield Use("reward", f"objective.rewards.{label}", reward)
    yield Use("optimizer", "optimizer", recipe.optimizer)
    for name, options in recipe.hooks.items():
        yield Use("hook", f"hooks.{name}", _Hook.model_validate(options | {"hook": name}))
    data = recipe.data
    for key, sources in (("data.sources", data.sources), ("data.withhold", data.withhold)):
        yield from (Use("source", f"{key}.{name}", spec) for name, spec in sources.items())
    yield from (Use("source", key, spec) for key, spec in data.scored.items())


def plugin_uses(recipe: "Recipe") -> list[Use]:
    return [use for use in _choices(recipe) if use.section.plugin_name]


def check_names(recipe: "Recipe") -> None:
    """A name must be built in, offered, or recorded: a stored recipe opens without its plug-ins."""
    for use in _choices(recipe):
        place = use.key if use.kind == "hook" else f"{use.key}.{use.section.name_key}"
        if not use.section.plugin_name:
            if found := loaded_offer(use.kind, use.name):
                raise ValueError(
                    f"{place}: '{use.name}' is built in, and {found.plugin.name} offers it too. "
                    "Give the plug-in's another name"
                )
        elif use.record_key not in recipe.plugins and not find_offer(use.kind, use.name):
            known = ", ".join([*use.section.built_in_names(), *offered_names(use.kind)]) or "none"
            raise ValueError(
                f"{place}: there is no {use.kind} '{use.name}' (known: {known}). "
                "If a plug-in offers it, give that with --plugin FILE"
            )


def with_versions(recipe: "Recipe", versions: Mapping[str, str]) -> "Recipe":
    """The recipe, held to these versions of plug-ins unless it states others."""
    if not versions:
        return recipe
    return recipe.with_overrides({"plugins": {**versions, **recipe.plugins}})


def with_plugins_settled(recipe: "Recipe") -> "Recipe":
    """Check the plug-ins' options, write out their defaults, and record the plug-ins' versions."""
    versions: dict[str, str] = {}
    changed: dict[str, str] = {}
    changes: dict[str, Any] = {}
    for use in plugin_uses(recipe):
        recorded = recipe.plugins.get(use.record_key)
        found = require_offer(use.kind, use.name, recorded)
        versions[use.record_key] = recorded or found.plugin.version
        if recorded and not found.plugin.has_version(recorded):
            changed[use.record_key] = found.plugin.version
        else:
            changes |= {f"{use.key}.{key}": v for key, v in _checked_options(use, found).items()}
    if changed:
        raise _changed_error(recipe.plugins, changed)
    if not (versions or recipe.plugins):
        return recipe
    return recipe.with_overrides(changes | {"plugins": versions})


def _changed_error(before: Mapping[str, str], now: Mapping[str, str]) -> RecipeError:
    earlier = ", ".join(dict.fromkeys(before[key] for key in now))
    overrides = " ".join(shlex.quote(f"plugins.{key}={version}") for key, version in now.items())
    return RecipeError(
        f"A plug-in has changed: this was made with {earlier}. Restore that version, or start "
        f"anew in another folder. To go on with the new code, add: {overrides}"
    )


def _checked_options(use: Use, found: Offer) -> dict[str, Any]:
    section, options = use.section, found.options_type
    for key in section.built_in_keys:
        is_set = getattr(section, key) != type(section).model_fields[key].default
        if is_set and key not in options.model_fields:
            raise RecipeError(f"{use.key}.{key} has no effect on '{use.name}'. Leave it out.")
    origin = f"{use.key} ('{use.name}' of {found.plugin.name})"
    checked = validate(options, option_values(section, found), folder=None, origin=origin)
    return checked.model_dump(mode="json")
