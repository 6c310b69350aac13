"""`treadle report`."""

from pathlib import Path

from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.output import JsonFlag, show
from treadle.errors import InputError
from treadle.ownership import require_replaceable
from treadle.reports.page import SUFFIXES
from treadle.reports.run import write_run_report, write_run_table
from treadle.reports.tables import text_table
from treadle.run_folder import RunFolder


def report(*runs: Path, out: Path | None = None, as_json: JsonFlag = False) -> None:
    """Write one self-contained HTML page about one run, or several side by side.

    Parameters
    ----------
    runs
        Run folders, finished or not.
    out
        The page, or a .csv file for a row about each run. Default: the run's own report.html, or
        comparison.html for several runs.
    """
    for run in runs:
        if CampaignFolder(run).manifest.exists():
            raise InputError(
                f"{run} holds many runs. Use `treadle campaign report`, or name some of those in "
                f"{run / 'runs'}."
            )
    if out is None:
        out = RunFolder(runs[0]).report if len(runs) == 1 else Path("comparison.html")
    out, suffix = out.expanduser(), out.suffix.lower()
    if out.is_dir() or suffix not in (*SUFFIXES, ".csv"):
        raise InputError(f"--out must name an HTML file or a CSV file, not {out}.")
    if not any(out == run.report and run.holds_run() for run in map(RunFolder, runs)):
        require_replaceable(out)
    summaries = (write_run_table if suffix == ".csv" else write_run_report)(runs, out)
    columns = ["status", "steps", "tokens", "val_loss"]
    rows = ([name, *(summary[key] for key in columns)] for name, summary in summaries.items())
    text = f"{text_table(['run', *columns], rows)}\nWrote {out}"
    show({"report": out, "runs": summaries}, text, as_json=as_json)
