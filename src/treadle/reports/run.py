"""`report.html`: one run, or several side by side."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.console import short_count
from treadle.reports import page
from treadle.reports.curves import Curves, probe_plots, score_names
from treadle.reports.objectives import objective_sections
from treadle.reports.page import Html, tag
from treadle.reports.plots import swatch
from treadle.reports.run_data import RunData, read_runs
from treadle.reports.scores import SCORE_PREFIX
from treadle.reports.tables import duration, write_csv


def write_run_report(folders: Sequence[Path], out: Path) -> dict[str, dict[str, Any]]:
    """Write one page about the runs in `folders`, and return each one's headline figures."""
    runs = read_runs(folders)
    curves = Curves(runs)
    alone = len(runs) == 1
    stages = tag("p", "Dotted lines mark where a stage begins.", style="soft")
    stages = stages if curves.stage_starts else Html()
    page.write_page(
        out,
        runs[0].name if alone else f"{len(runs)} runs",
        _overview(runs[0]) if alone else _comparison(runs),
        *objective_sections(runs, curves),
        page.section("Training", curves.training(), _final_validation_hint(runs), stages),
        page.section("Validation sets", _validation_sets(runs)),
        page.section("Answers", *_under_names(runs, [_answers(run) for run in runs])),
        page.section("Samples", *_under_names(runs, [_samples(run) for run in runs])),
        page.section("Benchmarks", _scores(runs), curves.benchmarks()),
        page.section("Experts", curves.experts()),
        page.section("Quantized weights", curves.low_bit()),
        page.section("Workers", curves.gossip()),
        page.section("Data", _sources(runs), curves.data() if alone else ""),
        page.section("Layers", probe_plots(runs[0]) if alone else ""),
        page.section("Settings", *(_settings(run) for run in runs)),
    )
    return {run.name: _summary(run) for run in runs}


def write_run_table(folders: Sequence[Path], out: Path) -> dict[str, dict[str, Any]]:
    """The same as a CSV file: each run's figures, and the settings in which the runs differ."""
    runs = read_runs(folders)
    summaries, keys = {run.name: _summary(run) for run in runs}, _differing_keys(runs)
    rows = ([r.name, *summaries[r.name].values(), *map(r.settings.get, keys)] for r in runs)
    write_csv(out, ["run", *summaries[runs[0].name], *keys], rows)
    return summaries


