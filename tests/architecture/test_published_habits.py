"""What the published models of a family have, and a small random one does not."""

import json

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

import treadle
from support.corpora import prepare
from support.families import CASES, ORIGINAL, write_family
from support.models import llama_cpp, need_llama_cpp, write_tiny_model
from support.tiny import write_corpus
from treadle.data.rows import Row
from treadle.planning.preflight import preflight
from treadle.text.tokenizer import load_tokenizer
from treadle.training.feed import Packing


@pytest.mark.parametrize("fixed_size", [False, True])
@pytest.mark.parametrize("lengths", [[20], [20, 40], [20, 40, 60, 32, 33]], ids=str)
@torch.no_grad()
def test_longrope_goes_by_a_rows_own_length_however_it_is_packed(phi, lengths, fixed_size):
    ours, theirs = phi
    ids = torch.randint(1, 256, (61,), generator=torch.Generator().manual_seed(0)).numpy()
    rows = [Row(ids[:length], ids[1 : length + 1]) for length in lengths]
    (batch,) = Packing(64, 4, fixed_size=fixed_size).passes([rows])
    found = ours.logits(batch.targets.select(ours.hidden(batch.tokens, batch.documents)))
    expected = [theirs(torch.from_numpy(row.tokens)[None]).logits[0] for row in batch.rows]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    theirs = write_family(folder, "phi3")
    assert CASES["phi3"][ORIGINAL] == 32
    return treadle.load(folder, "cpu", "fp32").model, theirs


def test_a_gemma_in_bf16_passes_verification(tmp_path):
    """It has a cap on attention, and a width whose root bf16 does not hold."""
    write_family(tmp_path / "m", "gemma2", {"gemma2": CASES["gemma2"] | {"hidden_size": 48}})
    done = treadle.export(tmp_path / "m", tmp_path / "out", type="bf16", verify=True)
    assert not done.verification.problems


@pytest.fixture
def gemma_like(tmp_path):
    """Its tokenizer adds runs of spaces that it has already, and an image token without a row."""
    pieces = ["<pad>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "▁", "▁▁"]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "▁")], byte_fallback=True))
    backend.normalizer, backend.decoder = normalizers.Replace(" ", "▁"), decoders.Replace("▁", " ")
    backend.add_tokens([AddedToken("▁▁", normalized=False)])
    backend.add_special_tokens(["<pad>", "<eos>", "<image_soft_token>"])
    folder = write_tiny_model(tmp_path / "m", shape={"vocab_size": len(pieces)})
    backend.save(str(folder / "tokenizer.json"))
    named = {"image_token": "<image_soft_token>"}
    settings = {"eos_token": "<eos>", "extra_special_tokens": named, **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_a_special_token_without_a_row_is_left_out(gemma_like, tmp_path):
    import transformers

    loaded = treadle.load(gemma_like, "cpu", "fp32")
    exported = treadle.export(gemma_like, tmp_path / "out").path
    theirs = transformers.AutoTokenizer.from_pretrained(exported)
    assert loaded.tokenizer.vocab_size == len(theirs) == loaded.model.shape.vocab_size


@pytest.mark.parametrize("use", ["lora", "distill", "new student", "prepared", "named"])
def test_training_gives_the_image_token_a_row_only_if_asked(gemma_like, tmp_path, use):
    text, model = write_corpus(tmp_path / "a.jsonl", documents=40), {"from": str(gemma_like)}
    teacher = {"objective": {"name": "distill", "teacher": str(gemma_like)}}
    more = {
        "lora": {"lora": {"rank": 2}},
        "distill": teacher,
        "new student": teacher | {"model": {"width": 32, "layers": 1, "heads": 2}},
        "named": {"special_tokens": ["<image_soft_token>"]},
    }
    if use == "prepared":
        prepare([text], load_tokenizer(gemma_like), text := tmp_path / "tokens")
    values = {"model": model, "data": {"seq_len": 16, "sources": {"a": str(text)}}}
    run = preflight(treadle.Recipe.from_dict(values | more.get(use, {})))
    sizes = run.tokenizer.vocab_size, run.shape.vocab_size
    assert sizes == ((263, 320) if use == "named" else (262, 262))


@pytest.mark.external
def test_llama_cpp_prints_runs_of_spaces_as_spaces(gemma_like, tmp_path):
    need_llama_cpp()
    file = treadle.export(gemma_like, tmp_path / "m.gguf", format="gguf").path
    assert "261 -> '  '" in llama_cpp("llama-tokenize", "-m", file, "-p", "a  b")
