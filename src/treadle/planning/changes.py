"""Whether a run may go on from a checkpoint under a recipe that has changed.

It may if the steps taken so far would have been the same, or if only the mixture changes.
`recording.py` writes such a change into the recipe.
"""

import json
import math
from dataclasses import dataclass, fields
from typing import Any

from treadle.checkpoint.reader import StoredCheckpoint
from treadle.optim.timeline import Timeline
from treadle.planning.base_model import is_another_base
from treadle.planning.preflight import ResolvedRun
from treadle.planning.recording import Continuation
from treadle.recipe.schema import Recipe, is_under, keys_with
from treadle.recipe.training import LENGTH_KEYS
from treadle.sections.marks import Role

_LENGTH = tuple(f"train.{key}" for key in LENGTH_KEYS)
_TIMELINE = keys_with(Role.TIMELINE)


@dataclass(frozen=True)
class Changes:
    described: list[str]
    """All of them, for the user."""
    unsafe: list[str]
    """Those that no checkpoint can be continued under."""
    same_until: int
    """The last step that the new recipe would have taken in the same way."""
    first_difference: str
    """What differs on the step after that."""


def compare(checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> Changes:
    continuation = Continuation(checkpoint, prepared)
    continued = continuation.recipe()
    old, new = checkpoint.recipe.identity(), continued.identity()
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    described = {
        key: f"{key} was {_shown(old.get(key))}, now {_shown(new.get(key))}" for key in keys
    }
    described.pop("stages", None)  # A recorded one is described by its weights.
    if _stages(checkpoint.recipe) != _stages(continued):
        described["stages"] = f"stages were {_stages(checkpoint.recipe)}, now {_stages(continued)}"
    for name, (was, now) in continuation.changed_weights().items():
        key = f"data.sources.{name}.weight"
        described[key] = f"{key} was {was}, now {now}"
    mixture = _mixture_keys(checkpoint, prepared)
    # Another version of a plug-in gets this far only if the recipe states it.
    safe = (*_TIMELINE, *mixture, "plugins", *keys_with(Role.SELECTION))
    unsafe = [text for key, text in described.items() if not is_under(key, safe)]
    if not unsafe:  # Otherwise the settings explain the data's change.
        changed = _differing(checkpoint.manifest.fingerprints, prepared.fingerprints)
        changed = changed or _differing(checkpoint.manifest.checks, prepared.corpus.checks)
        unsafe = [f"{name} has changed" for name in changed]
        if prepared.base_fingerprint and is_another_base(
            checkpoint, prepared.recipe, prepared.base_fingerprint
        ):
            unsafe.append(f"model.from was {checkpoint.recipe.model.from_}, which is another model")
    unsafe += continuation.ignored_weights()
    unsafe += _misread(checkpoint, prepared)
    same_until, difference = checkpoint.step, ""
    steps = checkpoint.manifest.steps
    is_pinned = continued.train != prepared.recipe.train
    if steps != prepared.steps and (is_pinned or described.keys().isdisjoint(_LENGTH)):
        # A length in epochs also follows the sources.
        described["train.epochs"] = f"the length was {steps} steps, now {prepared.steps}"
    if not unsafe and any(is_under(key, _TIMELINE) for key in described):
        same_until, difference = _compare_timelines(checkpoint, prepared)
    if same_until >= prepared.steps and any(is_under(key, mixture) for key in described):
        # As for a greater length: a new mixture starts where the decay does.
        before_decay = prepared.timeline.last_step_independent_of_length()
        same_until = before_decay if before_decay < prepared.steps else 0
        difference = "no step would be left for the new mixture"
    return Changes([*dict.fromkeys([*described.values(), *unsafe])], unsafe, same_until, difference)


def _differing(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def _misread(checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> list[str]:
    """The first edition's readers lost files and parts of chats, and took notes for data."""
    changed = _differing(checkpoint.manifest.fingerprints, prepared.fingerprints)
    if checkpoint.recipe.defaults > 1 or not changed:
        return []
    return [
        "if its files and their settings are as they were, an earlier treadle made wrong rows "
        "of them (`treadle inspect` shows the right ones), though its checkpoints still load"
    ]


def _mixture_keys(checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> list[str]:
    """Weights may change, and sources may come and go where the recipe states weights."""
    old, new = checkpoint.recipe.data.sources, prepared.recipe.data.sources
    keys = [f"data.sources.{name}.weight" for name in new]
    if all(source.weight is not None for source in new.values()):
        keys += [f"data.sources.{name}" for name in old.keys() ^ new.keys()]
    return keys


def _compare_timelines(checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> tuple[int, str]:
    old, new = Timeline(checkpoint.recipe, checkpoint.manifest.steps), prepared.timeline
    begun = [dict(each.stages.stated_until(checkpoint.step)) for each in (old, new)]
    parted = (step for step in begun[0] | begun[1] if begun[0].get(step) != begun[1].get(step))
    parting = min(parted, default=math.inf)
    for step in range(checkpoint.manifest.state.first_step, checkpoint.step + 1):
        if step > prepared.steps:
            return step - 1, f"the run would end at step {prepared.steps}"
        if step >= parting:
            return step - 1, f"step {step} would have been in another stage"
        if (was := old.at(step)) != (now := new.at(step)):
            name = next(f.name for f in fields(was) if getattr(was, f.name) != getattr(now, f.name))
            values = f"{getattr(now, name):.6g}, not {getattr(was, name):.6g}"
            return step - 1, f"step {step} would have had {name} {values}"
    return checkpoint.step, ""


def _stages(recipe: Recipe) -> str:
    stated = (stage for stage in recipe.stages if not stage.recorded)
    return json.dumps([s.model_dump(by_alias=True, exclude_defaults=True) for s in stated])


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
