"""The hooks of a recipe's plug-ins and of the caller: their state, and their wish to stop."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import JsonValue, TypeAdapter, ValidationError
from torch import Tensor

from treadle.checkpoint.manifest import RunState
from treadle.errors import InputError
from treadle.parallel.world import World
from treadle.planning.cadence import Cadence
from treadle.plugins.registry import require_offer
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result
from treadle.training.hooks.base import Hook, RunInfo, StepReport
from treadle.training.hooks.health import Health

_STATE = TypeAdapter(dict[str, JsonValue])


def named_hooks(recipe: Recipe, given: Sequence[Hook]) -> dict[str, Hook]:
    """By the names under which checkpoints keep their state."""
    hooks = {
        name: require_offer("hook", name).configured(options)()
        for name, options in recipe.hooks.items()
    }
    seen: Counter[str] = Counter()
    for hook in given:
        name = type(hook).__name__
        seen[name] += 1
        hooks[f"{name} {seen[name]}"] = hook
    return hooks


class UserHooks(Hook):
    """Goes after the validation, and before the hooks that log and save."""

    def __init__(
        self,
        hooks: Mapping[str, Hook],
        world: World,
        state: RunState,
        cadence: Cadence,
        health: Health,
    ) -> None:
        self._hooks, self._world, self._state = hooks, world, state
        self._cadence, self._health = cadence, health
        # Runs without such hooks are spared an exchange on every step.
        self._can_stop = world.any(any(type(h).on_step is not Hook.on_step for h in hooks.values()))
        self._wish: str | None = None
        """To stop. Independent workers learn of it when they next meet."""

    def keep_states(self) -> None:
        """Put the hooks' states where the next checkpoint finds them."""
        for name, hook in self._hooks.items():
            try:
                state = _STATE.validate_python(hook.state_dict(), strict=True)
            except ValidationError as error:
                raise InputError(
                    f"The state_dict of the hook '{name}' may hold only numbers, texts, lists and "
                    f"dicts with texts as keys, not {error.errors()[0]['input']!r:.60}."
                ) from None
            if state or name in self._state.hook_states:
                self._state.hook_states[name] = json.dumps(state)

    def on_start(self, run: RunInfo) -> None:
        if self._state.ended_by:
            self._cadence.end_at(self._state.step)
        for name, hook in self._hooks.items():
            hook.on_start(run)
            if name in self._state.hook_states:
                hook.load_state_dict(json.loads(self._state.hook_states[name]))
        self.keep_states()  # Refuses now what the first checkpoint would.

    def on_step(self, report: StepReport) -> None:
        for hook in self._hooks.values():
            hook.on_step(report)
        for name, value in report.metrics.items():
            if isinstance(value, Tensor | np.ndarray | np.generic):
                report.metrics[name] = value.tolist()
        self._wish = self._wish or report.stop_reason
        meets = report.is_last or self._cadence.meets(report.step)
        if self._can_stop and meets and self._world.any(bool(self._wish)):
            self._state.ended_by = str(next(filter(None, self._world.gather(self._wish))))
            report.is_last = True
            self._cadence.end_at(report.step)
            self._health.count_steps()

    def on_checkpoint(self, step: int, path: Path) -> None:
        for hook in self._hooks.values():
            hook.on_checkpoint(step, path)

    def on_end(self, result: Result) -> None:
        for hook in self._hooks.values():
            hook.on_end(result)
