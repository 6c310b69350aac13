import json
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from support.models import edit_json, our_logits, random_tensor
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.text.tokenizer import load_tokenizer

PARAMS = {"dim": 32, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 16}
# Each tensor's size, and the dimension along which Meta's model parallelism splits it.
TENSORS = {
    "tok_embeddings.weight": ((258, 32), 0),
    "layers.0.attention.wq.weight": ((32, 32), 0),
    "layers.0.attention.wk.weight": ((16, 32), 0),
    "layers.0.attention.wv.weight": ((16, 32), 0),
    "layers.0.attention.wo.weight": ((32, 32), 1),
    "layers.0.feed_forward.w1.weight": ((96, 32), 0),
    "layers.0.feed_forward.w2.weight": ((32, 96), 1),
    "layers.0.feed_forward.w3.weight": ((96, 32), 0),
    "layers.0.attention_norm.weight": ((32,), None),
    "layers.0.ffn_norm.weight": ((32,), None),
    "norm.weight": ((32,), None),
    "output.weight": ((258, 32), 0),
}


def write_meta(folder, ranks=1, embedding_split=0):
    torch.manual_seed(0)
    state = {name: random_tensor(size) for name, (size, _) in TENSORS.items()}
    splits = {name: split for name, (_, split) in TENSORS.items()}
    splits["tok_embeddings.weight"] = embedding_split
    for rank in range(ranks):
        part = {
            name: tensor
            if splits[name] is None
            else tensor.chunk(ranks, splits[name])[rank].clone()
            for name, tensor in state.items()
        }
        torch.save(part | {"rope.freqs": torch.ones(4)}, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": 258}))
    load_tokenizer("bytes").save(folder)
    return state


def reference_logits(state, tokens):
    """One block as the Llama paper has it: neighbouring dimensions turn as a complex number."""
    w = {name.split(".")[-2]: tensor for name, tensor in state.items()}
    angles = torch.outer(torch.arange(len(tokens)), 10_000 ** -(torch.arange(0, 8, 2) / 8))

    def heads(x, turned):
        x = x.view(len(tokens), -1, 8).transpose(0, 1).contiguous()
        turn = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * turn).flatten(-2) if turned else x

    x = w["tok_embeddings"][tokens]
    h = F.rms_norm(x, (32,), w["attention_norm"], 1e-5)
    q, k, v = (heads(h @ w[name].T, name != "wv") for name in ("wq", "wk", "wv"))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + attended.transpose(0, 1).flatten(1) @ w["wo"].T
    h = F.rms_norm(x, (32,), w["ffn_norm"], 1e-5)
    x = x + (F.silu(h @ w["w1"].T) * (h @ w["w3"].T)) @ w["w2"].T
    return F.rms_norm(x, (32,), w["norm"], 1e-5) @ w["output"].T


def assert_matches_reference(folder, state):
    tokens = torch.arange(40) * 6
    ours = our_logits(folder, tokens[None], None)[0]
    torch.testing.assert_close(ours, reference_logits(state, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("ranks", "embedding_split"), [(1, 0), (2, 0), (2, 1)])
def test_consolidated_weights_give_the_logits_of_adjacent_pair_rope(
    tmp_path, ranks, embedding_split
):
    assert_matches_reference(tmp_path, write_meta(tmp_path, ranks, embedding_split))


def test_mistrals_safetensors_and_linguas_nesting_are_read(tmp_path):
    state = write_meta(tmp_path)
    (tmp_path / "consolidated.00.pth").unlink()
    torch.save({"model": state}, tmp_path / "consolidated.pth")
    settings = PARAMS | {"vocab_size": 258, "init_std_factor": "disabled"}
    (tmp_path / "params.json").write_text(json.dumps({"steps": 5, "model": settings}))
    assert_matches_reference(tmp_path, state)
    (tmp_path / "consolidated.pth").unlink()
    save_file(state, tmp_path / "consolidated.safetensors")
    assert_matches_reference(tmp_path, state)


@pytest.mark.parametrize(
    ("params", "parameters", "factor"),
    [
        ({"dim": 4096, "n_layers": 32, "n_heads": 32, "vocab_size": 32000}, 6_738_415_616, None),
        (
            {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
            | {"ffn_dim_multiplier": 1.3, "multiple_of": 1024, "use_scaled_rope": True},
            8_030_261_248,
            8,
        ),
        (
            {"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
            | {"ffn_dim_multiplier": 1.5, "multiple_of": 256, "use_scaled_rope": True},
            1_498_482_688,
            32,
        ),
    ],
    ids=["llama-2-7b", "llama-3.1-8b", "llama-3.2-1b-with-its-head"],
)
def test_published_params_give_the_published_sizes(tmp_path, params, parameters, factor):
    (tmp_path / "params.json").write_text(json.dumps(params))
    shape = find_model(tmp_path).shape
    assert (shape.parameters, shape.rope_scaling and shape.rope_scaling.factor) == (
        parameters,
        factor,
    )


def test_the_tokenizer_decides_a_vocabulary_of_minus_one(tmp_path):
    write_meta(tmp_path)
    edit_json(tmp_path / "params.json", vocab_size=-1)
    assert find_model(tmp_path).shape.vocab_size == 257


def test_a_missing_rank_and_another_architecture_are_refused(tmp_path):
    write_meta(tmp_path, ranks=2)
    (tmp_path / "consolidated.01.pth").unlink()
    with pytest.raises(InputError, match=r"tok_embeddings.weight has size \[129, 32\]"):
        find_model(tmp_path).weights()
    edit_json(tmp_path / "params.json", moe={"num_experts": 8})
    with pytest.raises(InputError, match="moe is"):
        find_model(tmp_path)


def test_only_plain_tensors_are_loaded(tmp_path):
    state = write_meta(tmp_path)
    file = tmp_path / "consolidated.00.pth"
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(InputError, match="Cannot read"):
        find_model(tmp_path).weights()
    torch.save(state | {"object": Fraction(1, 3)}, file)
    with pytest.raises(InputError, match="runs no code"):
        find_model(tmp_path).weights()
