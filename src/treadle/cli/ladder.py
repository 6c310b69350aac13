"""`treadle ladder`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import App

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, TrialNprocFlag
from treadle.console import short_count, warn
from treadle.errors import InputError
from treadle.ladder.forecast import COVERAGE, Forecaster
from treadle.ladder.table import read_runs, read_sizes
from treadle.launch.slurm.options import SlurmOptions
from treadle.plugins.registry import load_plugins
from treadle.recipe.overrides import parse_overrides
from treadle.reports.tables import text_table
from treadle.sections.fields import parse_share

if TYPE_CHECKING:
    from treadle.ladder.design import Design

app = App(name="ladder", help="Forecast a large run from small ones.")


@app.command(sort_key=0)
def run(
    file: Path,
    /,
    *overrides: str,
    out: Path | None = None,
    jobs: int | None = None,
    slurm: SlurmFlags = NO_SLURM,
    nproc: TrialNprocFlag = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> None:
    """Train a ladder of small models, fit a scaling law and forecast the target; or go on doing so.

    With --dry-run, tokenize the data and show the rungs and their cost, but train nothing.

    Parameters
    ----------
    file
        The ladder file, or the target's recipe.
    overrides
        Changes to the ladder or to its recipe, as KEY=VALUE: target.parameters=1B.
    out
        The ladder's folder.
    jobs
        The most runs at once.
    """
    from treadle.campaign.trials.folder import CampaignFolder
    from treadle.ladder.definition import Ladder
    from treadle.ladder.design import Design
    from treadle.ladder.outcome import RUN_COLUMNS
    from treadle.ladder.run import REPORT, TARGET, run_ladder
    from treadle.ladder.training import warmup_horizon

    load_plugins(plugin)
    ladder = Ladder.load(
        file, parse_overrides(overrides) | ({} if jobs is None else {"jobs": jobs})
    )
    options, out = slurm.trial_options(nproc), out and out.expanduser()
    if out is None and not slurm.dry_run:
        raise InputError("Name the ladder's folder with --out DIR.")
    if out:
        ladder = ladder.in_edition(CampaignFolder(out).edition(), ladder.base_recipe())
    design = Design(ladder, file, warmup_horizon(CampaignFolder(out)) if out else None)
    design.warn()
    if slurm.dry_run or out is None:
        _show_dry_run(design, out or Path("DIR"), options, json)
        return
    outcome = run_ladder(design, out, options)
    lines = [
        text_table(RUN_COLUMNS, outcome.shown_rows()),
        "",
        *outcome.sentences(),
        f"Recipe: {out / TARGET}\nReport: {out / REPORT}",
    ]
    places = {"recipe": out / TARGET, "report": out / REPORT}
    show(outcome.summary() | places, "\n".join(lines), as_json=json)
    for caution in outcome.cautions():
        warn(caution)


@app.command(sort_key=1)
def fit(
    table: Path,
    /,
    *,
    predict: Path | None = None,
    tolerance: str = "1%",
    json: JsonFlag = False,
) -> None:
    """Fit a scaling law to runs that were trained elsewhere.

    Parameters
    ----------
    table
        A table with the columns parameters, tokens and loss.
    predict
        A table with the columns parameters and tokens, whose losses to forecast.
    tolerance
        The self-test fails if its mean error is a larger part of the loss.
    """
    allowed = _parse_tolerance(tolerance)
    runs = read_runs(table.expanduser())
    sizes = read_sizes(predict.expanduser()) if predict else []
    try:
        forecaster = Forecaster(runs, allowed)
        forecasts = [forecaster.forecast(*size) for size in sizes]
    except InputError as error:
        raise InputError(f"{table}: {error}") from error
    result = forecaster.to_dict() | {
        "predictions": [forecast.loss for forecast in forecasts],
        "intervals": [[forecast.low, forecast.high] for forecast in forecasts],
        "cautions": forecaster.cautions(),
    }
    lines = forecaster.sentences()
    if forecasts:
        header = ["parameters", "tokens", "loss", f"{COVERAGE:.0%} from", "to"]
        lines += ["", text_table(header, (list(asdict(one).values()) for one in forecasts))]
    show(result, "\n".join(lines), as_json=json)
    for caution in forecaster.cautions():
        warn(caution)


def _parse_tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 < (share := float(parse_share(text))) <= 1:
            return share
    raise InputError("--tolerance is a part of the loss, above 0 and at most 1: write 0.01 or 1%.")


def _show_dry_run(design: "Design", out: Path, slurm: SlurmOptions | None, as_json: bool) -> None:
    from treadle.campaign.trials.folder import CampaignFolder
    from treadle.campaign.trials.trial import Checks, Trial, trial_job
    from treadle.launch.slurm.script import render_script

    checks, target = Checks(slurm, is_dry_run=True), design.target
    rungs = []
    for rung in design.rungs:
        recipe = rung.plan.recipes[0]
        checks.facts(recipe)
        rungs.append(
            {
                "width": rung.shape.width,
                "layers": rung.shape.layers,
                "parameters": rung.shape.parameters,
                "batch_size": recipe.train.batch_size,
                "steps": [cell.steps for cell in rung.plan.space.cells[0]],
                "flops": float(rung.trained_tokens * rung.flops_per_token),
            }
        )
    runs = sum(len(list(rung.plan.space.points())) for rung in design.rungs)
    result: dict[str, Any] = {
        "runs": runs,
        "flops": design.flops,
        "horizons": design.horizons,
        "rungs": rungs,
        "target": asdict(target) | {"flops": target.flops},
    }
    about = "about " if design.ladder.target.is_open else ""
    rows = ([*row, f"{flops:.2e}"] for *row, flops in map(dict.values, rungs))
    lines = [
        text_table(list(rungs[0]), rows),
        f"{runs} runs of {design.flops:.3g} FLOPs in all: {design.flops / target.flops:.1%} of "
        f"the target, which has {about}{short_count(target.parameters)} parameters and "
        f"{short_count(target.tokens)} tokens.",
    ]
    if slurm:
        rung = design.rungs[0]
        first = next(rung.plan.space.points())
        trial = Trial(rung.name(first), rung.plan.recipe(first))
        result["script"] = render_script(trial_job(CampaignFolder(out.absolute()), trial, slurm))
        lines.append(result["script"].rstrip())
    show(result, "\n".join(lines), as_json=as_json)
