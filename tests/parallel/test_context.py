"""Rows that are split over ranks give the losses and gradients of one process."""

import pytest

import treadle
from support.plugins import write_plugin
from support.questions import sums, write_csv
from support.runs import assert_same_training, train_on_ranks
from support.tiny import tiny_recipe
from treadle.planning.plan import plan
from treadle.plugins.registry import own_plugins

# Neither the rows nor their length divide among the ranks.
COMMON = {
    "train.steps": 10,
    "train.batch_size": 3,
    "train.micro_batch_size": 2,
    "data.seq_len": 63,
    "data.document_masking": True,
    "data.validation_fraction": 0.01,
}
EVERY_OPTION = {
    "optimizer.name": "muon",
    "train.z_loss": 1e-3,
    "train.recompute_every": 2,
    "model.window": {"size": 20, "pattern": "SL"},
    "model.rope_pattern": "RN",
    "model.qk_norm": "projection",
    "model.sinks": True,
    "model.logit_cap": 5,
    "model.tie_embeddings": False,
}
SHORT = {"train.steps": 3}
CONTEXT, SHARDED = {"parallel.context": 2}, {"parallel.context": 2, "parallel.shard": 2}
CASES = {
    "sharded": ({}, SHARDED),
    "more ranks than key heads": (EVERY_OPTION, {"parallel.context": 4}),
    "tensor": (SHORT | {"data.document_masking": False}, CONTEXT | {"parallel.tensor": 2}),
    "questions, copied": (SHORT | {"data.sources.text.path": "./sums.csv"}, CONTEXT),
    "plug-ins": (SHORT | {"objective.name": "mixed", "model.block.name": "telling"}, SHARDED),
}
PLUGIN = """
@treadle.offer("telling")
class Telling(treadle.Block):
    def forward(self, x, *context):
        x = super().forward(x, *context)
        return x, {"size": x.square().sum(dim=-1)}


@treadle.offer("mixed")
class Mixed(treadle.Objective):
    def loss(self, output):
        by_row = output.row_sums(output.log_probs()).square().sum() / 1000
        others = output.auxiliary("size")[0] + output.hidden[:, 0]
        weights = (output.batch.targets.ids % 3).float()
        return 0.5 * output.cross_entropy(weights) + by_row + output.sum(others)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("context")
    write_csv(root / "sums.csv", sums(40))
    plugin = write_plugin(root / "mixed.py", PLUGIN)
    with pytest.MonkeyPatch.context() as patch, own_plugins():
        patch.chdir(root)
        treadle.load_plugin(plugin)
        jobs = []
        for name, (job, layout) in CASES.items():
            treadle.train(tiny_recipe(root, COMMON | job), root / name / "alone")
            jobs.append((tiny_recipe(root, COMMON | job | layout), root / name / "spread"))
        treadle.train(tiny_recipe(root, COMMON), root / "moved", stop_at=2)
        for stop_at, layout in ((4, SHARDED), (6, {"parallel.context": 4})):
            jobs.append((tiny_recipe(root, COMMON | layout), root / "moved", stop_at))
        train_on_ranks(4, jobs, plugins=[plugin])
    treadle.train(tiny_recipe(root, COMMON), root / "moved")
    return root


@pytest.mark.parametrize("case", CASES)
def test_split_rows_train_as_whole_ones(runs, case):
    assert_same_training(runs / case / "spread", runs / case / "alone")


def test_a_run_goes_on_under_other_layouts(runs):
    assert_same_training(runs / "moved", runs / "sharded/alone")


def test_plan_divides_the_activations_and_the_weights(tmp_path):
    sizes = {"model": {"width": 1024, "layers": 24}, "data.seq_len": 65_536, "train.batch_size": 1}
    sizes["train.micro_batch_size"] = 1
    one = plan(tiny_recipe(tmp_path, sizes))
    eight = plan(tiny_recipe(tmp_path, sizes | {"parallel.context": 8}), 8)
    assert eight.layout == "replicate 1 x shard 1 x context 8 x tensor 1"
    for kind in ("activations", "optimizer"):
        assert eight.memory_gib[kind] == pytest.approx(one.memory_gib[kind] / 8, rel=0.1)


def test_plan_names_it_for_rows_that_fit_no_device(tmp_path):
    sizes = {"model": {"width": 4096, "layers": 32}, "data.seq_len": 131_072}
    settings = {"train.precision": "bf16", "train.batch_size": 8}
    (note,) = plan(tiny_recipe(tmp_path, sizes | settings), 8).notes
    assert note.endswith("set train.recompute_every=1 parallel.context=2.")


@pytest.mark.parametrize(
    ("layout", "devices", "message"),
    [
        ({"parallel.context": 3}, 3, r"must divide model.heads \(4\)"),
        ({"parallel.context": 4, "parallel.tensor": 2}, 8, "over parallel.tensor"),
        (SHARDED, 2, "needs 4 processes"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tmp_path, layout, devices, message):
    with pytest.raises(treadle.RecipeError, match=message):
        plan(tiny_recipe(tmp_path, layout), devices)
