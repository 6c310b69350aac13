"""Stopping independent workers between exchanges, which may lie further apart than a grace period.

The steps form stretches, each of which ends before a step that involves other workers. In every
stretch each rank answers once. If it has a reason to stop, it names its step at once and waits for
the others' answers. If not, it declines at the stretch's end and goes on without waiting. Where
none declines, all stop at the latest step named. Otherwise they try again in the next stretch.
"""

import math
import time
from contextlib import suppress

from treadle.parallel.world import World
from treadle.planning.cadence import Cadence
from treadle.run_folder import RunFolder
from treadle.training.stopping import Stopper

LOOK_SECONDS = 1.0
_DECLINED = -1


class EarlyMeeting:
    def __init__(self, world: World, cadence: Cadence, stopper: Stopper, folder: RunFolder) -> None:
        """All ranks make it together."""
        self._world, self._cadence, self._stopper = world, cadence, stopper
        self._note = folder.path / ".stopping"
        """A signal may reach only one site, which tells the others by this."""
        self._looked_at = -math.inf
        self._is_noted = self._has_answered = False
        self._agreed: int | None = None
        self.clear()

    def clear(self) -> None:
        if self._world.across is not None:
            self._world.on_main(lambda: self._note.unlink(missing_ok=True))

    def stops(self, step: int) -> bool:
        """Whether the run stops after this step, at which the workers would not meet."""
        world = self._world
        wants_to_stop = self._stopper.reason(step) is not None
        if world.across is None:
            return world.any(wants_to_stop)
        ends_stretch = self._cadence.involves_others(step + 1) or self._stopper.is_past(step + 1)
        if not self._has_answered:
            if world.of_worker.any(self._is_asked(wants_to_stop)):
                named = [own for (own,) in world.gather_counts([step])]
                self._agreed = None if _DECLINED in named else max(named)
                self._has_answered = True
            elif ends_stretch:
                world.give_counts([_DECLINED])
        self._has_answered &= not ends_stretch
        return step == self._agreed

    def _is_asked(self, wants_to_stop: bool) -> bool:
        with suppress(OSError):  # Without the note, they stop at their next exchange.
            if wants_to_stop and not self._is_noted:
                self._note.touch()
                self._is_noted = True
            elif not self._is_noted and time.monotonic() - self._looked_at >= LOOK_SECONDS:
                self._is_noted, self._looked_at = self._note.exists(), time.monotonic()
        return wants_to_stop or self._is_noted
