"""PEFT loads our adapters and gives our logits, and the reverse."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import treadle
from support.models import edit_json, our_logits, probe, write_tiny_model
from support.questions import sums, write_csv
from support.tiny import tiny_recipe
from treadle.errors import InputError

TIED, PHI = {"tie_embeddings": True}, {"tie_embeddings": False, "rope_fraction": 0.5}
UNTIED = {"tie_embeddings": False, "qkv_bias": True, "output_bias": True}
TABLES = ["embed_tokens", "lm_head"]


@torch.no_grad()
def gap(ours, theirs, tokens=None):
    usual, positions = probe(32)
    tokens = usual if tokens is None else torch.cat([usual[:, len(tokens) :], tokens[None]], 1)
    expected = theirs.eval()(tokens, torch.ones_like(tokens), position_ids=positions).logits
    return float(
        (our_logits(ours, tokens, positions)[..., : expected.shape[-1]] - expected).abs().max()
    )


def train(folder, shape, changes):
    base = write_tiny_model(folder / "base", shape=shape, settings={"pad_token_id": 0})
    settings = {"model": {"from": str(base)}, "train.steps": 3, "optimizer.lr": 0.02}
    treadle.train(tiny_recipe(folder, settings | {"lora.rank": 3} | changes), folder / "run")
    return base, folder / "run"


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        (UNTIED, {"lora.alpha": 5, "lora.rows": [32, 97]}),
        (TIED, {"lora.filter": r"layers\.1\..*[qv]_proj|down", "lora.rows": [97]}),
        (PHI, {"lora.filter": "[qv]_proj|mlp"}),
        (UNTIED, {"special_tokens": [f"<{n}>" for n in range(70)]}),
    ],
    ids=["rows", "tied, some layers", "stacked", "grown"],
)
def test_peft_loads_ours(tmp_path, cli, shape, changes):
    base, run = train(tmp_path, shape, changes)
    done = cli("export", run, "--format", "peft", "--out", tmp_path / "out", "--verify", "--json")
    assert (done.code, done.json["verified"]) == (0, True), done.out
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    last = torch.tensor([97, theirs.get_input_embeddings().weight.shape[0] - 1])
    assert gap(run, theirs, last) < 1e-4
    assert gap(tmp_path / "out", theirs, last) < 1e-4
    assert gap(run, AutoModelForCausalLM.from_pretrained(base)) > 0.1
    assert not treadle.export(run, tmp_path / "out", format="peft").written


def write_adapter(folder, shape, rows=None, **settings):
    base = write_tiny_model(folder / "base", shape=shape, settings={"pad_token_id": 0})
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (TIED, {}),
        (PHI, {"target_modules": "all-linear", "r": 3, "use_rslora": True, "lora_dropout": 0.1}),
        (UNTIED, {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        (UNTIED, {"bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]}),
        (UNTIED, {"target_modules": ["up_proj", *TABLES], "layers_to_transform": None}),
        (TIED, {"target_modules": TABLES}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"trainable_token_indices": [200, 3]}),
        (UNTIED, {"trainable_token_indices": [200, 3]}),
        (TIED, {"rows": 330, "modules_to_save": TABLES}),
        (TIED, {"rows": 330, "trainable_token_indices": [329, 3]}),
    ],
    ids=str,
)
def test_we_load_pefts(tmp_path, shape, settings):
    adapter = write_adapter(tmp_path, shape, **settings)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert gap(adapter, base) > 0.1
    base.resize_token_embeddings(settings.get("rows"), mean_resizing=False)
    assert gap(adapter, PeftModel.from_pretrained(base, adapter)) < 1e-4


def test_an_adapter_is_trained_on_and_exported(tmp_path):
    adapter = write_adapter(tmp_path, TIED)
    treadle.export(adapter, tmp_path / "merged", verify=True)
    losses = []
    for start in (adapter, tmp_path / "merged"):
        recipe = tiny_recipe(
            tmp_path, {"model": {"from": str(start)}, "lora": {}, "train.steps": 3}
        )
        losses.append(treadle.train(recipe, tmp_path / f"from-{start.name}").val_loss)
    assert losses[0] == losses[1]
    treadle.export(tmp_path / "from-adapter", tmp_path / "out", format="peft")
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] is None, "PEFT would drop the first adapter"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 4}, "needs a tensor"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": "/content/gone"}, "no model at '/content/gone'"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "adapter"}, "holds an adapter"),
        ({"base_model_name_or_path": "shallow"}, "cannot apply"),
    ],
)
def test_what_we_cannot_apply_is_refused(tmp_path, changes, message):
    adapter = write_adapter(tmp_path, TIED)
    write_tiny_model(tmp_path / "shallow", shape=TIED | {"layers": 1})
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        treadle.load(adapter)


def test_only_what_an_adapter_can_say_is_exported(tmp_path):
    base, run = train(tmp_path, TIED, {"model.rope_theta": 1234})
    for model, message in ((base, "trained with lora"), (run, "changes settings of its base")):
        with pytest.raises(InputError, match=message):
            treadle.export(model, tmp_path / "out", format="peft")
    assert not (tmp_path / "out").exists()


@pytest.mark.acceptance
@pytest.mark.parametrize("base", ["auto", "nf4"])
def test_an_adapter_of_a_hub_model(tmp_path, cli, base):
    file, run = write_csv(tmp_path / "qa.csv", sums(40)), tmp_path / "run"
    settings = [f"lora.base={base}", "train.steps=4", "train.precision=fp32", "logging.samples=0"]
    trained = cli("finetune", "HuggingFaceTB/SmolLM2-135M", file, *settings, "--out", run, "--json")
    assert trained.json["val_loss"] < trained.json["initial_val_loss"]
    done = cli("export", run, "--format", "peft", "--out", tmp_path / "out", "--verify")
    print(trained.err, done.out)
    assert done.code == 0
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert gap(tmp_path / "out" if base == "nf4" else run, theirs) < 1e-3
