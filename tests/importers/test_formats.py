"""What each format's keys become, and how the command line changes that."""

import json
import subprocess
import sys

import pytest

from support.imports import (
    CANDIDATES,
    LINGUA,
    OLMO,
    TRAINING_ARGUMENTS,
    imported,
    original,
    write_config,
)
from treadle.campaign.grid.definition import Campaign
from treadle.errors import InputError
from treadle.importers.detect import read_recipe
from treadle.mixture.definition import Search
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import Recipe

FP8 = {"fp8": True, "input_scaling_granularity": "axiswise", "grad_output_dtype": "e4m3fn"}
EVALUATORS = [
    {"label": "web", "data": {"datasets": {"a": ["${oc.env:EVAL,/held}/a.npy"]}}},
    {"label": "openbook_qa", "type": "downstream"},
]


@pytest.mark.parametrize(
    ("values", "changes", "expected"),
    [
        (
            LINGUA,
            {"grad_acc_steps": 5, "model.ffn_dim_multiplier": 1.3},
            {"model.ffn": 352, "train.batch_size": 120, "data.weights_count": "documents"}
            | {"data.sources.web.path": "/corpora/web", "data.sources.web.weight": 3},
        ),
        (
            LINGUA,
            {"model.pos_embed_impl": "scaled_rope", "model.scaled_rope.scale_factor": 32},
            {"model.rope_scaling.factor": 32, "model.rope_scaling.original_context": 8192},
        ),
        (
            LINGUA,
            {"distributed.ac_mode": "selective", "model.init_std_factor": "global_depth"},
            {"train.recompute_every": 2, "model.init.depth": "global"},
        ),
        (
            LINGUA,
            {"name": "a", "logging.wandb.project": "p", "profiling.run": True, "probe_freq": 9},
            {"logging.wandb.name": "a", "logging.profile.wait": 102, "logging.probe_every": 9},
        ),
        (
            OLMO,
            {},
            {"model.ffn": 192, "model.tie_embeddings": True, "optimizer.clip": None}
            | {"optimizer.weight_decay": 0.01, "checkpoint.keep_every": 1000},
        ),
        (
            OLMO,
            {"model.linear_type": "trilm", "model.num_trilm_matrix_scales": 2}
            | {"scheduler.remove_weight_decay_in_second_half": True},
            {"quantize.levels": 3, "quantize.scales": 2, "optimizer.weight_decay_until": 0.5},
        ),
        (
            OLMO,
            {"softmax_auxiliary_loss": True, "optimizer.no_decay_norm_and_bias": False},
            {"train.z_loss": 1e-4, "optimizer.decayed": ["matrices", "embedding", "head", "norms"]},
        ),
        (
            OLMO,
            {"max_duration": "2ep", "data.memmap_dtype": "uint32", "model.embedding_size": None},
            {"train.epochs": 2, "data.sources.tokens.dtype": "uint32", "model.vocab_size": 257},
        ),
        (
            OLMO,
            {"evaluators": EVALUATORS, "wandb.name": "${run_name}-${seed}"}
            | {"eval_interval": "${max_duration}"},
            {"data.validation.path": ["/held/a.npy"], "logging.wandb.name": "small-7"}
            | {"eval.every": 100},
        ),
        (
            TRAINING_ARGUMENTS,
            {},
            {"train.batch_size": 8, "optimizer.beta2": 0.999, "optimizer.weight_decay": 0}
            | {"train.precision": "fp32", "logging.tensorboard": True},
        ),
        (
            TRAINING_ARGUMENTS,
            {"max_steps": -1, "max_grad_norm": 0, "load_best_model_at_end": True},
            {"train.epochs": 3, "optimizer.clip": None, "train.final_model": "best"},
        ),
        (
            TRAINING_ARGUMENTS,
            FP8,
            {"float8.input.granularity": "axiswise", "float8.grad_output.dtype": "e4m3"},
        ),
        (TRAINING_ARGUMENTS, FP8 | {"fp8_recipe": "rowwise"}, {"float8.input": None}),
        (
            TRAINING_ARGUMENTS,
            {"use_peft": True, "lora_r": 4, "lora_dropout": 0},
            {"lora.rank": 4, "lora.alpha": 32, "lora.filter": "q_proj|v_proj"},
        ),
        (
            TRAINING_ARGUMENTS,
            {"loss_type": ["sigmoid_norm"], "beta": 5, "ref_model_name_or_path": "a/b"},
            {"objective.length_normalized": True, "objective.beta": 5}
            | {"objective.reference": "a/b"},
        ),
        (
            TRAINING_ARGUMENTS,
            {"loss_type": "simpo", "cpo_alpha": 0},
            {"objective.length_normalized": True, "objective.reference_free": True}
            | {"objective.margin": 0.5},
        ),
    ],
)
def test_keys(tmp_path, values, changes, expected):
    found = flatten(imported(tmp_path, values, changes).to_dict())
    assert {key: found[key] for key in expected} == expected


