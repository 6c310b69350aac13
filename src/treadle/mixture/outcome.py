"""What a search has found."""

import shlex
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from treadle.mixture.analysis import Analysis
from treadle.mixture.overlap import Overlap
from treadle.mixture.preparation import Setup
from treadle.mixture.verdict import BASELINES, CHOSEN, MixtureVerdict
from treadle.mixture.weights import apportion
from treadle.recipe.yaml_files import dump_yaml

SOURCE_COLUMNS = ("source", "pool_tokens", "natural", "weight", "delivered", "tokens", "epochs")


@dataclass(frozen=True)
class Round:
    weights: dict[str, dict[str, float]]
    """By proxy and then source."""
    objective: dict[str, float]
    """Of the proxies that were scored."""
    left_out: dict[str, str]
    """Why the others were not."""
    spearman: float | None
    """How well the rounds before it ranked this round's proxies."""

    def summary(self) -> dict[str, Any]:
        values = list(self.objective.values())
        return {
            "proxies": len(self.weights),
            "best": min(values, default=None),
            "mean": sum(values) / len(values) if values else None,
            "spearman": self.spearman,
            "left_out": self.left_out,
        }


@dataclass(frozen=True)
class Outcome:
    setup: Setup
    overlap: Overlap
    rounds: list[Round]
    analysis: Analysis
    verdict: MixtureVerdict
    verdict_by_target: dict[str, list[float]]
    """Each confirmed mixture's score on each target, as a mean over the seeds."""
    delivered: dict[str, dict[str, float]]
    """By confirmed mixture, the shares that one of its runs really read."""

    @cached_property
    def winner(self) -> str:
        """The confirmed mixture that the outputs hold."""
        if self.setup.search.edition == 1:
            return CHOSEN
        return self.verdict.winner(BASELINES if self._allows_uniform else ["natural"])

    @cached_property
    def weights(self) -> dict[str, float]:
        return self.setup.confirmed(self.analysis.weights)[self.winner]

    @property
    def _allows_uniform(self) -> bool:
        return bool(self.setup.caps.min() >= 1 / len(self.setup.caps))

    @cached_property
    def tokens(self) -> dict[str, int]:
        return apportion(self.weights, self.setup.search.budget, self.setup.limits)

    def source_rows(self) -> list[tuple[Any, ...]]:
        """A row for each source, under SOURCE_COLUMNS."""
        natural, weights = self.setup.named(self.setup.natural), self.weights
        delivered, tokens = self.delivered.get(self.winner, {}).get, self.tokens
        return [
            (
                name,
                size,
                natural[name],
                weights[name],
                delivered(name),
                tokens[name],
                tokens[name] / size,
            )
            for name, size in self.setup.sizes.items()
        ]

    def cautions(self) -> list[str]:
        setup, notes = self.setup, []
        if self.winner != CHOSEN or self.verdict.winner(BASELINES) != CHOSEN:
            notes.append(f"sources.yaml holds the {self.winner} mixture.")
        if not self._allows_uniform:
            notes.append("The uniform mixture would break the cap on repeats at this budget.")
        epochs = self.analysis.measured.mixtures.max(axis=0) * setup.proxy_tokens
        for (name, size), read in zip(setup.sizes.items(), epochs, strict=True):
            if setup.search.max_epochs and read > setup.search.max_epochs * size:
                notes.append(
                    f"A proxy read '{name}' {read / size:.1f} times, and may have overfit."
                )
        return notes

    def sources_yaml(self) -> str:
        sources = {
            name: spec.model_dump(exclude_defaults=True)
            | {"weight": float(f"{self.weights[name]:.9g}")}
            for name, spec in self.setup.proxy.data.sources.items()
        }
        return dump_yaml({"data": {"weights_count": "tokens", "sources": sources}})

    def megatron_data_path(self) -> str | None:
        """Megatron's `--data-path`, or None unless the sources are whole `.bin`/`.idx` pairs."""
        words = []
        for name, tokens in self.tokens.items():
            spec, files = self.setup.proxy.data.sources[name], self.setup.sources[name].text.files
            if tokens == 0:  # Megatron refuses a weight of 0.
                continue
            if any(file.index is None for file in files):
                return None
            if spec.limit and sum(f.index.documents for f in files if f.index) > spec.limit:
                return None
            share = tokens / self.setup.search.budget / sum(file.tokens for file in files)
            for file in (file for file in files if file.tokens):
                words += [f"{share * file.tokens:.9g}", str(file.path.with_suffix(""))]
        return shlex.join(words)

    def summary(self) -> dict[str, Any]:
        return self.analysis.summary() | {
            "best": self.weights,
            "winner": self.winner,
            "chosen": self.analysis.weights,
            "budget": self.setup.search.budget,
            "tokens": self.tokens,
            "sources": [dict(zip(SOURCE_COLUMNS, row, strict=True)) for row in self.source_rows()],
            "data_path": self.megatron_data_path(),
            "verdict": self.verdict.summary(),
            "rounds": [one.summary() for one in self.rounds],
            "overlap": asdict(self.overlap),
            "cautions": self.cautions(),
        }
