"""`treadle mix search`: rounds of proxies, a choice, and its confirmation.

The folder is a campaign's. Each decision is written down before it is acted on, so a search
that is started again makes none twice.
"""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.campaign.trials.runner import Runner, open_runner
from treadle.campaign.trials.trial import Trial, TrialResult
from treadle.console import note, warn
from treadle.errors import InputError, TreadleError
from treadle.files import json_sha256, read_manifest, write_json
from treadle.launch.slurm.options import SlurmOptions
from treadle.mixture.analysis import Analysis, Measurements, analyse
from treadle.mixture.definition import FEWEST_RUNS
from treadle.mixture.outcome import Outcome, Round
from treadle.mixture.outputs import FORMAT, write_outputs
from treadle.mixture.overlap import Overlap
from treadle.mixture.predictors import spearman
from treadle.mixture.preparation import Setup, with_weights
from treadle.mixture.proposals import propose_round
from treadle.mixture.targets import costs, importance
from treadle.mixture.verdict import MixtureVerdict
from treadle.recipe.migration import stored_identity
from treadle.reports.scores import read_task_scores

_Weights = dict[str, dict[str, float]]
_Ending = dict[str, Any] | str
"""A trial's metrics by target, or why it has none."""


def run_search(setup: Setup, out: Path, slurm: SlurmOptions | None = None) -> Outcome:
    if any(out.glob("jobs/*")) and not (out / "search").is_dir():
        raise InputError(f"{out} holds a campaign that is no search. Choose an empty folder.")
    with open_runner(out, setup.search, slurm) as runner:
        finished_before = len(runner.receipts)
        outcome = _Driver(setup, runner).run()
        write_outputs(outcome, out)
        if len(runner.receipts) == finished_before:
            note(f"{out} is already done: nothing was trained.")
        return outcome


