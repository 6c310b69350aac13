"""An added loss term: a penalty on the size of the states that the head reads.

treadle train recipe.yaml objective.name=state_penalty --plugin state_penalty.py --out runs/small
"""

from pydantic import Field

import treadle


@treadle.offer("state_penalty")
class StatePenalty(treadle.Objective):
    class Options(treadle.Options):
        strength: float = Field(0.01, ge=0)

    def loss(self, output):
        """A sum over the micro-batch. treadle divides it by the whole step's count of targets."""
        penalty = output.hidden.float().square().mean(dim=-1)  # One value for each target.
        output.record("state_penalty", penalty)  # Its mean goes into metrics.jsonl.
        return super().loss(output) + self.options.strength * output.sum(penalty)
