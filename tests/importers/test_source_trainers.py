"""What a file leaves unsaid means what its own trainer takes it to mean."""

import pytest

from support.imports import LINGUA, OLMO, TRAINING_ARGUMENTS, imported, write_config
from support.tiny import write_corpus
from treadle.data.corpus import open_corpus
from treadle.errors import RecipeError
from treadle.text.tokenizer import load_tokenizer

TRL_COMMAND = {"model_name_or_path": "/models/base", "dataset_name": "a/b", "output_dir": "out"}


@pytest.mark.parametrize("more", [{}, {"max_length": 512, "do_train": True}])
def test_a_trl_file_takes_the_defaults_of_trl(tmp_path, more):
    from trl import SFTConfig

    theirs = SFTConfig("out", use_cpu=True)
    ours = imported(tmp_path, TRL_COMMAND | more | {"eval_strategy": "steps"})
    assert ours.optimizer.lr == theirs.learning_rate == 2e-5
    assert (ours.train.precision == "bf16") == theirs.bf16
    assert ours.train.recompute_every == theirs.activation_checkpointing
    assert (ours.logging.every, ours.train.epochs) == (
        theirs.logging_steps,
        theirs.num_train_epochs,
    )
    assert ours.data.validation.split == "test"


@pytest.mark.parametrize("more", [{"do_train": True}, {"block_size": 512}])
def test_a_script_of_transformers_keeps_its_own_defaults(tmp_path, more):
    ours = imported(tmp_path, TRL_COMMAND | more)
    assert (ours.optimizer.lr, ours.train.precision) == (5e-5, "fp32")


def test_a_dpo_file_takes_the_defaults_of_trl(tmp_path):
    from trl import DPOConfig

    theirs = DPOConfig("out", use_cpu=True)
    ours = imported(tmp_path, TRL_COMMAND | {"loss_type": "sigmoid"})
    assert (ours.objective.name, ours.objective.beta) == ("dpo", theirs.beta)
    assert (ours.optimizer.lr, ours.data.seq_len) == (theirs.learning_rate, theirs.max_length)


def test_what_trl_saves_of_qlora_has_pefts_scale(tmp_path):
    from dataclasses import asdict

    import torch
    from peft import get_peft_model
    from trl import ModelConfig, get_peft_config

    lora = {"use_peft": True, "lora_r": 9, "lora_dropout": 0, "lora_target_modules": ["up_proj"]}
    theirs = ModelConfig("/models/base", use_rslora=True, load_in_4bit=True, **lora)
    ours = imported(tmp_path, TRL_COMMAND | asdict(theirs)).lora
    settings = get_peft_config(theirs)
    settings.task_type = None
    adapted = get_peft_model(torch.nn.ModuleDict({"up_proj": torch.nn.Linear(2, 2)}), settings)
    assert (ours.base, ours.rank, ours.filter) == ("nf4", 9, "up_proj")
    assert ours.scale == pytest.approx(adapted.up_proj.scaling["default"])


@pytest.mark.parametrize(
    "changes",
    [
        {"use_peft": False, "load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"lora_target_modules": ["q_proj", "lm_head"]},
        {"lora_modules_to_save": ["embed_tokens"]},
    ],
)
def test_lora_that_would_differ_is_refused(tmp_path, changes):
    with pytest.raises(RecipeError, match=f"  {list(changes)[-1]}: "):
        imported(tmp_path, TRL_COMMAND | {"use_peft": True, "lora_dropout": 0} | changes)


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "GRPO", "RLOO", "Reward", "Distillation"])
def test_of_all_that_trl_saves_only_sft_and_dpo_are_taken(cli, tmp_path, name):
    import trl

    file = tmp_path / "arguments.json"
    file.write_text(getattr(trl, f"{name}Config")("out", use_cpu=True).to_json_string())
    is_taken = name in ("SFT", "DPO")
    result = cli("import", file, *["waive=all"] * (not is_taken), "--out", tmp_path)
    assert (result.code, "another objective" in result.err) == (
        (0, False) if is_taken else (2, True)
    ), result.err


@pytest.mark.parametrize(
    ("values", "key", "value"),
    [
        (TRL_COMMAND | {"beta": 0.1}, "loss_type", "ipo"),
        (TRL_COMMAND | {"beta": 0.1}, "num_generations", 8),
        (TRL_COMMAND, "loss_type", ["sigmoid", "sft"]),
        (TRL_COMMAND, "label_smoothing", 0.1),
        (TRL_COMMAND | {"loss_type": "simpo"}, "cpo_alpha", None),
        (TRL_COMMAND, "loss_type", "dft"),
        (TRAINING_ARGUMENTS, "stage", "dpo"),
        (TRAINING_ARGUMENTS, "rl", "dpo"),
        (TRAINING_ARGUMENTS, "format", "preference"),
        (TRAINING_ARGUMENTS, "label_smoothing_factor", 0.1),
        (LINGUA, "model.n_future_head", 4),
        (LINGUA, "data.sources", [{"path": "/chats", "type": "dpo"}]),
        (OLMO, "data.label_mask_paths", ["/tokens/masks.npy"]),
    ],
)
def test_no_waiver_changes_the_objective(cli, tmp_path, values, key, value):
    file = write_config(tmp_path, values, {key: value})
    for waiver in ([], ["waive=all"], [f"waive={key}"]):
        refusal = cli("import", file, *waiver, "--out", tmp_path / "out.yaml")
        assert refusal.code == 2
        assert f"{key}: " in refusal.err
        assert "another objective" in refusal.err
        assert "waive=" not in refusal.err


@pytest.mark.parametrize(
    ("distributed", "devices", "is_stated"),
    [
        ({"dp_shard": 8}, 8, False),
        ({"dp_shard": 8, "dp_replicate": 1}, 8, False),
        ({"dp_shard": 8, "dp_replicate": 4}, 32, True),
        ({"dp_shard": 8, "num_nodes": 4, "gpus_per_node": 8}, 32, True),
        ({"dp_shard": 4, "num_nodes": 4, "gpus_per_node": 8, "tp_size": 2}, 16, True),
    ],
)
def test_linguas_shards_are_not_all_its_devices(cli, tmp_path, distributed, devices, is_stated):
    values = LINGUA | {"distributed": distributed}
    assert imported(tmp_path, values).train.batch_size == 4 * devices
    notes = cli("import", tmp_path / "config.json", "--out", tmp_path, "--json").json["notes"]
    [note] = [note for note in notes if note.startswith("train.batch_size")]
    assert ("does not state the number of devices" not in note) == is_stated


@pytest.mark.parametrize(
    ("masks", "loss_on"),
    [
        ({}, "completions"),
        ({"assistant_only_loss": False, "completion_only_loss": None}, "completions"),
        ({"assistant_only_loss": True}, "answers"),
        ({"completion_only_loss": False}, "all"),
    ],
)
def test_a_trl_file_has_the_loss_mask_of_trl(tmp_path, masks, loss_on):
    assert imported(tmp_path, TRL_COMMAND | masks).data.sources["train"].loss_on == loss_on


def test_a_trl_file_trains_on_plain_text_too(tmp_path):
    text = write_corpus(tmp_path / "text.jsonl")
    recipe = imported(tmp_path, TRL_COMMAND, overrides=[f"data.sources.train.path={text}"])
    assert not open_corpus(recipe, load_tokenizer("bytes")).has_examples