class _Driver:
    def __init__(self, setup: Setup, runner: Runner) -> None:
        self._setup, self._search, self._runner = setup, setup.search, runner
        self._folder = runner.folder.path / "search"
        self._rounds: list[Round] = []
        self._costs: dict[str, list[float]] = {}

    def run(self) -> Outcome:
        self._check_identity()
        self._runner.checks.facts(self._setup.judge)  # So that only the start needs the network.
        overlap = self._decide(
            f"overlap-{self._search.overlap_tokens or 'all'}",
            lambda: asdict(self._setup.measure_overlap()),
        )
        for number in range(1, len(self._search.rounds) + 1):
            self._rounds.append(self._run_round(number))
        analysis = self._choose()
        return Outcome(
            self._setup, Overlap(**overlap), self._rounds, analysis, *self._confirm(analysis)
        )

    def _decide(self, name: str, make: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """What is on disk under `name`, after writing what `make` returns if nothing is."""
        path = self._folder / f"{name}.json"
        if not path.exists():
            content = make()
            self._folder.mkdir(exist_ok=True)
            write_json(path, {"format_version": FORMAT, "content": content})
        return dict(read_manifest(path, FORMAT)["content"])

    def _check_identity(self) -> None:
        search = self._search
        given = self._setup.first_round() if search.candidates else None
        identity = self._setup.identity()
        identity |= {"seed": str(search.seed), "list of candidates": json_sha256(given)}
        for key, before in self._decide("identity", lambda: identity).items():
            if identity.get(key) != before:
                raise self._changed(key)

    def _changed(self, what: str) -> InputError:
        return InputError(
            f"{self._runner.folder.path} holds a search with another {what}. "
            "Undo the change, or choose another folder."
        )

    def _run_round(self, number: int) -> Round:
        setup, size = self._setup, self._search.rounds[number - 1]
        predictor = self._measured().fit(self._search.predictor) if number > 1 else None

        def propose() -> _Weights:
            if predictor is None:
                return setup.first_round()
            rng = np.random.default_rng([self._search.seed, number])
            mixtures = propose_round(predictor, setup.natural, setup.caps, size, rng)
            return setup.number(number, mixtures)

        weights = self._decide(f"round-{number}", propose)
        if len(weights) != size and (number > 1 or not self._search.candidates):
            raise self._changed(f"size of round {number} ({len(weights)})")
        endings = self._decide(f"round-{number}-scores", lambda: self._train_round(number, weights))
        left_out = {}
        for name, ending in endings.items():
            if isinstance(scores := self._costs_of(name, ending), str):
                left_out[name] = scores
            else:
                self._costs[name] = scores
        shares = importance(self._search.targets)
        objective = {n: float(self._costs[n] @ shares) for n in weights if n not in left_out}
        foresight = None
        if predictor and objective:
            predicted = predictor(np.array([setup.vector(weights[name]) for name in objective]))
            foresight = spearman(predicted, np.array(list(objective.values())))
        return Round(weights, objective, left_out, foresight)

    def _costs_of(self, name: str, ending: _Ending) -> list[float] | str:
        """A run's cost on each target, or why it is left out."""
        if not isinstance(ending, str):
            found = costs(self._search.targets, ending)
            if np.isfinite(found).all():
                return found
            ending = "a score is not finite"
        warn(f"{name} is left out: {ending}")
        return ending

    def _try_first(self, trial: Trial) -> None:
        """Show that the recipe trains, and yields the metrics that were asked for."""
        pilot = self._runner.run([trial])[trial.name]
        ending = _ending(pilot)
        if not isinstance(ending, str):
            costs(self._search.targets, ending)
        elif pilot.status != "diverged":
            raise TreadleError(f"The first proxy has no score, so no other started: {ending}")

    def _train_round(self, number: int, weights: _Weights) -> dict[str, _Ending]:
        note(f"Round {number} of {len(self._search.rounds)}: {len(weights)} proxies.")
        trials = [Trial(name, with_weights(self._setup.proxy, w)) for name, w in weights.items()]
        if number == 1:
            self._try_first(trials[0])
        results = self._runner.run(trials)
        endings = {name: _ending(result) for name, result in results.items()}
        lost = {name: why for name, why in endings.items() if isinstance(why, str)}
        failed = sum(result.receipt is None for result in results.values())
        if 2 * failed > len(trials) or len(self._costs) + len(trials) - len(lost) < FEWEST_RUNS:
            name, why = next(iter(lost.items()))
            raise TreadleError(
                f"{len(lost)} of the {len(trials)} proxies of round {number} have no score, as "
                f"{name}: {why}. The same command tries the failed ones again."
            )
        return endings

    def _measured(self) -> Measurements:
        weights = {name: w for one in self._rounds for name, w in one.weights.items()}
        return Measurements(
            runs=list(self._costs),
            sources=list(self._setup.sources),
            targets=list(self._search.targets),
            mixtures=np.array([self._setup.vector(weights[name]) for name in self._costs]),
            scores=np.array(list(self._costs.values())),
            importance=importance(self._search.targets),
        )

    def _choose(self) -> Analysis:
        setup, measured = self._setup, self._measured()
        analysis = analyse(measured, self._search.predictor, setup.caps, self._search.seed)
        # Another machine rounds differently, which must not lead to new confirming runs.
        grounds = [self._costs, measured.importance.tolist(), setup.caps.tolist()]
        key = json_sha256([*grounds, self._search.predictor])[:8]
        best = self._decide(f"choice-{key}", lambda: analysis.weights)
        return replace(analysis, best=np.array([best[name] for name in setup.sources]))

    def _confirm(
        self, analysis: Analysis
    ) -> tuple[MixtureVerdict, dict[str, list[float]], _Weights]:
        setup, seeds, targets = self._setup, self._search.confirm.seeds, self._search.targets
        mixtures = setup.confirmed(analysis.weights)
        trials = {}
        for mixture, weights in mixtures.items():
            recipe = with_weights(setup.judge, weights)
            identity = json_sha256(stored_identity(recipe) | setup.judge_base)
            for seed in seeds:
                name = f"{mixture}-{identity[:6]}-seed{seed}"
                trials[mixture, seed] = Trial(name, recipe.with_overrides({"seed": seed}))
        note(f"Confirming: the chosen, natural and uniform mixtures, with {len(seeds)} seeds each.")
        results = self._runner.run(list(trials.values()))

        scored: dict[str, dict[int, list[float]]] = {mixture: {} for mixture in mixtures}
        delivered: _Weights = {}
        for (mixture, seed), trial in trials.items():
            result = results[trial.name]
            if isinstance(scores := self._costs_of(trial.name, _ending(result)), str):
                continue
            scored[mixture][seed] = scores
            if mixture not in delivered:
                last = result.run.read_metrics()[-1]
                delivered[mixture] = {s: last.get(f"share/{s}", 0.0) for s in setup.sources}
        shares = importance(targets)
        verdict = MixtureVerdict(
            {name: {s: float(c @ shares) for s, c in runs.items()} for name, runs in scored.items()}
        )
        by_target = {
            name: np.mean(list(runs.values()), axis=0).tolist()
            for name, runs in scored.items()
            if runs
        }
        return verdict, by_target, delivered


def _ending(result: TrialResult) -> _Ending:
    if result.receipt is None or result.status != "finished":
        return ": ".join(filter(None, (result.status, result.reason)))
    step = result.receipt.steps
    if not result.run.scores(step).exists():
        again = shlex.join(["treadle", "eval", str(result.run.path), f"--record={step}"])
        return f"it trained, but its evaluation failed. To see why, or to try again: {again}"
    return read_task_scores(result.run, step)
