"""Whole commands on the stand-in driver: crashes, peak memory and waits, and never a value."""

import json
from functools import partial

import pytest
import torch
from sitecustomize import cudnn_shapes, launches, waits
from torch._dynamo.utils import counters

import treadle
from support import questions
from support.evals import hellaswag_rows, write_rows
from support.tiny import tiny_recipe, write_corpus
from treadle.formats.hugging_face.writer import write_model
from treadle.kernels.cuda.graphs import capture
from treadle.model.init import RandomWeights
from treadle.recipe.model import Model
from treadle.run_folder import RunFolder

GIB = 1 << 30
# Llama 3's heads: of size 128, and four to a key head.
SHAPE = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 1, "head_dim": 128, "ffn": 256}
ON_GPU = {"model": SHAPE, "data.seq_len": 256, "train.precision": "auto", "train.compile": "auto"}
MASKED = {"data.document_masking": True}
COMPILED = {"train.compile": True}
cards = pytest.mark.cards


def write_recipe(folder, changes):
    (folder / "recipe.yaml").write_text(tiny_recipe(folder, ON_GPU | changes).to_yaml())
    return folder / "recipe.yaml"


def assert_finished_on_cuda(outcome, run):
    assert outcome.code == 0, outcome.err
    result = RunFolder(run).read_result()
    assert (result.status, result.hardware["device"]) == ("finished", "cuda")
    assert (run / "model/model.safetensors").exists()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("base"), Model(**SHAPE, vocab_size=272)
    weights = RandomWeights(model.shape(), model.init, seed=0)
    write_model(folder, model.shape(), weights, questions.chat_tokenizer(None), context=32_768)
    return folder


DILOCO = {"every": 4, "fragments": 2, "overlap": 1, "density": 0.5}
JOBS = [
    pytest.param({}, id="adamw"),
    pytest.param({"optimizer.name": "muon", "train.recompute_every": 1}, id="muon"),
    pytest.param({"quantize.levels": 17}, id="levels"),
    pytest.param({"gossip.workers": 4}, id="gossip"),
    pytest.param({"diloco": DILOCO}, id="diloco", marks=cards(90)),
    pytest.param({"float8.recipe": "rowwise"}, id="float8"),
    pytest.param({"float8.recipe": "tensorwise", "model.ffn": 100}, id="tensorwise"),
    pytest.param(MASKED, id="masked"),
    pytest.param(MASKED | COMPILED, id="compiled", marks=cards(75, 80)),
    pytest.param(COMPILED, id="compiled without a mask", marks=cards(90)),
]


@pytest.mark.parametrize("job", JOBS)
def test_pretraining_validates_saves_and_resumes(tmp_path, cli, job):
    watched = {"eval.every": 4, "checkpoint.every": 3, "logging.probe_every": 6}
    command = ("train", write_recipe(tmp_path, job | watched), "--out", tmp_path / "run")
    stopped = cli(*command, "--stop-at", 5)
    assert stopped.code == 75, stopped.err
    resumed = cli(*command)
    assert_finished_on_cuda(resumed, tmp_path / "run")
    assert "Continuing from" in resumed.err
    assert len(cudnn_shapes) <= 2  # The run's, and that of the check before it.
    assert "goes without" not in stopped.err + resumed.err


@pytest.mark.parametrize("job", JOBS)
def test_the_host_does_not_wait_between_logged_steps(tmp_path, job):
    class Count(treadle.Hook):
        so_far = []

        def on_step(self, report):
            self.so_far.append(waits())

    recipe = tiny_recipe(tmp_path, ON_GPU | job | {"logging.every": 100})
    treadle.train(recipe, tmp_path / "run", hooks=[Count()])
    assert Count.so_far[2] == Count.so_far[7] < Count.so_far[-1]


