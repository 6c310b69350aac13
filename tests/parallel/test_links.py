"""The traffic that `plan` states is what ranks write to their sockets, and its times follow."""

from pathlib import Path

import pytest

from support.runs import train_on_ranks
from support.tiny import tiny_recipe
from treadle import Recipe
from treadle.planning.plan import plan

RANKS, WINDOW = 4, 4
WIDE = {"model": {"width": 192, "layers": 1, "heads": 4}, "data.seq_len": 8, "train.steps": 7}
WIDE |= {"data.validation_fraction": 0.005}
WIDE |= {"schedule.name": "constant"}  # A decay begins with a checkpoint, which would be counted.
JOBS = {
    "all-reduce": {},
    "gossip": {"gossip": {"workers": 4, "every": 2, "bits": 8}},
    "diloco": {"diloco": {"workers": 4, "every": 2}, "eval.every": WINDOW},
    "streaming": {"diloco": {"workers": 4, "every": 4, "fragments": 2}, "eval.every": WINDOW},
}
COUNTER = f'''
import pathlib, re
import treadle

@treadle.offer("count")
class Count(treadle.Hook):
    """The kernel's count of the bytes that this process writes in a window of steps."""

    def on_start(self, run):
        self.file, self.counts = run.folder.path.parent / str(run.rank), []

    def on_step(self, report):
        if report.step in (2, 2 + {WINDOW}):
            accounts = pathlib.Path("/proc/self/io").read_text()
            self.counts.append(int(re.search(r"wchar: (\\d+)", accounts)[1]))

    def on_end(self, result):
        self.file.write_text(str(self.counts[1] - self.counts[0]))
'''
LARGE = {
    "model": {"width": 2048, "layers": 16, "vocab_size": 32000},
    "tokenizer": "./absent",
    "data": {"sources": {"web": "absent"}, "seq_len": 2048, "validation_fraction": 0},
    "train": {"steps": 3000, "batch_size": 256},
}


def large(changes):
    return Recipe.from_dict(LARGE, changes)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel keeps no such count")
def test_planned_bytes_are_those_that_the_kernel_counts(tmp_path):
    plugin = tmp_path / "count.py"
    plugin.write_text(COUNTER)
    recipes = {name: tiny_recipe(tmp_path, WIDE | job) for name, job in JOBS.items()}
    jobs = [
        (recipe.model_copy(update={"hooks": {"count": {}}}), tmp_path / name / "run", None)
        for name, recipe in recipes.items()
    ]
    train_on_ranks(RANKS, jobs, [plugin])
    for name, recipe in recipes.items():
        written = sum(int((tmp_path / name / str(rank)).read_text()) for rank in range(RANKS))
        traffic, validations = plan(recipe, RANKS).traffic, WINDOW // recipe.eval.every
        planned = WINDOW * traffic.bytes_per_step + validations * traffic.bytes_per_validation
        assert written / RANKS == pytest.approx(planned, rel=0.03), name


def test_an_exchange_that_nothing_hides_adds_its_whole_time():
    recipe = large({"diloco": {"workers": 4, "every": 30, "bits": 32}})
    free, linked = plan(recipe, 32), plan(recipe, 32, bandwidth_mbit=100)
    frames = 1.5 * 4 * free.parameters / 1448
    seconds = frames * 1514 * 8 / 100e6
    assert linked.traffic.seconds_per_exchange == pytest.approx(seconds)
    assert linked.hours_waiting == pytest.approx(100 * seconds / 3600)
    assert linked.hours == pytest.approx(free.hours + linked.hours_waiting)
    assert free.hours_waiting is None


