import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.models import (
    FAMILIES,
    LLAMA3_SCALING,
    edit_json,
    gap_to_transformers,
    write_published_model,
    write_tiny_model,
)
from treadle.errors import InputError
from treadle.formats.find import find_model

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "modèle 'one'")


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_from_shards_with_the_logits_of_transformers(tmp_path, family):
    write_published_model(tmp_path, family, max_shard_size="40KB")
    assert len(find_model(tmp_path).fetch()) > 1
    assert gap_to_transformers(tmp_path) < 1e-4


def test_rope_settings_are_read_in_the_spelling_of_transformers_4_too(tmp_path):
    write_published_model(tmp_path, "llama3.1")
    shape = find_model(tmp_path).shape
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=5e5, rope_scaling=LLAMA3_SCALING
    )
    assert find_model(tmp_path).shape == shape
    assert (shape.rope_theta, shape.rope_scaling.factor) == (5e5, 8)


def test_sizes_may_be_spelled_as_other_programs_write_them(folder):
    shape = find_model(folder).shape
    edit_json(folder / "config.json", hidden_size=64.0, num_attention_heads="4", rope_theta=10000)
    assert find_model(folder).shape == shape


def test_a_slice_is_read_in_its_stored_type(tmp_path):
    weights = find_model(write_tiny_model(tmp_path / "m", dtype="bf16")).weights()
    part = weights.read(UP, (slice(3, 9), slice(10, 12)))
    assert part.dtype == torch.bfloat16
    assert part.equal(load_file(tmp_path / "m/model.safetensors")[UP][3:9, 10:12])


def test_finding_and_fetching_do_without_torch(folder):
    code = (
        "import sys; from treadle.formats.find import find_model;"
        "find_model(sys.argv[1]).fetch(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, folder], check=False).returncode == 0


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "deepseek_v3"}, "model_type is deepseek_v3"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"model_type": "mistral", "architectures": None, "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "phi3", "architectures": None, "attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_scaling": "yes"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "limit of 4096"),
        ({"treadle": {"format_version": 2}}, "format_version 2"),
        ({"intermediate_size": 100}, r"gate_proj.weight has size \[96, 64\]"),
        ({"num_hidden_layers": 1}, "holds the tensors model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_other_architectures_and_settings_are_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        find_model(folder).fetch()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks the tensor {UP}"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "type I8"),
        (lambda tensors: tensors.update({"lm_head.weight": -tensors[EMBEDDING]}), "differs"),
    ],
)
def test_wrong_tensors_are_refused_by_name(folder, change, named):
    edit_tensors(folder, change)
    with pytest.raises(InputError, match=named):
        find_model(folder).weights()


def test_a_tied_matrix_may_be_stored_under_either_name_beside_old_rotary_tables(folder):
    expected = find_model(folder).weights().read(EMBEDDING)
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(folder, lambda t: t.update(table | {"lm_head.weight": t.pop(EMBEDDING)}))
    assert find_model(folder).weights().read(EMBEDDING).equal(expected)


def test_an_output_bias_that_was_trained_elsewhere_is_refused(tmp_path):
    folder = write_tiny_model(tmp_path / "m", shape={"qkv_bias": True, "qk_norm": True})
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.o_proj.bias"].add_(1))
    with pytest.raises(InputError, match=r"o_proj\.bias is not zero"):
        find_model(folder).weights()


def test_cut_off_missing_and_pickled_weights_are_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors"):
        find_model(folder).fetch()
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="does not read pickled"):
        find_model(folder).fetch()
    for shard, named in (("lost.safetensors", "lost"), ("../other.safetensors", "same folder")):
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {UP: shard}})
        )
        with pytest.raises(InputError, match=named):
            find_model(folder).fetch()


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, 100),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 100}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, 4096),
        (
            {
                "model_type": "qwen3",
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            4096,
        ),
    ],
)
def test_a_sliding_window_is_known_only_where_a_layer_uses_it(folder, settings, window):
    edit_json(folder / "config.json", architectures=None, **settings)
    assert max(block.window or 0 for block in find_model(folder).shape.blocks()) == (window or 0)


def test_what_is_no_model_gets_a_remedy(tmp_path, folder):
    for path, named in (
        (tmp_path / "absent", "There is no model"),
        (folder / "config.json", "is a file"),
        (tmp_path, "has no config.json or params.json"),
    ):
        with pytest.raises(InputError, match=named):
            find_model(path)
    with pytest.raises(InputError, match="only to a hub id"):
        find_model(folder, revision="main")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        find_model(folder).load_tokenizer()


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("latest_checkpointed_iteration.txt", "Megatron"),
        ("__0_0.distcp", "PyTorch distributed"),
        ("rank0.pt", "OLMo"),
    ],
)
def test_another_trainers_checkpoint_is_named_with_the_way_out(tmp_path, file, kind):
    (tmp_path / file).touch()
    with pytest.raises(InputError, match=f"{kind} checkpoint.*how to convert it"):
        find_model(tmp_path)


@pytest.mark.external
def test_smollm2_loads_from_the_hub_with_the_logits_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = find_model(name)
    assert (model.shape.parameters, len(model.revision)) == (134_515_008, 40)
    assert gap_to_transformers(name) < 1e-4
