"""Each original trains, with nothing changed but sizes and paths."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.imports import offline_wandb, original, rates
from support.paths import reference
from support.questions import QWEN_STYLE, sums, write_csv, write_model
from support.slurm import wait_until
from support.tiny import write_corpus
from treadle.data.tokens.megatron import write_index
from treadle.importers.detect import read_recipe
from treadle.recipe.schema import Recipe
from treadle.recipe.yaml_files import read_yaml
from treadle.run_folder import RunFolder

pytestmark = pytest.mark.external


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", QWEN_STYLE)


def train(cli, job, out, overrides):
    """The run, once it has finished at the imported rates."""
    assert cli("train", original(job), *overrides, "--out", out, "--json").json["val_loss"] > 0
    run = RunFolder(out)
    expected = rates(Recipe.load(run.recipe))
    logged = {line["step"]: line["lr"] for line in run.read_metrics() if "lr" in line}
    assert len(expected) in logged
    assert logged == {step: pytest.approx(expected[step - 1]) for step in logged}
    return run


def write_ids(path, seed, extra=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = [*np.random.default_rng(seed).integers(97, 105, 2000), *extra]
    np.array(ids, np.uint16).tofile(path)
    return len(ids)


def test_continued_pretraining(cli, tmp_path, base):
    """Compiled, in float8, and with the benchmarks in a process of their own."""
    for number, source in enumerate(
        json.loads(original("continued").read_text())["data"]["sources"]
    ):
        (folder := tmp_path / source["path"].lstrip("/")).mkdir(parents=True)
        write_corpus(folder / "text.chunk.00.jsonl", seed=number)
    (evals := tmp_path / "datasets" / "eval").mkdir()
    for file in reference("data/evals").glob("*.jsonl"):
        (evals / file.name).write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
    paths = [f"relocate=/={tmp_path}", f"model.from={base}", f"tokenizer={base}"]
    sizes = ["train.steps=3", "train.batch_size=4", "data.seq_len=32", "schedule.warmup_steps=1"]
    run = train(cli, "continued", tmp_path / "run", paths + sizes)
    recipe = Recipe.load(run.recipe)
    assert (recipe.train.compile, recipe.float8.recipe) == (True, "rowwise_with_gw_hp")
    wait_until(run.scores(3).exists, "the separate evaluation")
    assert {"hellaswag", "nq", "simpleqa_wiki", "simpleqa_wiki_nll"} <= set(
        read_yaml(run.scores(3))
    )
    assert list(run.path.glob("tensorboard/events*"))


def test_fine_tuning(cli, tmp_path, base, monkeypatch):
    questions = sums(120)
    paths = [
        f"model.from={base}",
        f"data.sources.train.path={write_csv(tmp_path / 'train.csv', questions[:100])}",
        f"data.test={write_csv(tmp_path / 'test.csv', questions[100:])}",
    ]
    sizes = ["train.steps=16", "train.batch_size=4", "data.seq_len=128"]
    with offline_wandb(monkeypatch, tmp_path):
        run = train(cli, "qa", tmp_path / "run", paths + sizes)
    assert run.read_result().test_loss > 0
    assert list(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert list(run.path.glob("profile/*"))


def test_low_bit_pretraining(cli, tmp_path):
    """From all 310 files, whose EOS lies beyond the tokenizer."""
    for number, name in enumerate(read_yaml(original("low-bit"))["data"]["paths"]):
        write_ids(tmp_path / name.removeprefix("data/"), number, extra=[50277])
    sizes = ["model.width=32", "model.layers=1", "model.heads=2", "model.ffn=64"]
    sizes += ["train.steps=3", "train.batch_size=4", "data.seq_len=16"]
    run = train(
        cli, "low-bit", tmp_path / "run", [f"relocate=data={tmp_path}", "tokenizer=bytes", *sizes]
    )
    weights = load_file(run.model / "model.safetensors")
    assert 9 <= len(weights["model.layers.0.mlp.down_proj.weight"].unique()) <= 17
    assert len(weights["lm_head.weight"]) == 50304


def import_search(cli, folder, base):
    for cluster in range(1, 21):
        length = write_ids(folder / "indexed" / f"cluster_{cluster}.bin", cluster)
        write_index(folder / "indexed" / f"cluster_{cluster}.idx", [length], np.dtype(np.uint16))
    target = write_corpus(folder / "target.jsonl", documents=8)
    paths = [f"relocate=indexed={folder}/indexed", f"model.from={base}", "tokenizer=null"]
    sizes = ["train.steps=2", "train.batch_size=2", "data.seq_len=16", "budget=10K", "rounds=[64]"]
    overrides = [*paths, f"targets={{text: {target}}}", *sizes, "confirm.seeds=[1,2]"]
    assert cli("import", original("search"), *overrides, "--out", folder).code == 0
    return folder / "search.yaml"


@pytest.mark.parametrize("count", [5, pytest.param(64, marks=pytest.mark.acceptance)])
def test_search(cli, tmp_path, base, count):
    file, table = import_search(cli, tmp_path, base), tmp_path / "search.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[: 1 + count]))
    result = cli("mix", "search", file, "--out", tmp_path / "s", "--json").json
    assert (result["runs"], sum(result["best"].values())) == (count, pytest.approx(1))


def test_a_search_never_replaces_unreadable_weights(cli, tmp_path):
    (tmp_path / "proxy" / "iter_0000001").mkdir(parents=True)
    (tmp_path / "proxy" / "latest_checkpointed_iteration.txt").write_text("1")
    (tmp_path / "proxy" / "iter_0000001" / "__0_0.distcp").touch()
    file = import_search(cli, tmp_path, tmp_path / "proxy")
    refusal = cli("mix", "search", file, "--out", tmp_path / "s")
    assert (refusal.code, (tmp_path / "s").exists()) == (2, False)
    assert "legacy Megatron checkpoint" in refusal.err


@pytest.mark.parametrize("name", ["sync", "awc8"])
def test_campaigns(cli, tmp_path, name):
    text, held_out = (write_corpus(tmp_path / f"{seed}.jsonl", seed=seed) for seed in (1, 2))
    paths = [f"data.sources.train.path={text}", f"data.validation={held_out}", "tokenizer=bytes"]
    sizes = ["model.width=16", "model.layers=1", "model.heads=1", "model.ffn=32"]
    sizes += [
        "model.vocab_size=272",
        "data.seq_len=16",
        "train.batch_size=8",
        "data.validation.limit=4",
    ]
    sizes += ["schedule.warmup_steps=2", "horizons.steps=[10,20]", "branch_every.steps=2"]
    sizes += ["grid={optimizer.lr: [4e-3, 8e-3], optimizer.beta1: 0.9, optimizer.beta2: 0.98}"]
    sizes += ["seeds=[42]", "jobs=1", "disk={reserve_gib: 0}"]
    assert cli("import", original("campaign"), *paths, *sizes, "--out", tmp_path).code == 0
    result = cli(
        "campaign", "run", tmp_path / f"{name}.yaml", "--out", tmp_path / "c", "--json"
    ).json
    assert [one["horizon"] for one in result["winners"]] == [10, 20]
    assert result["winners"][1]["val_loss"] < result["winners"][0]["val_loss"]


def trainer_run(folder, base, arguments, rows, *, bf16):
    """transformers' Trainer, set up from the job's own keys."""
    import transformers

    def collate(batch):
        def padded(lists, filler):
            return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler)

        # Its labels lie on the tokens that they are, and ours one place earlier.
        ids = [[*row.tokens, max(0, row.targets[-1])] for row in batch]
        labels = [[-100, *row.targets] for row in batch]
        return {"input_ids": padded(ids, 0), "labels": padded(labels, -100)}

    same_names = ["gradient_accumulation_steps", "weight_decay", "max_grad_norm", "seed"]
    same_names += ["adam_beta1", "adam_beta2", "adam_epsilon", "lr_scheduler_type", "logging_steps"]
    settings = transformers.TrainingArguments(
        folder,
        **{name: arguments[name] for name in same_names},
        per_device_train_batch_size=arguments["batch_size"],
        learning_rate=1e-3,
        warmup_steps=2,
        max_steps=20,
        bf16=bf16,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    trainer = transformers.Trainer(model, settings, collate, train_dataset=rows)
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line], model.state_dict()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_fine_tuning_matches_the_trainer(cli, tmp_path, base, precision, tolerance):
    from treadle.data.order.stream import Stream
    from treadle.planning.preflight import preflight

    overrides = [
        f"model.from={base}",
        f"data.sources.train={write_csv(tmp_path / 'q.csv', sums(300))}",
    ]
    overrides += ["optimizer.lr=1e-3", "schedule.warmup_steps=2", "train.steps=20"]
    overrides += [f"train.precision={precision}", "data.test=null", "data.seq_len=128"]
    overrides += ["logging={every: 1, samples: 0, report: false}"]
    run = train(cli, "qa", tmp_path / "run", overrides)
    prepared = preflight(read_recipe(original("qa"), overrides))
    stream = Stream(prepared.corpus.sources, prepared.corpus.weights, prepared.recipe.seed)
    arguments = json.loads(original("qa").read_text())["training_args"]
    history, theirs = trainer_run(
        tmp_path / "theirs", base, arguments, stream.rows(range(20 * 32)), bf16=precision == "bf16"
    )

    lines = [line for line in run.read_metrics() if "loss" in line]
    losses, expected = ([line["loss"] for line in one] for one in (lines, history))
    start, ours = (load_file(one / "model.safetensors") for one in (base, run.model))
    errors = [(ours[n] - theirs[n]).norm() / (theirs[n] - start[n]).norm() for n in ours]
    gap = np.abs(np.subtract(losses, expected)).max()
    print(f"Losses differ by at most {gap:.1e}, and the change of a tensor by {max(errors):.1e}.")
    assert expected[-1] < 0.9 * expected[0]
    assert gap < tolerance / 10
    assert max(errors) < tolerance
