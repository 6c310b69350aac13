"""The grid as the campaign's folder records it, so that no later command needs the file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from treadle.campaign.grid.definition import Race
from treadle.campaign.grid.layout import CampaignPlan, Length, shared_identity
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import leader, rank_all
from treadle.campaign.grid.space import Point, Space, value_text
from treadle.campaign.trials.folder import CampaignFolder, Receipt, read_record, write_record
from treadle.errors import InputError
from treadle.recipe.schema import is_under

_LONGEST_LABEL = 80


@dataclass(frozen=True)
class StoredGrid:
    space: Space
    policy: Policy
    base: dict[str, Any]
    """The identity of the recipe that the grid varies."""
    warmup_length: Length
    stems: dict[str, str]
    """The start of the runs' names, by the identity of every cell that the grid has ever had."""
    former_winners: frozenset[str] = frozenset()
    """The runs that won by an earlier metric or `by_size`. They keep their checkpoints."""
    plugins: dict[str, str] = field(default_factory=dict)
    """The versions that its runs have used, as a recipe records them."""

    def name(self, point: Point) -> str:
        return f"{self.stems[self.space.cell(point).identity]}-s{point.seed}"

    @cached_property
    def points(self) -> dict[str, Point]:
        return {self.name(point): point for point in self.space.points()}

    def ended(self, receipts: Mapping[str, Receipt]) -> Iterator[tuple[Point, Receipt]]:
        """The grid's runs that have ended, less those of values that have left it."""
        return ((point, receipts[name]) for name, point in self.points.items() if name in receipts)

    def progress(self, folder: CampaignFolder, receipts: Mapping[str, Receipt]) -> Progress:
        """Losses and tokens, without a look at which checkpoints are left."""
        progress = Progress(self.space)
        for point, receipt in self.ended(receipts):
            progress.add(
                point, folder.cost(receipt, self.space.metric), receipt.tokens_trained, set()
            )
        return progress

    @classmethod
    def of(cls, layout: CampaignPlan, earlier: "StoredGrid | None") -> Self:
        space = layout.space
        stems = {
            space.cell(point).identity: _stem(space, point)
            for point in space.points()
            if point.seed == space.seeds[0]
        }
        policy = Policy(layout.campaign.policy, layout.campaign.race)
        base = shared_identity(layout.campaign.base_recipe())
        if base.get("model.from") and not any(is_under("model.from", [k]) for k in space.grid):
            base["model.revision"] = layout.recipes[0].model.revision  # A hub branch may move.
        stems |= earlier.stems if earlier else {}
        plugins = dict(earlier.plugins) if earlier else {}
        for recipe in layout.recipes:
            plugins |= recipe.plugins
        return cls(space, policy, base, layout.warmup_length, stems, plugins=plugins)

    def succeeding(self, earlier: "StoredGrid", folder: CampaignFolder) -> Self:
        """This grid, with the winners so far if it ranks in another way than `earlier`."""
        names, space = set(earlier.former_winners), earlier.space
        if space.metric != self.space.metric or bool(space.sizes) != bool(self.space.sizes):
            with suppress(InputError):  # A metric that some run lacks has named no winner.
                losses = earlier.progress(folder, folder.read_receipts()).losses
                for (_, horizon), ranking in rank_all(space, losses).items():
                    if best := leader(ranking):
                        names.update(map(earlier.name, space.replicas(best.setting, horizon)))
        return replace(self, former_winners=frozenset(names))

    def require_same_recipe(self, earlier: "StoredGrid", folder: CampaignFolder) -> None:
        """Refuse an edited recipe, which would quietly train the whole grid again."""
        varied = [*self.space.grid, *earlier.space.grid, "plugins"]
        for key in sorted(self.base.keys() | earlier.base.keys()):
            before, now = earlier.base.get(key), self.base.get(key)
            if before != now and not is_under(key, varied):
                raise InputError(
                    f"The runs in {folder.path} were made with {key}={value_text(before)}, and the "
                    f"recipe now has {value_text(now)}. Undo that, put the key into the grid to "
                    "compare both values, or choose another folder."
                )

    def save(self, folder: CampaignFolder) -> None:
        record = {
            "policy": self.policy.name,
            "race": self.policy.race.model_dump(),
            "base": self.base,
            "warmup_length": self.warmup_length,
            "space": self.space.to_dict(),
            "stems": self.stems,
            "former_winners": sorted(self.former_winners),
            "plugins": self.plugins,
        }
        write_record(folder.grid, record)

    @classmethod
    def load(cls, folder: CampaignFolder) -> Self | None:
        if not folder.grid.exists():
            return None
        stored = read_record(folder.grid)
        try:
            return cls(
                Space.from_dict(stored["space"]),
                Policy(stored["policy"], Race(**stored["race"])),
                stored["base"],
                tuple(stored["warmup_length"]),
                stored["stems"],
                frozenset(stored.get("former_winners", ())),
                dict(stored.get("plugins", {})),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder.grid} is damaged: {error!r}.") from error


def _stem(space: Space, point: Point) -> str:
    settings = space.settings[point.setting].items()
    label = "-".join(f"{key.rpartition('.')[2]}-{value_text(value)}" for key, value in settings)
    label = f"h{space.horizons[point.horizon]}-{label}".replace("e+", "e")  # 1e+30 is not 1e-30.
    label = re.sub(r"[^\w.]+", "-", label, flags=re.ASCII)[:_LONGEST_LABEL].rstrip("-")
    return f"{label}-{space.cell(point).identity[:8]}"