def test_everything_that_transformers_saves_is_known(cli, tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments("out", max_steps=9, eval_strategy="steps", eval_steps=3)
    (tmp_path / "arguments.json").write_text(arguments.to_json_string())
    result = cli("import", tmp_path / "arguments.json", "--out", tmp_path, "--json").json
    assert len(result["keys"]) > 100
    assert any("names no model" in note for note in result["notes"])
    recipe = Recipe.load(tmp_path / "recipe.yaml")
    assert (recipe.train.steps, recipe.eval.every, recipe.optimizer.lr) == (9, 3, 5e-5)


@pytest.mark.parametrize(
    ("values", "changes", "key"),
    [
        (OLMO, {"model.alibi": True}, "model.alibi"),
        (OLMO, {"model.residual_dropout": None}, "model.residual_dropout"),  # The default is 0.1.
        (OLMO, {"model.moe_num_experts": 8}, "model.moe_num_experts"),
        (OLMO, {"data.paths": ["/a.npy", "/a.npy"]}, "data.paths"),
        (OLMO, {"load_path": "/old", "reset_trainer_state": True}, "reset_optimizer_state"),
        (LINGUA, {"optim.cycle_length": 0.5}, "optim.cycle_length"),
        (LINGUA, {"model.sliding_window": 16}, "model.sliding_window"),
        (LINGUA, {"distributed.model_dtype": "fp16"}, "distributed.model_dtype"),
        (TRAINING_ARGUMENTS, {"optim": "adafactor"}, "optim"),
        (TRAINING_ARGUMENTS, {"lr_scheduler_type": "polynomial"}, "lr_scheduler_type"),
    ],
)
def test_an_unsupported_key_is_an_error_until_waived(cli, tmp_path, values, changes, key):
    file, out = write_config(tmp_path, values, changes), tmp_path / "out.yaml"
    for command in (["import", file, "--out", out], ["plan", file]):
        refusal = cli(*command)
        assert (refusal.code, out.exists()) == (2, False)
        assert f"  {key}: it is " in refusal.err
    keys = cli("import", file, f"waive={key}", "--out", out, "--json").json["keys"]
    assert [one["key"] for one in keys if one["status"] == "waived"] == [key]
    assert f"# Waived {key}" in out.read_text()
    assert read_recipe(file, ["waive=all"]) == Recipe.load(out)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("waive=model.alibby", "has no key model.alibby"),
        ("relocate=/token=/x", "no path .* starts with the folder /token"),
        ("relocate=/tokens", "Write relocate=OLD=NEW"),
        ("model.d_model=32", "model.d_model has become model.width"),
        ("max_duration=3", "max_duration has become train.steps"),
        ("train.setps=3", "Did you mean 'steps'"),
        ("trian.steps=3", "Did you mean 'train'"),
    ],
)
def test_mistaken_overrides(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, OLMO, overrides=[override])


def test_a_long_list_becomes_a_glob_only_if_that_matches_just_those_files(tmp_path):
    names = [f"far/part-{folder}/{number}.npy" for folder in "ab" for number in range(7)]
    moves = [f"relocate=far={tmp_path}"]

    def path():
        return imported(tmp_path, OLMO, {"data.paths": names}, moves).data.sources["tokens"].path

    assert path() == f"{tmp_path}/part-*/*.npy"
    listed = [tmp_path / name.removeprefix("far/") for name in names]
    for file in listed:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert path() == f"{tmp_path}/part-*/*.npy"
    (tmp_path / "part-a" / "validation.npy").touch()
    assert path() == list(map(str, listed))