@pytest.mark.parametrize(
    "settings", [[], pytest.param(["lora.rank=4", "train.recompute_every=1"], marks=cards(80))]
)
def test_fine_tuning_on_short_and_long_batches(tmp_path, cli, base, settings):
    rows = [(f"{n}?", "Yes" + "!" * length) for n, length in enumerate([1, 9, 20, 300, 700] * 4)]
    path = questions.write_csv(tmp_path / "qa.csv", rows)
    settings = [*settings, "train.batch_size=2", "train.steps=16", "logging.samples=1"]
    assert_finished_on_cuda(
        cli("finetune", base, path, *settings, "--out", tmp_path / "run"), tmp_path / "run"
    )
    assert not cudnn_shapes


@cards(90)
@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=pytest.mark.acceptance)]
)
def test_compiled_fine_tuning_and_its_validation_take_a_few_graphs(
    tmp_path, cli, base, monkeypatch, backend
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    rows = [(f"{n}?", "Yes" + "!" * (n * n % 211)) for n in range(200)]
    path = questions.write_csv(tmp_path / "qa.csv", rows)
    settings = ["train.compile=true", "lora.rank=4", "train.batch_size=2", "train.steps=40"]
    torch._dynamo.reset()
    counters.clear()
    outcome = cli("finetune", base, path, *settings, "eval.every=10", "--out", tmp_path / "run")
    assert_finished_on_cuda(outcome, tmp_path / "run")
    lengths = RunFolder(tmp_path / "run").read_result().hardware["padded_lengths"]
    assert 1 < len(lengths) <= 4
    # One is the check's. Each length has at most two for training, since the first block's input
    # takes no gradient, and one for validation, which also has the full size.
    assert 2 * len(lengths) + 1 < counters["stats"]["unique_graphs"] <= 3 * len(lengths) + 2
    assert not counters["graph_break"]
    assert not cudnn_shapes


@cards(80)
def test_auto_backs_off_when_another_program_holds_most_of_the_memory(tmp_path, cli):
    sizes = {"model": {"width": 512, "layers": 8}, "data.seq_len": 1024, "train.batch_size": 64}
    recipe = write_recipe(tmp_path, sizes | {"train.steps": 3})
    others = torch.empty(torch.cuda.mem_get_info()[0] - 4 * GIB, dtype=torch.uint8, device="cuda")
    outcome = cli("train", recipe, "--out", tmp_path / "run")
    del others
    assert_finished_on_cuda(outcome, tmp_path / "run")
    assert outcome.err.count("memory ran out in step 1") == 2
    assert RunFolder(tmp_path / "run").read_result().hardware["micro_batch_size"] == 16


@cards(90)
@pytest.mark.parametrize("job", [{"optimizer.name": "muon"}, MASKED, {"gossip.workers": 4}])
def test_a_graph_leaves_the_host_few_launches(tmp_path, capsys, job):
    class Count(treadle.Hook):
        so_far = []

        def on_step(self, report):
            self.so_far.append(launches())

    recipe = tiny_recipe(tmp_path, ON_GPU | job | {"logging.every": 100})
    treadle.train(recipe, tmp_path / "run", hooks=[Count()])
    assert "goes without" not in capsys.readouterr().err
    assert Count.so_far[3] - Count.so_far[2] < 15


@cards(90)
def test_an_old_graph_takes_no_workspace_of_a_new_one_along():
    x = torch.zeros(64, 64, device="cuda")
    graphs = [capture([lambda: x @ x])]
    with_one = torch.cuda.memory_allocated()
    graphs.append(capture([lambda: x @ x]))
    del graphs[0]
    assert torch.cuda.memory_allocated() == with_one


@cards(90)
def test_a_model_that_waits_goes_on_without_a_graph(tmp_path, cli, monkeypatch):
    def norm(x, *rest, real=torch.nn.functional.rms_norm, **options):
        return real(x, *rest, **options) + 0 * x.sum().item()

    monkeypatch.setattr(torch.nn.functional, "rms_norm", norm)
    outcome = cli("train", write_recipe(tmp_path, {}), "--out", tmp_path / "run")
    assert_finished_on_cuda(outcome, tmp_path / "run")
    assert "goes without a CUDA graph, since it fails" in outcome.err


def test_scoring_and_generating_give_cudnn_no_shape(tmp_path, cli, base):
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(8))
    asked = questions.write_csv(tmp_path / "qa.csv", questions.sums(4))
    text = write_corpus(tmp_path / "text.jsonl", documents=20)
    tasks = [f"--task={task}" for task in (f"hellaswag={swag}", f"loss={text}", f"mine={asked}")]
    for command in (["eval", base, *tasks], ["generate", base, "The", "--max-tokens", 9]):
        before = waits()
        outcome = cli(*command)
        assert outcome.code == 0, outcome.err
        assert waits() > before, "it did not run on the device"
    assert not cudnn_shapes


