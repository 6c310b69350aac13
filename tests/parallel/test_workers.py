"""Independent workers give one result packed, spread and sharded, and wait only at exchanges."""

import pytest
import torch

import treadle
from support.questions import sums, write_csv
from support.runs import metrics, tensors, train_on_ranks
from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder

# Three rows for each worker divide neither among two shards nor into passes of two.
COMMON = {"train.steps": 10, "train.batch_size": 6, "train.micro_batch_size": 2, "eval.every": 3}
COMMON |= {"model.layers": 1, "data.validation_fraction": 0.02}
STREAMING = {"workers": 2, "every": 6, "fragments": 2, "overlap": 2}
JOBS = {
    "exact": {
        "diloco": {"workers": 2, "every": 3, "bits": 32},
        "data.sources.sums": {"path": "sums.csv", "weight": 1},  # Rows of unequal lengths.
        "data.sources.text.weight": 1,
        "data.seq_len": 64,
        "data.validation_fraction": 0.1,
        "train.average.decay": 0.5,
    },
    "streaming": {"diloco": STREAMING, "optimizer.name": "muon"},
    "sparse experts": {
        "diloco": STREAMING | {"density": 0.25, "bits": 2},
        "model.experts": {"count": 3, "active": 2},
    },
    "gossip": {"gossip": {"workers": 2, "every": 3, "bits": 4, "scheme": "atc"}},
}
TWO_ON_A_RANK = {
    "four": {"diloco": STREAMING | {"workers": 4}, "train.batch_size": 4},
    "four gossiping": {"gossip": {"workers": 4, "every": 2, "bits": 8}, "train.batch_size": 4},
}
# Where so many ranks stop. A message of `STREAMING` is under way at step 4, and none is at step 8.
MOVES = {2: 4, 4: 8}
WHOLE = {2: ["streaming", *TWO_ON_A_RANK], 4: ["streaming"], "moved": list(JOBS)}

# Messages leave at steps 4 and 8, and are needed at 6 and 10.
HELD = {"diloco.every": 8, "train.steps": 20, "eval.every": 1, "checkpoint.every": 1}
HELD |= {"checkpoint.interval": 0.001, "checkpoint.keep": 9}
HOLD = '''
import pathlib, signal, time
import treadle
from treadle.training import early_meeting

@treadle.offer("hold")
class Hold(treadle.Hook):
    """Each worker in turn stands still, until the other is one step from ending an exchange."""

    def on_start(self, run):
        self.worker, self.folder = 2 * run.rank // run.world_size, run.folder.path.parent
        self.is_last_rank = run.rank == run.world_size - 1

    def on_step(self, report):
        (self.folder / f"{self.worker} took {report.step}").touch()
        if (self.worker, report.step) == (1, 1):
            self.wait_for("0 took 5")
        if (self.worker, report.step) == (0, 7):
            self.wait_for("1 took 9")
        if (self.worker, report.step) == (1, 8):
            report.stop_reason = "enough"

    def wait_for(self, name):
        deadline = time.monotonic() + 120
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline, f"never: {name}"
            time.sleep(0.01)

@treadle.offer("preempt")
class Preempt(Hold):
    """One rank gets a signal, when the other worker is ahead and has sent its message."""

    def on_step(self, report):
        early_meeting.LOOK_SECONDS = 0
        (self.folder / f"{self.worker} took {report.step}").touch()
        if (self.is_last_rank, report.step) == (True, 1):
            self.wait_for("0 took 4")
            signal.raise_signal(signal.SIGUSR1)
        if (self.worker, report.step) == (0, 4):
            self.wait_for("run/.stopping")
'''


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workers")
    write_csv(root / "sums.csv", sums(40))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        every = JOBS | TWO_ON_A_RANK
        recipes = {name: tiny_recipe(root, COMMON | job) for name, job in every.items()}
    for name, recipe in recipes.items():
        treadle.train(recipe, root / name / "packed")
    plugin = root / "hold.py"
    plugin.write_text(HOLD)
    held = recipes["streaming"].with_overrides(HELD).model_copy(update={"hooks": {"hold": {}}})
    preempted = held.model_copy(update={"hooks": {"preempt": {}}})
    for ranks, stop_at in MOVES.items():
        jobs = [(recipes[name], root / name / str(ranks), None) for name in WHOLE[ranks]]
        jobs += [(recipes[name], root / name / "moved", stop_at) for name in JOBS]
        jobs += [(preempted, root / f"preempted {ranks}/run", None)]
        train_on_ranks(ranks, [*jobs, (held, root / f"held {ranks}/run", None)], [plugin])
    for name in JOBS:
        treadle.train(recipes[name], root / name / "moved")
    return root


@pytest.mark.parametrize(
    ("job", "placement"), [(job, str(where)) for where, jobs in WHOLE.items() for job in jobs]
)
def test_a_placement_matches_packed_workers(root, job, placement):
    """A moved run is spread first, then sharded, and packed at its end."""
    packed, placed = root / job / "packed", root / job / placement
    lines = RunFolder(packed).read_metrics()
    for key in {key for line in lines for key in line} - {"tokens_per_second"}:
        tolerance = 1e-4 if "loss" in key else 2e-3
        assert metrics(placed, key) == pytest.approx(metrics(packed, key), abs=tolerance), key
    ours, theirs = tensors(packed), tensors(placed)
    assert ours.keys() == theirs.keys()
    errors = torch.cat([(ours[key] - theirs[key]).abs().flatten() for key in ours])
    assert errors.quantile(1.0 if job == "exact" else 0.99) < 2e-5


@pytest.mark.parametrize("ranks", MOVES)
def test_between_exchanges_no_worker_waits_for_another(root, ranks):
    """Not for a message, a line of metrics, a validation, a checkpoint or a wish to stop."""
    run = RunFolder(root / f"held {ranks}/run")
    assert (run.read_result().steps, run.read_result().reason) == (10, "enough")
    assert metrics(run.path, "step") == list(range(1, 11))
    assert run.checkpoint_steps() == [6, 10]


@pytest.mark.parametrize("ranks", MOVES)
def test_a_signal_to_one_rank_stops_all_before_their_next_exchange(root, ranks):
    run = RunFolder(root / f"preempted {ranks}/run")
    assert run.checkpoint_steps() == [5]
    assert metrics(run.path, "loss") == pytest.approx(
        metrics(root / f"held {ranks}/run", "loss")[:5]
    )
    assert not (run.path / ".stopping").exists()
