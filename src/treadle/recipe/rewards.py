"""An entry of `objective.rewards`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from treadle.sections.choices import Choice, PluginName


class RewardSpec(Choice):
    """One term of an answer's [reward](grpo.md#rewards)."""

    built_in_keys = ("regex", "keys")

    name: Literal["final_answer", "pattern", "json"] | PluginName
    """Default: the entry's own name. A [plug-in's](plugins.md) reward brings keys of its own."""
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    """Its factor in the sum. A negative one makes it a penalty."""
    regex: str | None = None
    """For `pattern`: a regular expression to find in the answer. A dot also matches line breaks."""
    keys: list[str] | None = None
    """For `json`: the keys that the object must have."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.plugin_name:
            return self
        for key, name in (("regex", "pattern"), ("keys", "json")):
            if getattr(self, key) is not None and self.name != name:
                raise ValueError(f"{key} has no effect on {self.name}. Leave it out")
        if self.name == "pattern" and not self.regex:
            raise ValueError("pattern needs a regex")
        try:
            re.compile(self.regex or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"regex is no regular expression: {error}") from None
        return self


def _named(entries: Any) -> Any:
    """A name alone, or a list of names, stands for entries without keys."""
    entries = [entries] if isinstance(entries, str) else entries
    if isinstance(entries, list) and all(isinstance(name, str) for name in entries):
        entries = dict.fromkeys(entries)
    if not isinstance(entries, dict):
        return entries
    return {
        label: {"name": label} | (keys or {}) if isinstance(keys, dict | None) else keys
        for label, keys in entries.items()
    }


Rewards = Annotated[dict[PluginName, RewardSpec], BeforeValidator(_named)]