def test_a_long_masked_row_takes_linear_memory(tmp_path, cli):
    """One byte for each pair of its tokens would be 4 GiB, in a step, a probe or a validation."""
    write_corpus(tmp_path / "corpus.jsonl", documents=4000)
    long = {"data.seq_len": 65_536, "train.batch_size": 1, "train.steps": 2}
    long |= {"logging.probe_every": 2, "data.validation_fraction": 0.3}
    recipe = write_recipe(tmp_path, MASKED | long)
    assert_finished_on_cuda(cli("train", recipe, "--out", tmp_path / "run"), tmp_path / "run")
    assert torch.cuda.max_memory_allocated() < 3 * GIB


@cards(80)
@pytest.mark.parametrize(
    "job", [{}, MASKED | {"train.compile": False}, COMPILED, {"train.recompute_every": 1}]
)
def test_planned_memory_is_near_the_peak(tmp_path, cli, job):
    sizes = {"model": {"width": 512, "layers": 8}, "data.seq_len": 1024, "train.batch_size": 16}
    recipe = write_recipe(tmp_path, sizes | job | {"train.steps": 3})
    assert_finished_on_cuda(cli("train", recipe, "--out", tmp_path / "run"), tmp_path / "run")
    planned = cli("plan", recipe, "--json").json["memory_per_device_gib"]
    assert planned == pytest.approx(torch.cuda.max_memory_allocated() / GIB, rel=0.15)


@cards(90)
def test_float8_types_that_the_card_cannot_multiply_are_refused_at_the_start(tmp_path, cli):
    recipe = write_recipe(tmp_path, {"float8.recipe": "tensorwise", "float8.weight.dtype": "e5m2"})
    outcome = cli("train", recipe, "--out", tmp_path / "run")
    assert (outcome.code, "e5m2" in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "run/recipe.yaml").exists()


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"parallel.shard": 2, "optimizer.name": "muon"}, id="shards"),
        pytest.param({"parallel.replicate": 2, "quantize.levels": 3}, id="copies", marks=cards(75)),
        pytest.param({"parallel.tensor": 2, "model.kv_heads": 2}, id="tensor", marks=cards(80)),
        pytest.param({"gossip.workers": 4}, id="gossip", marks=cards(80)),
        pytest.param({"diloco": DILOCO | {"workers": 2}}, id="diloco", marks=cards(90)),
    ],
)
def test_two_ranks_go_on_from_one(tmp_path, cli, layout):
    spread = {key: value for key, value in layout.items() if key.startswith("parallel")}
    alone = {key: value for key, value in layout.items() if key not in spread}
    command = ("train", write_recipe(tmp_path, alone | {"eval.every": 4}))
    assert cli(*command, "--out", tmp_path / "run", "--stop-at", 5).code == 75
    overrides = [f"{key}={value}" for key, value in spread.items()]
    outcome = cli(*command, *overrides, "--out", tmp_path / "run", "--nproc", 2)
    assert_finished_on_cuda(outcome, tmp_path / "run")
    assert json.loads((tmp_path / "run/result.json").read_text())["hardware"]["processes"] == 2


@cards(90)
def test_each_path_of_the_doctor_runs_and_none_passes_for_a_check_of_numbers():
    from treadle.doctor.fast_paths import fast_paths
    from treadle.doctor.trial import try_path

    statuses = [try_path(path).status for path in fast_paths() if path.device == "cuda"]
    assert statuses == ["differs"] * 14
