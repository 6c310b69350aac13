"""`treadle rows`."""

from dataclasses import asdict
from pathlib import Path

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.step_rows import step_rows
from treadle.plugins.registry import load_plugins
from treadle.text.printable import printable


def rows(run: Path, step: int, /, *, plugin: PluginFlag = (), json: JsonFlag = False) -> None:
    """Show the rows that one step of a run trained on.

    Parameters
    ----------
    run
        The run's folder.
    step
        The update, counted from 1 as in metrics.jsonl.
    """
    load_plugins(plugin)
    found = step_rows(run, step)
    text = "\n".join(
        f"--- row {row.number}: {row.source}, epoch {row.epoch}, index {row.index}\n"
        + ("(this source has been removed or changed)" if row.text is None else row.text)
        for row in found
    )
    show({"step": step, "rows": [asdict(row) for row in found]}, printable(text), as_json=json)
