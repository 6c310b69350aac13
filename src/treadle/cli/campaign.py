"""`treadle campaign`."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import App

from treadle.campaign.grid.definition import Campaign, PolicyName
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.space import Point, Space
from treadle.campaign.report.summary import Summary, summarise, winners_table
from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, TrialNprocFlag
from treadle.console import short_count
from treadle.errors import EXIT_FAILED, InputError
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.script import render_script
from treadle.plugins.registry import load_plugins
from treadle.recipe.overrides import parse_overrides
from treadle.reports.tables import text_table

if TYPE_CHECKING:
    from treadle.campaign.status import Status

_MOST_LISTED = 30

app = App(name="campaign", help="Tune settings over seeds and training lengths.")


@app.command(sort_key=0)
def run(
    file: Path,
    /,
    *overrides: str,
    out: Path | None = None,
    jobs: int | None = None,
    policy: PolicyName | None = None,
    slurm: SlurmFlags = NO_SLURM,
    nproc: TrialNprocFlag = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int:
    """Run a campaign (a hyperparameter sweep), or continue where it stopped.

    With --dry-run, show the runs, tokens and disk under each policy, and start nothing.

    Parameters
    ----------
    file
        The campaign file.
    overrides
        Changes to the campaign or to its recipe, as KEY=VALUE.
    out
        The campaign's folder.
    jobs
        The most runs at once.
    policy
        Which runs to train, instead of the file's policy.
    """
    load_plugins(plugin)
    campaign = _load(file, overrides, jobs=jobs, policy=policy)
    options, out = slurm.trial_options(nproc), out and out.expanduser()
    if slurm.dry_run:
        _show_dry_run(campaign, file, out, options, json)
        return 0
    if out is None:
        raise InputError("Name the campaign's folder with --out DIR.")
    from treadle.campaign.driver import run_campaign

    run_campaign(campaign, file, out, options)
    return 0 if _show_status(out, json).is_done else EXIT_FAILED


@app.command(sort_key=1)
def status(folder: Path, /, *, json: JsonFlag = False) -> None:
    """Show the state of each run, and the winners so far."""
    _show_status(folder, json)


@app.command(sort_key=2)
def report(
    folder: Path, other: Path | None = None, /, *, out: Path | None = None, json: JsonFlag = False
) -> None:
    """Write one HTML page and its tables as CSV files.

    Parameters
    ----------
    folder
        The campaign's folder.
    other
        A second campaign, to compare with seed by seed.
    out
        The page, or a folder for it. Default: the campaign's folder.
    """
    from treadle.campaign.report.page import write_report

    second = CampaignFolder.open(other) if other else None
    page, *tables = write_report(CampaignFolder.open(folder), second, out and out.expanduser())
    text = f"Report: {page}\nTables: {', '.join(table.name for table in tables)}"
    show({"report": page, "tables": tables}, text, as_json=json)


@app.command(sort_key=3)
def audit(folder: Path, /, *, json: JsonFlag = False) -> int:
    """Rehash every kept file and recompute the rankings."""
    from treadle.campaign.audit import audit_campaign

    found = audit_campaign(CampaignFolder.open(folder))
    lines = [
        *found.problems,
        f"Audit {'failed' if found.problems else 'passed'}: {found.runs} runs, {found.files} files "
        f"({found.bytes / 2**30:.3g} GiB), {found.continuations} continuations, "
        f"{found.deletions} logged deletions, {found.rankings} ranked settings.",
    ]
    if found.code_versions > 1:
        lines.append(f"The runs were trained by {found.code_versions} versions of the code.")
    show({"passed": not found.problems, **asdict(found)}, "\n".join(lines), as_json=json)
    return EXIT_FAILED if found.problems else 0


@app.command(sort_key=4)
def cancel(folder: Path, /, *, json: JsonFlag = False) -> None:
    """Stop this campaign's driver and jobs. They save first, and `run` continues them."""
    from treadle.campaign.status import cancel_campaign

    names = cancel_campaign(CampaignFolder.open(folder))
    show({"cancelled": names}, "\n".join([f"Runs cancelled: {len(names)}", *names]), as_json=json)


