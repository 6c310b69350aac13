"""The files that a finished search leaves for people and other programs."""

from pathlib import Path

from treadle.files import to_json
from treadle.mixture.outcome import SOURCE_COLUMNS, Outcome
from treadle.mixture.report import write_search_report
from treadle.ownership import remove_output, write_output
from treadle.reports.tables import write_csv

FORMAT = 1


def write_outputs(outcome: Outcome, out: Path) -> None:
    write_output(out / "sources.yaml", outcome.sources_yaml())
    write_csv(out / "tokens.csv", SOURCE_COLUMNS, outcome.source_rows())
    if data_path := outcome.megatron_data_path():
        write_output(out / "data-path.txt", data_path + "\n")
    else:
        remove_output(out / "data-path.txt")
    measured = outcome.analysis.measured
    for name, columns, values in (
        ("mixtures", measured.sources, measured.mixtures),
        ("scores", measured.targets, measured.scores),
    ):
        rows = ([run, *row] for run, row in zip(measured.runs, values.tolist(), strict=True))
        write_csv(out / f"{name}.csv", ["run", *columns], rows)
    write_search_report(outcome, out / "report.html")
    summary = {"format_version": FORMAT, **outcome.summary()}
    write_output(out / "mixture.json", to_json(summary, indent=2) + "\n")
