"""`treadle mix`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, TrialNprocFlag
from treadle.console import short_count
from treadle.errors import EXIT_FAILED, InputError
from treadle.launch.slurm.options import SlurmOptions
from treadle.mixture.clustering.settings import ClusterSettings
from treadle.mixture.definition import PredictorName, Search
from treadle.plugins.registry import load_plugins
from treadle.reports.tables import text_table
from treadle.sections.fields import parse_count

if TYPE_CHECKING:
    from treadle.mixture.preparation import Setup

_Switch = Annotated[bool, Parameter(negative="")]
_USUAL_CLUSTERING = ClusterSettings()

app = App(name="mix", help="Search for the best data mixture.")


@app.command(sort_key=0)
def cluster(
    *inputs: str,
    out: Path,
    settings: Annotated[ClusterSettings, Parameter(name="*")] = _USUAL_CLUSTERING,
    regroup: _Switch = False,
    json: JsonFlag = False,
) -> None:
    """Cluster documents into sources, by their embeddings.

    Parameters
    ----------
    inputs
        Files, folders or globs of text, JSONL or Parquet.
    out
        The folder for the clusters.
    regroup
        Replace the folder's clusters with those of other settings, and keep its embeddings.
    """
    from treadle.mixture.clustering.cluster import cluster_documents

    if not inputs:
        raise InputError("Name the documents: treadle mix cluster INPUT... --out DIR")
    out = out.expanduser()
    result = cluster_documents(inputs, out, settings, regroup=regroup)
    rows = [
        (name, one["documents"], one["bytes"], " ".join(one["words"][:6]))
        for name, one in result["clusters"].items()
    ]
    lines = [
        text_table(["source", "documents", "bytes", "keywords"], rows),
        f"Pruned {result['pruned']:,} of {result['documents']:,} documents."
        * bool(result["pruned"]),
        f"Samples: {out / 'clusters.json'}\nFor a recipe: {out / 'sources.yaml'}",
    ]
    show(result, "\n".join(filter(None, lines)), as_json=json)


@app.command(sort_key=1)
def search(
    file: Path,
    /,
    *,
    out: Path | None = None,
    jobs: int | None = None,
    slurm: SlurmFlags = NO_SLURM,
    nproc: TrialNprocFlag = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int:
    """Train proxy models on many data mixtures, choose one and confirm it; or go on doing so.

    With --dry-run, tokenize the pool and show its sizes, its overlap with the targets and the
    cost, but train nothing.

    Parameters
    ----------
    file
        The search file.
    out
        The search's folder.
    jobs
        The most proxies at once.
    """
    load_plugins(plugin)
    definition = Search.load(file)
    if jobs is not None:
        if jobs < 1:
            raise InputError("--jobs must be at least 1.")
        definition = definition.model_copy(update={"jobs": jobs})
    options, out = slurm.trial_options(nproc), out and out.expanduser()
    if out is None and not slurm.dry_run:
        raise InputError("Name the search's folder with --out DIR.")
    from treadle.mixture.outcome import SOURCE_COLUMNS
    from treadle.mixture.preparation import set_up
    from treadle.mixture.search import run_search

    try:
        if out:
            edition = CampaignFolder(out).edition()
            definition = definition.in_edition(edition, definition.proxy_recipe())
        setup = set_up(definition)
    except InputError as error:
        raise type(error)(f"{file}: {error}") from error
    if slurm.dry_run or out is None:
        _show_dry_run(setup, out or Path("DIR"), options, json)
        return 0
    outcome = run_search(setup, out, options)
    summary = outcome.summary()
    lines = [
        text_table(SOURCE_COLUMNS, map(_to_four_places, outcome.source_rows())),
        _predictor_line(summary),
        *outcome.verdict.sentences(),
        *outcome.cautions(),
        f"For a recipe: {out / 'sources.yaml'}\nReport: {out / 'report.html'}",
    ]
    show(summary, "\n".join(lines), as_json=json)
    comparisons = summary["verdict"]["against"].values()
    return EXIT_FAILED if any(one["gain"] is None for one in comparisons) else 0


@app.command(sort_key=2)
def fit(
    *,
    mixtures: Path,
    scores: Path,
    source: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = (),
    target: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = (),
    predict: Path | None = None,
    predictor: PredictorName = "gp",
    maximize: _Switch = False,
    budget: str | None = None,
    sizes: Path | None = None,
    max_epochs: float | None = None,
    json: JsonFlag = False,
) -> None:
    """Choose a mixture from runs that were trained elsewhere.

    Parameters
    ----------
    mixtures
        A table of each run's name and its weight for each source.
    scores
        A table of each run's name and its scores.
    source
        A column of weights; repeat it for each. Default: those that add up to one total.
    target
        A column of scores. Repeat it for the mean of several. Default: the mean of all.
    predict
        A table of other mixtures, whose scores to predict.
    predictor
        A Gaussian process, LightGBM or ridge regression, fitted to each target.
    maximize
        More is better, as with accuracies.
    budget
        The tokens of the final run, such as 100B, to divide among the sources.
    sizes
        A table with the columns source and tokens, to cap the repeats within the budget.
    max_epochs
        The most epochs over any source, with --sizes. Default: 4.
    """
    from treadle.mixture.fit import fit_tables

    try:
        tokens = parse_count(budget)
    except ValueError as error:
        raise InputError(f"--budget: {error}.") from None
    result = fit_tables(
        mixtures,
        scores,
        sources=source,
        targets=target,
        predict=predict,
        predictor=predictor,
        maximize=maximize,
        budget=tokens,
        sizes=sizes,
        max_epochs=max_epochs,
    )
    columns = {"weight": result["best"]} | ({"tokens": result["tokens"]} if tokens else {})
    rows = ([name, *(column[name] for column in columns.values())] for name in result["best"])
    lines = [
        text_table(["source", *columns], map(_to_four_places, rows)),
        _predictor_line(result),
        f"Its score is predicted to be {result['best_prediction']:.4f}. Train it to confirm that.",
    ]
    if predict:
        predictions = zip(result["predicted_rows"], result["predictions"], strict=True)
        lines.append("\n" + text_table(["mixture", "predicted"], predictions))
    show(result, "\n".join(lines), as_json=json)


def _show_dry_run(setup: "Setup", out: Path, slurm: SlurmOptions | None, as_json: bool) -> None:
    from treadle.campaign.trials.folder import CampaignFolder
    from treadle.campaign.trials.trial import Checks, Trial, trial_job
    from treadle.launch.slurm.script import render_script
    from treadle.mixture.weights import apportion

    for recipe in (setup.proxy, setup.judge):
        Checks(slurm, is_dry_run=True).facts(recipe)
    definition, overlap, first = setup.search, setup.measure_overlap(), setup.first_round()
    proxies, judges = len(first) + sum(definition.rounds[1:]), 3 * len(definition.confirm.seeds)
    result: dict[str, Any] = {
        "runs": proxies + judges,
        "tokens": proxies * setup.proxy_tokens + judges * setup.judge_tokens,
        "pool_tokens": setup.sizes,
        "caps": setup.named(setup.caps),
        "overlap": asdict(overlap),
        "candidates": {
            name: {"weights": weights, "tokens": apportion(weights, definition.budget)}
            for name, weights in first.items()
        },
    }
    rows = (
        [name, size, float(natural), float(cap), *(found[name] for found in overlap.found.values())]
        for (name, size), natural, cap in zip(
            setup.sizes.items(), setup.natural, setup.caps, strict=True
        )
    )
    header = ["source", "tokens", "natural", "cap", *(f"holds of {t}" for t in overlap.found)]
    lines = [
        text_table(header, map(_to_four_places, rows)),
        f"{proxies} proxies of {short_count(setup.proxy_tokens)} tokens and {judges} confirming "
        f"runs of {short_count(setup.judge_tokens)}: {short_count(result['tokens'])} in all.",
    ]
    if slurm:
        job = trial_job(
            CampaignFolder(out.absolute()), Trial(next(iter(first)), setup.proxy), slurm
        )
        result["script"] = render_script(job)
        lines.append(result["script"].rstrip())
    show(result, "\n".join(lines), as_json=as_json)


def _predictor_line(summary: dict[str, Any]) -> str:
    correlation = "undefined" if summary["spearman"] is None else f"{summary['spearman']:.3f}"
    return (
        f"Cross-validated Spearman: {correlation} ({summary['predictor']}, {summary['runs']} runs)."
    )


def _to_four_places(row: Any) -> list[object]:
    return [f"{cell:.4f}" if isinstance(cell, float) else cell for cell in row]