@app.command(sort_key=5)
def replay(
    file: Path,
    table: Path,
    /,
    *overrides: str,
    policy: PolicyName | None = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> None:
    """Run a policy against recorded results, without training.

    Parameters
    ----------
    file
        The campaign file.
    table
        One column for each key of the grid, then seed, horizon and the metric.
    overrides
        Changes to the campaign or to its recipe, as KEY=VALUE.
    policy
        Which runs to train, instead of the file's policy.
    """
    load_plugins(plugin)
    campaign = _load(file, overrides, policy=policy)
    from treadle.campaign.grid.layout import lay_out
    from treadle.campaign.grid.replay import replay as replay_table

    layout = lay_out(campaign, file)
    layout.warn()
    chosen = Policy(campaign.policy, campaign.race)
    summary = summarise(replay_table(layout.space, chosen, table), chosen)
    show(summary.to_dict(), _describe(layout.space, summary), as_json=json)


@app.command(show=False)
def work(folder: Path, name: str | None = None, /, *, plugin: PluginFlag = ()) -> int:
    """What a campaign's jobs run: one trial, or those named on standard input."""
    from treadle.campaign.trials import worker

    load_plugins(plugin)
    opened = CampaignFolder.open(folder)
    return worker.work(opened, name) if name else worker.serve(opened)


def _load(file: Path, overrides: tuple[str, ...], **flags: object) -> Campaign:
    given = {key: value for key, value in flags.items() if value is not None}
    return Campaign.load(file, parse_overrides(overrides) | given)


def _describe(space: Space, summary: Summary) -> str:
    spent = (
        f"{summary.policy}: {summary.runs:,} runs, {summary.tokens:,} tokens "
        f"({summary.tokens / summary.full_tokens:.1%} of the full grid from scratch)"
    )
    winners = text_table(*winners_table(space, summary.winners))
    parts = [spent, winners] if summary.winners else [spent]
    for size in dict.fromkeys(lost["size"] for lost in summary.no_winner):
        of_size = f" of {size}" if size else ""
        parts.append(f"A horizon{of_size} has no winner, because every setting diverged.")
    return "\n\n".join(parts)


def _show_status(folder: Path, as_json: bool) -> "Status":
    from treadle.campaign.status import campaign_status

    found = campaign_status(CampaignFolder.open(folder))
    counts = ", ".join(f"{count:,} {state}" for state, count in found.counts.items() if count)
    idle = "No driver is running; the command that started it continues."
    mood = "Done." if found.is_done else "The driver is running." if found.has_driver else idle
    parts = [f"{counts or 'No runs'}. {mood}"]
    rows = [
        [name, run.state, run.saved_step, run.job, (run.reason or "").partition("\n")[0]]
        for name, run in found.runs.items()
        if run.state not in ("waiting", "finished")
    ]
    if rows:
        parts.append(text_table(["run", "state", "saved step", "job", "why"], rows[:_MOST_LISTED]))
    if len(rows) > _MOST_LISTED:
        parts.append(f"--json lists {len(rows) - _MOST_LISTED:,} more.")
    failed = (run for run in found.runs.values() if run.state == "failed")
    parts += [f"The log of the first that failed: {run.log}" for run in islice(failed, 1)]
    parts += [_describe(found.space, found.summary)] if found.space and found.summary else []
    best = [f"Best run of {size}: {path}" for size, path in found.best_runs.items()]
    parts += ["\n".join(best) or f"Best run: {found.best_run}"] if found.best_run else []
    show(found.to_dict(), "\n\n".join(parts), as_json=as_json)
    return found


def _show_dry_run(
    campaign: Campaign, file: Path, out: Path | None, options: SlurmOptions | None, as_json: bool
) -> None:
    from treadle.campaign.driver import dry_run
    from treadle.campaign.trials.trial import Trial, trial_job

    found = dry_run(campaign, file, out, options)
    space = found.layout.space
    horizons = [
        ({"size": size} if size else {})
        | {"horizon": horizon, "steps": cell.steps, "branch_step": cell.branch_step or None}
        for size, settings in space.arms.items()
        for horizon, cell in zip(space.horizons, space.cells[settings[0]], strict=True)
    ]
    columns = [name.replace("_", " ") for name in horizons[0]]
    result: dict[str, Any] = {
        "policy": campaign.policy,
        **asdict(found.costs[campaign.policy][1]),
        "full_tokens": space.full_tokens(),
        "jobs": found.jobs,
        "reused_runs": found.reused_runs,
        "horizons": horizons,
        "policies": {
            name: {"least": asdict(least), "most": asdict(most)}
            for name, (least, most) in found.costs.items()
        },
    }
    rows = [
        [
            name + (" (chosen)" if name == campaign.policy else ""),
            _span(*(f"{cost.runs:,}" for cost in both)),
            _span(*(short_count(cost.tokens) for cost in both)),
            _span(*(short_count(cost.disk_gib) for cost in both)),
        ]
        for name, both in found.costs.items()
    ]
    parts = [
        f"{len(space.settings):,} settings x {len(space.seeds)} seeds x "
        f"{len(space.horizons)} horizons: "
        f"{short_count(space.full_tokens())} tokens from scratch. Runs at once: {found.jobs}.",
        text_table(columns, [list(h.values()) for h in horizons]),
        text_table(["policy", "runs", "tokens", "disk, GiB"], rows),
    ]
    if found.reused_runs:
        parts.append(f"{found.reused_runs:,} runs have ended already, and will be reused.")
    if options:
        folder = CampaignFolder((out or Path("DIR")).absolute())
        trial = Trial(found.first_run, found.layout.recipe(Point(0, space.seeds[0], 0)))
        options.check_device(trial.recipe.train.device, is_dry_run=True)
        result["script"] = render_script(trial_job(folder, trial, options))
        parts.append(result["script"].rstrip())
    show(result, "\n\n".join(parts), as_json=as_json)


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"