@pytest.mark.parametrize(
    ("changes", "hidden_steps"),
    [
        ({"diloco": {"workers": 4, "every": 10, "overlap": 3}}, 3),
        ({"gossip": {"workers": 4, "every": 10}}, 1),
        ({"gossip": {"workers": 4, "scheme": "atc"}, "train.micro_batch_size": 16}, 1 / 12),
        ({"parallel.replicate": 4, "train.micro_batch_size": 16}, 1 / 6),
    ],
)
def test_work_hides_an_exchange_as_far_as_they_overlap(changes, hidden_steps):
    recipe = large(changes)
    free, slow, fast = (plan(recipe, 4, bandwidth_mbit=rate) for rate in (None, 100, 1e9))
    hidden = hidden_steps * 3600 * free.hours / free.steps
    exchanges = free.steps / slow.traffic.steps_between_exchanges
    waiting = exchanges * (slow.traffic.seconds_per_exchange - hidden)
    assert 3600 * slow.hours_waiting == pytest.approx(waiting)
    assert (fast.hours, fast.hours_waiting) == (free.hours, 0)


def test_validating_unlike_workers_adds_an_all_reduce():
    never = large({"diloco": {"workers": 4, "every": 10, "fragments": 2}})
    often = never.with_overrides({"data.validation_fraction": 0.01, "eval.every": 100})
    without, with_them = (plan(recipe, 4, bandwidth_mbit=100) for recipe in (never, often))
    all_reduce = plan(large({"parallel.replicate": 4}), 4, bandwidth_mbit=100).traffic
    added = 3600 * (with_them.hours - without.hours)
    assert added == pytest.approx(30 * all_reduce.seconds_per_exchange)
    averaged = plan(often.with_overrides({"train.average.decay": 0.9}), 4).traffic
    assert averaged.bytes_per_validation == 2 * all_reduce.bytes_per_exchange


def test_each_stage_waits_by_its_own_steps():
    def waiting(changes):
        return plan(large({"gossip.workers": 4} | changes), 4, bandwidth_mbit=1000).hours_waiting

    staged = waiting({"stages": [{"from": 0.5, "batch_size": 1024}]})
    assert staged == pytest.approx((waiting({}) + waiting({"train.batch_size": 1024})) / 2)


def test_checkpoints_that_fill_the_link_are_named():
    def notes(every, interval, rate=100):
        changes = {"diloco.workers": 2, "train.batch_size": 1024}
        recipe = large(changes | {"checkpoint": {"every": every, "interval": interval}})
        return " ".join(plan(recipe, 16, bandwidth_mbit=rate).notes)

    assert "for 1h39m" in notes(500, "3h")  # Five, of 19m53s each.
    assert "checkpoint.interval" in notes(3000, "15m")
    assert notes(3000, "3h") == notes(500, "15m", rate=10_000) == ""


def test_packed_workers_are_named_in_the_layout():
    recipe = large({"diloco.workers": 4})
    assert plan(recipe, 2).layout == "4 workers, packed 2 to a device"
    assert plan(recipe, 8).layout == "workers 4 x shard 2"


def test_the_command_states_bytes_and_time(cli, tmp_path):
    file = tmp_path / "large.yaml"
    file.write_text(large({"diloco.workers": 4}).to_yaml())
    spread = ["plan", file, "--devices", "32", "--bandwidth", "100"]
    found, text = cli(*spread, "--json").json, cli(*spread).out
    assert f"{found['traffic']['bytes_per_step'] / 1e6:.3g} MB a step from each of 4" in text
    assert f"{found['hours_waiting'] / found['hours']:.0%} of it waits for the link" in text
    packed = cli("plan", file, "--bandwidth", "100", "--json").json
    assert packed["traffic"] == found["traffic"]
    assert packed["hours_waiting"] is None
    assert "--devices 4" in packed["notes"][-1]


@pytest.mark.parametrize(
    "arguments",
    [
        "--bandwidth 100",
        "--bandwidth 100 --devices 4 parallel.shard=4",
        "--bandwidth 100 --devices 4 parallel.replicate=4 parallel.expert=2 "
        "model.experts.count=4 model.experts.active=2",
        *(f"--bandwidth={rate} diloco.workers=4" for rate in ("0", "-1", "nan", "inf")),
    ],
)
def test_a_bandwidth_that_means_nothing_is_refused(cli, tmp_path, arguments):
    (tmp_path / "large.yaml").write_text(large({}).to_yaml())
    outcome = cli("plan", tmp_path / "large.yaml", *arguments.split())
    assert outcome.code == 2
    assert "--bandwidth" in outcome.err
