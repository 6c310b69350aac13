"""Training the rungs. The folder is a campaign's, so the same command continues."""

from collections.abc import Iterator
from itertools import chain

from treadle.campaign.grid.definition import Race
from treadle.campaign.grid.layout import shared_identity
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.space import value_text
from treadle.campaign.supply import Supply, finish_deletions
from treadle.campaign.trials.folder import CampaignFolder, read_record, write_record
from treadle.campaign.trials.runner import Runner
from treadle.campaign.trials.trial import Trial
from treadle.errors import InputError, TreadleError
from treadle.ladder.design import Design

RECORD = "ladder.json"
"""Marks a campaign's folder as a ladder's, and says what its runs have in common."""
_EVERY_RUN = Policy("full", Race())


def warmup_horizon(folder: CampaignFolder) -> float | None:
    """That of the ladder in the folder, once it has a finished run."""
    if not ((folder.path / RECORD).is_file() and folder.receipted()):
        return None
    horizon: float | None = read_record(folder.path / RECORD).get("warmup_horizon")
    return horizon


def train_rungs(design: Design, runner: Runner) -> list[Progress]:
    """Return, by rung, when every run has finished or diverged."""
    _require_same_recipe(design, runner)
    finish_deletions(runner.folder)
    supplies = [Supply(rung.plan, rung.name, runner) for rung in design.rungs]
    runner.drive(lambda: _trials(supplies), pilot=True)
    names = [rung.name(point) for rung in design.rungs for point in rung.plan.space.points()]
    if missing := [name for name in names if name not in runner.receipts]:
        first = next(filter(runner.has_given_up, missing), missing[0])
        raise TreadleError(
            f"{len(missing)} of the {len(names)} runs have no result. {first} failed: "
            f"{runner.result(first).reason}. The same command tries again."
        )
    return [supply.progress for supply in supplies]


def _require_same_recipe(design: Design, runner: Runner) -> None:
    """Refuse an edited recipe, which would quietly train every rung again, and other data."""
    folder, ladder = runner.folder, design.ladder
    keys = shared_identity(design.base.recipe)
    keys["schedule.warmup_steps"] = ladder.base_recipe().schedule.warmup_steps
    keys |= {"depth_exponent": ladder.depth_exponent, "batch_exponent": ladder.batch_exponent}
    if runner.receipts:
        earlier = read_record(folder.path / RECORD)["recipe"]
        for key in sorted(keys.keys() | earlier.keys()):
            if earlier.get(key) != keys.get(key):
                raise InputError(
                    f"The ladder in {folder.path} was made with {key}="
                    f"{value_text(earlier.get(key))}, which is now {value_text(keys.get(key))}. "
                    "Undo that, or choose another folder."
                )
    for receipt in runner.receipts.values():
        if receipt.identity["data"] != design.base.identity["data"]:
            raise InputError(
                f"The data has changed since {receipt.name} was trained, so new runs would not "
                f"compare with those in {folder.path}. Restore it, or choose another folder."
            )
    write_record(folder.path / RECORD, {"recipe": keys, "warmup_horizon": design.warmup_horizon})


def _trials(supplies: list[Supply]) -> Iterator[Trial]:
    offers = []
    for supply in supplies:
        supply.take_in_receipts()
        decision = _EVERY_RUN.decide(supply.progress.space, supply.progress.losses)
        supply.delete_expendable(decision)
        offers.append(supply.trials(decision))
    return chain.from_iterable(offers)