def test_remote_paths_are_named_and_the_environment_is_not_read(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/private")
    paths = ["s3://bucket/a.npy", "${oc.env:DATA}/b.npy"]
    file = write_config(tmp_path, OLMO, {"data.paths": paths})
    printed = cli("import", file, "--out", tmp_path).out
    assert "relocate=s3://bucket=FOLDER" in printed
    assert "/private" not in (tmp_path / "recipe.yaml").read_text()
    recipe = read_recipe(file, ["relocate=s3://bucket=/x", "relocate=$DATA=/y"])
    assert recipe.data.sources["tokens"].path == ["/x/a.npy", "/y/b.npy"]


def test_linguas_validation_files_are_not_trained_on(tmp_path):
    (tmp_path / "web").mkdir()
    for name in ("web.chunk.00.jsonl", "web.val.jsonl"):
        (tmp_path / "web" / name).touch()
    recipe = imported(tmp_path, LINGUA, {"data.root_dir": "."})
    assert recipe.data.sources["web"].path == f"{tmp_path}/web/*.chunk.*.jsonl"


def test_another_base_model_brings_its_own_sizes(cli, tmp_path):
    file = write_config(
        tmp_path, TRAINING_ARGUMENTS, {"model_name_or_path": "meta-llama/Llama-3.1-8B"}
    )
    cli("import", file, "--out", tmp_path)
    for recipe in (file, tmp_path / "recipe.yaml"):
        assert read_recipe(recipe).model.shape().parameters == 8_030_261_248
        assert read_recipe(recipe, ["model.from=/small"]).model.stated() == {}
        assert read_recipe(recipe, ["model.from=/small", "model.width=8"]).model.width == 8


def test_text_stays_text_in_the_written_file(cli, tmp_path):
    odd = ["/d/a: b #c", "/d/naïve 'x'\n\"y\"", "/d/日本語", "/d/[1]", "/d/\x85\u2028"]
    changes = {"data.paths": odd, "wandb.name": "null ", "wandb.group": "1e3", "x\nseed: 1": 2}
    file = write_config(tmp_path, OLMO, changes, name="a\nb: c.json")
    assert cli("import", file, "waive=all", "--out", tmp_path / "out.yaml").code == 0
    recipe = Recipe.load(tmp_path / "out.yaml")
    assert recipe == read_recipe(file, ["waive=all"])
    assert (recipe.data.sources["tokens"].path, recipe.logging.wandb.group) == (odd, "1e3")


def test_edits_are_not_overwritten(cli, tmp_path):
    file, out = write_config(tmp_path, OLMO, name="olmo.yaml"), tmp_path / "new" / "r.yaml"
    assert [cli("import", file, "--out", out).code for _ in range(2)] == [0, 0]
    out.write_text(edited := out.read_text().replace("seed: 7", "seed: 8"))
    assert "--overwrite" in cli("import", file, "--out", out).err
    assert out.read_text() == edited
    assert cli("import", file, "--out", out, "--overwrite").code == 0
    assert Recipe.load(out).seed == 7
    assert "is the original" in cli("import", file, "--out", file, "--overwrite").err


def test_explain_lists_each_key(cli, tmp_path):
    printed = cli("import", write_config(tmp_path, OLMO), "--out", tmp_path, "--explain").out
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in printed.splitlines()}
    assert rows["model.mlp_ratio"] == "translated model.ffn"
    assert rows["data.drop_last"].startswith("no effect it changes only the random order")


def test_candidates_find_their_clusters_and_take_overrides(cli, tmp_path):
    (tmp_path / "indexed").mkdir()
    for name in ("cluster_01", "cluster_02", "cluster_10"):
        for suffix in ("bin", "idx"):
            (tmp_path / "indexed" / f"{name}_text_document.{suffix}").touch()
    file = write_config(tmp_path, CANDIDATES)
    cli("import", file, "budget=2M", "train.steps=3", "confirm.seeds=[5,6]", "--out", tmp_path)
    search = Search.load(tmp_path / "search.yaml")
    recipe = search.proxy_recipe()
    assert (search.budget, search.confirm.seeds, recipe.train.steps) == (2_000_000, [5, 6], 3)
    assert recipe.data.sources["cluster_1"].path.endswith("cluster_01_text_document.bin")
    assert "many runs" in cli("plan", file).err


def test_candidates_must_share_their_settings(cli, tmp_path):
    records = [*CANDIDATES[:3], CANDIDATES[3] | {"lr": 0.001}, CANDIDATES[4] | {"lr": "2e-3"}]
    refusal = cli("import", write_config(tmp_path, records), "--out", tmp_path)
    assert "lr: it is 1e-3; record 5 differs" in refusal.err


def test_campaigns_take_overrides(cli, tmp_path):
    changes = ["grid.optimizer.beta2=[0.98]", "horizons.steps=[10,20]", "model.layers=1", "jobs=2"]
    assert cli("import", original("campaign"), *changes, "--out", tmp_path / "c.yaml").code == 0
    sync, gossip = (Campaign.load(tmp_path / f"c-{name}.yaml") for name in ("sync", "awc8"))
    assert (sync.grid["optimizer.beta2"], sync.horizons.steps, sync.jobs) == ([0.98], [10, 20], 2)
    assert (sync.base_recipe().gossip, gossip.base_recipe().gossip.workers) == (None, 8)
    assert (gossip.base_recipe().model.layers, gossip.disk.reserve_gib) == (1, 20)


def test_a_treadle_recipe_is_read_as_it_is_and_without_heavy_imports(tmp_path):
    values = {"model": {"width": 64, "layers": 2}, "data": {"sources": {"a": "PATH"}}}
    file = write_config(tmp_path, values, name="recipe.yaml")
    file.write_text(file.read_text().replace("PATH", "my\xa0own/“notes”.txt"), encoding="utf-8")
    assert read_recipe(file, ["seed=1"]) == Recipe.load(file, ["seed=1"])
    code = "import sys, json, treadle.importers.detect; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "numpy", "tokenizers"} & set(modules)
