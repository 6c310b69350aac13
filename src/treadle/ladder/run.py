"""`treadle ladder run`: trains the rungs, and writes what follows from them."""

from pathlib import Path

from treadle.campaign.trials.runner import open_runner
from treadle.campaign.trials.trial import Checks
from treadle.console import note
from treadle.errors import InputError
from treadle.files import to_json
from treadle.ladder.design import Design
from treadle.ladder.outcome import RUN_COLUMNS, Outcome
from treadle.ladder.report import write_ladder_report
from treadle.ladder.training import RECORD, train_rungs
from treadle.launch.slurm.options import SlurmOptions
from treadle.ownership import write_output
from treadle.reports.tables import write_csv

FORMAT = 1
TARGET, REPORT = "target.yaml", "report.html"


def run_ladder(design: Design, out: Path, slurm: SlurmOptions | None = None) -> Outcome:
    if any(out.glob("jobs/*")) and not (out / RECORD).is_file():
        raise InputError(f"{out} holds a campaign that is no ladder. Choose an empty folder.")
    checks = Checks(slurm)
    for rung in design.rungs:
        checks.facts(rung.plan.recipes[0])
    with open_runner(out, design.ladder, slurm, checks) as runner:
        finished_before = len(runner.receipts)
        outcome = Outcome(design, train_rungs(design, runner))
        _write_outputs(outcome, out)
        if len(runner.receipts) == finished_before:
            note(f"{out} is already done: nothing was trained.")
        return outcome


def _write_outputs(outcome: Outcome, out: Path) -> None:
    write_output(out / TARGET, outcome.target_yaml())
    rows = (
        [*result.row(result.best.setting, loss), seed]
        for result in outcome.results
        if result.best
        for seed, loss in result.best.losses.items()
    )
    write_csv(out / "runs.csv", [*RUN_COLUMNS, "seed"], rows)
    write_ladder_report(outcome, out / REPORT)
    summary = {"format_version": FORMAT, **outcome.summary()}
    write_output(out / "forecast.json", to_json(summary, indent=2) + "\n")