def _differing_keys(runs: Sequence[RunData]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    first = runs[0].settings
    return [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]


def _summary(run: RunData) -> dict[str, Any]:
    speeds = [record["tokens_per_second"] for record in run.having("tokens_per_second")]
    return {
        "status": run.status,
        "steps": run.result.steps if run.result else run.last("step"),
        **{key: run.last(key) for key in ("tokens", "val_loss", "val_bits_per_byte", "test_loss")},
        "tokens_per_second": round(statistics.median(speeds)) if speeds else None,
        "train_seconds": run.last("train_seconds"),
    }


def _figures(run: RunData) -> dict[str, object]:
    summary = _summary(run)
    return {
        "status": tag("span", run.status, style=run.status),
        "steps": summary["steps"],
        "tokens": summary["tokens"] and short_count(summary["tokens"]),
        **_before_and_after(run),
        "validation loss": summary["val_loss"],
        "bits per byte": summary["val_bits_per_byte"],
        "test loss": summary["test_loss"],
        "tokens per second": summary["tokens_per_second"],
        "training time": duration(summary["train_seconds"]) if summary["train_seconds"] else None,
    }


def _before_and_after(run: RunData) -> dict[str, object]:
    """The loss before training is measured on the curve's rows, and compares only with those."""
    before, step = run.last("initial_val_loss"), run.last("model_step")
    after = next((r["val_loss"] for r in run.having("val_loss") if r["step"] == step), None)
    differs = before is not None and after != run.last("val_loss")
    return {"validation loss before": before, "after, on the same rows": after if differs else None}


def _overview(run: RunData) -> Html:
    reason = run.result and run.result.reason
    return tag("div", page.facts(_figures(run)), page.paragraph(reason) if reason else "")


def _comparison(runs: Sequence[RunData]) -> Html:
    """A row for each run: its figures, and the settings in which the runs differ."""
    figures = [_figures(run) for run in runs]
    shown = [key for key in figures[0] if any(one[key] is not None for one in figures)]
    names = [tag("span", swatch(i), run.name, style="whole") for i, run in enumerate(runs)]
    rows = [[name, *(one[key] for key in shown)] for name, one in zip(names, figures, strict=True)]
    differing = [[key, *(run.settings.get(key) for run in runs)] for key in _differing_keys(runs)]
    return tag(
        "div",
        page.table(["run", *shown], rows),
        page.section("What differs", page.table(["key", *names], differing)),
    )


def _final_validation_hint(runs: Sequence[RunData]) -> Html:
    hint = "Curves use eval.max_rows of the held-out rows, and a finished run's figures use all."
    return tag("p", hint, style="soft") if any(run.having("val_loss") for run in runs) else Html()


def _scores(runs: Sequence[RunData]) -> Html:
    """The newest value of each score."""
    rows = []
    for name in score_names(runs):
        task, _, metric = name.rpartition("/")
        key = SCORE_PREFIX + name
        for run in runs:
            for record in run.having(key)[-1:]:
                error, count = (
                    record.get(f"{key}_stderr"),
                    record.get(f"{SCORE_PREFIX}{task}/count"),
                )
                error = error and float(f"{error:.2g}")
                rows.append([run.name, task, metric, record[key], error, count, record["step"]])
    return _table(runs, ["task", "metric", "value", "standard error", "count", "step"], rows)


def _sources(runs: Sequence[RunData]) -> Html:
    rows = [
        [run.name, name, run.last(f"share/{name}"), run.last(f"epochs/{name}"), _loss(run, name)]
        for run in runs
        for name in run.names_under("share/")
    ]
    return _table(runs, ["source", "delivered share", "epochs", "validation loss"], rows)


def _validation_sets(runs: Sequence[RunData]) -> Html:
    rows = [
        [run.name, name, _loss(run, name)]
        for run in runs
        if any(key.startswith("data.validation_sets.") for key in run.settings)
        for name in run.names_under("val_loss/")
    ]
    return _table(runs, ["set", "validation loss"], rows)


def _loss(run: RunData, source: str) -> Any:
    final = run.result.val_losses if run.result else {}
    return final.get(source, run.last(f"val_loss/{source}"))


def _table(runs: Sequence[RunData], header: list[str], rows: list[list[Any]]) -> Html:
    """Rows that begin with a run's name, which is dropped where there is only one run."""
    first = 1 if len(runs) == 1 else 0
    return page.table(["run", *header][first:], [row[first:] for row in rows])


def _under_names(runs: Sequence[RunData], parts: list[Html]) -> list[Html]:
    if len(runs) == 1:
        return parts
    return [tag("div", tag("h3", r.name), p) for r, p in zip(runs, parts, strict=True) if p]


def _samples(run: RunData) -> Html:
    texts = [
        page.preformatted(sample["prompt"], tag("mark", sample["text"]))
        for sample in run.samples.get("samples", [])
    ]
    hint = tag("p", "The model wrote the marked text.", style="soft")
    return tag("div", hint, *texts) if texts else Html()


def _answers(run: RunData) -> Html:
    columns = ["question", "reference", "before", "after"]
    rows = [[answer.get(key) for key in columns] for answer in run.samples.get("answers", [])]
    return tag("div", page.table(columns, rows), style="even") if rows else Html()


def _settings(run: RunData) -> Html:
    if not run.folder.recipe.is_file():
        return Html()
    setup = run.result.hardware | run.result.versions if run.result else {}
    return page.folded(
        f"{run.name}: recipe, hardware and versions",
        page.preformatted(run.folder.recipe.read_text(encoding="utf-8", errors="replace")),
        page.table(["", ""], [[key, str(value)] for key, value in setup.items()]),
    )
