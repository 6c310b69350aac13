"""Whether the chosen mixture beats the obvious ones by more than seeds differ."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

CHOSEN = "chosen"
BASELINES = ("natural", "uniform")


@dataclass(frozen=True)
class MixtureVerdict:
    scores: Mapping[str, Mapping[int, float]]
    """The objective on the halves that the search never saw, by mixture and then seed."""

    def mean(self, mixture: str) -> float | None:
        return fmean(self.scores[mixture].values()) if self.scores[mixture] else None

    def spread(self, mixture: str) -> float | None:
        """The gap between the best seed and the worst."""
        values = self.scores[mixture].values()
        return max(values) - min(values) if len(values) > 1 else None

    def against(self, baseline: str) -> dict[str, Any]:
        spreads = [self.spread(CHOSEN), self.spread(baseline)]
        if None in spreads:
            return {"outcome": "unknown", "gain": None, "spread": None}
        spread = max(filter(None, spreads), default=0.0)
        gain = fmean(self.scores[baseline].values()) - fmean(self.scores[CHOSEN].values())
        outcome = "better" if gain > spread else "worse" if -gain > spread else "no better"
        if gain and not spread:
            outcome = "unknown"
        return {"outcome": outcome, "gain": gain, "spread": spread}

    def winner(self, baselines: Iterable[str]) -> str:
        """The chosen mixture, unless some of `baselines` beat it: then the best of those."""
        better = [name for name in baselines if self.against(name)["outcome"] == "worse"]
        return min(better, key=lambda name: fmean(self.scores[name].values()), default=CHOSEN)

    def sentences(self) -> list[str]:
        return [self._sentence(baseline, **self.against(baseline)) for baseline in BASELINES]

    def summary(self) -> dict[str, Any]:
        return {
            "against": {baseline: self.against(baseline) for baseline in BASELINES},
            "mixtures": {
                name: {"mean": self.mean(name), "spread": self.spread(name), "seeds": dict(seeds)}
                for name, seeds in self.scores.items()
            },
        }

    @staticmethod
    def _sentence(baseline: str, outcome: str, gain: float | None, spread: float | None) -> str:
        if gain is None:
            return f"Not compared with {baseline}: each needs two seeds that finished."
        if outcome == "unknown":
            return f"The gain over {baseline} is {gain:.4f}. All seeds agree, so noise is unknown."
        return (
            f"{outcome.capitalize()} than {baseline}: the gain is {gain:.4f}, "
            f"and seeds differ by up to {spread:.4f}."
        )
