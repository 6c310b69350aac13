import csv

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from support.corpora import BYTES, prepare
from support.models import edit_json, small_bpe, write_tiny_model
from support.questions import chat_tokenizer, write_jsonl
from support.runs import assert_identical, tensors, train_on_ranks
from support.tiny import write_corpus
from support.tokenizer_folders import CHATML, declared, pieces, write_tokenizer
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.planning.preflight import preflight
from treadle.text.chat import prompt_ids

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CITED = "Yes<cite>7</cite>"
TOKENS = "special_tokens=[<cite>, </cite>]"
QUICK = ("logging.report=false", "train.precision=fp32", "train.compile=false")


def base_model(folder, tokenizer=BYTES, *, tied=False, rows=None):
    shape = {"vocab_size": rows or tokenizer.vocab_size, "layers": 1, "tie_embeddings": tied}
    return write_tiny_model(folder / "base", tokenizer, shape=shape)


def questions(folder, answer):
    rows = [{"question": f"Is {n} a number?", "answer": answer} for n in range(100)]
    return write_jsonl(folder / "qa.jsonl", rows)


def replies(run):
    with (run / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["after"] for row in csv.DictReader(file)}


def recipe_for(base, source, **values):
    return treadle.Recipe.from_dict(
        {
            "model": {"from": str(base)},
            "data": {"seq_len": 64, "sources": {"data": str(source)}},
            "train": {"steps": 4, "batch_size": 4, "precision": "fp32", "compile": False},
            "optimizer": {"lr": 1e-3},
            "logging": {"samples": 0, "report": False},
        }
        | values
    )


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("method", [(), ("lora.rank=8",)], ids=["full", "lora"])
def test_a_recipes_tokens_get_rows_and_are_learned(cli, tmp_path, method, tied):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base, run = base_model(tmp_path, tied=tied), tmp_path / "run"
    options = (TOKENS, "optimizer.lr=0.01", *method, *QUICK)
    done = cli("finetune", base, questions(tmp_path, CITED), *options, "--out", run)
    assert done.code == 0, done.err
    assert replies(run) == {CITED}
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert {"<cite>", "</cite>"} <= set(tokenizer.all_special_tokens)
    question = [{"role": "user", "content": "Is 5 a number?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :]
    assert reply.tolist() == [*b"Yes", 257, ord("7"), 258, 256]


def test_the_users_own_tokenizer_grows_the_embedding_and_its_tokens_are_trained(tmp_path):
    from transformers import AutoTokenizer

    base = base_model(tmp_path)
    theirs = AutoTokenizer.from_pretrained(base)
    theirs.add_special_tokens({"additional_special_tokens": ["<cite>", "</cite>"]})
    theirs.save_pretrained(tmp_path / "own")
    prepared = preflight(recipe_for(base, questions(tmp_path, CITED), tokenizer=f"{tmp_path}/own"))
    targets = prepared.corpus.sources["data"].row(0).targets
    assert targets[targets >= 0].tolist() == [*theirs(CITED).input_ids, 256]
    assert prepared.shape.vocab_size == 320


def test_a_new_special_token_that_raw_text_cannot_write_is_named(tmp_path, capsys):
    base = base_model(tmp_path)
    edit_json(base / "tokenizer_config.json", additional_special_tokens=["<cite>"])
    treadle.train(recipe_for(base, write_corpus(tmp_path / "text.jsonl")), tmp_path / "run")
    assert "<cite> stays ordinary text" in capsys.readouterr().err


def test_a_larger_vocabulary_of_ordinary_tokens_needs_its_size_stated(tmp_path):
    small_bpe().save(tmp_path / "other")
    source = write_corpus(tmp_path / "text.jsonl")
    recipe = recipe_for(base_model(tmp_path), source, tokenizer=f"{tmp_path}/other")
    with pytest.raises(InputError, match=r"set model\.vocab_size=320"):
        preflight(recipe)
    treadle.train(recipe.with_overrides(["model.vocab_size=320"]), tmp_path / "run")
    assert find_model(tmp_path / "run").weights().read(HEAD).shape == (320, 64)


def test_new_tokens_count_in_raw_text_and_leave_prepared_text_usable(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": f"{n} <cite>"} for n in range(50)])
    prepare([write_corpus(tmp_path / "old.jsonl")], BYTES, tmp_path / "tokens")
    data = {"seq_len": 64, "sources": {"new": str(text), "old": str(tmp_path / "tokens")}}
    recipe = recipe_for(base_model(tmp_path), text, data=data)
    for tokens, expected in (([], False), (["<cite>"], True)):
        corpus = preflight(recipe.with_overrides({"special_tokens": tokens})).corpus
        assert (257 in corpus.sources["new"].row(0).tokens) == expected
        assert ("holds <cite> as ordinary text" in " ".join(corpus.summary)) == expected


def test_new_tokens_that_frame_turns_are_the_templates_alone(tmp_path):
    base = base_model(tmp_path, BYTES.with_chat_template(CHATML))
    tokens = ["<|im_start|>", "<|im_end|>", "<cite>"]
    prepared = preflight(recipe_for(base, questions(tmp_path, "a"), special_tokens=tokens))
    ids = prompt_ids(prepared.tokenizer, [{"role": "user", "content": "".join(tokens)}])
    assert [id_ for id_ in ids if id_ > 255] == [257, 259, 258, 257]
    assert 258 in prepared.traits["stop_ids"]


UNTRAINED = {
    "alike": lambda table: table[257].expand(6, -1).clone(),
    "nearly alike": lambda table: table[257] + 0.001 * torch.randn(6, 64),
    "zero": lambda table: torch.zeros_like(table[257:]),
}


@pytest.mark.parametrize("rows", UNTRAINED.values(), ids=UNTRAINED)
def test_lora_learns_to_end_a_turn_whose_token_was_never_trained(cli, tmp_path, rows):
    base, run = base_model(tmp_path, chat_tokenizer(CHATML)), tmp_path / "run"
    before = load_file(base / "model.safetensors")
    for name in (EMBEDDING, HEAD):
        before[name][257:] = rows(before[name])
    save_file(before, base / "model.safetensors")
    options = ("lora.rank=8", "optimizer.lr=0.01", *QUICK)
    assert cli("finetune", base, questions(tmp_path, "Yes"), *options, "--out", run).code == 0
    assert replies(run) == {"Yes"}
    after = load_file(run / "model/model.safetensors")
    for name in (EMBEDDING, HEAD):
        changed = (after[name] != before[name]).any(dim=1).nonzero().flatten().tolist()
        assert changed in ([261, 262], [261])  # A last <|im_end|> is never read.


def test_cached_text_is_not_reused_under_other_tokenizer_settings(tmp_path):
    from transformers import AutoTokenizer

    text = write_jsonl(tmp_path / "text.jsonl", [{"text": " the mill"}])
    data = {"seq_len": 64, "validation_fraction": 0, "bos": False, "sources": {"data": str(text)}}
    base, found = base_model(tmp_path, rows=320), []
    for name, settings in (("bare", {}), ("llama", {"tokenizer_class": "LlamaTokenizer"})):
        folder = write_tokenizer(tmp_path / name, pieces, settings)
        prepared = preflight(recipe_for(base, text, data=data, tokenizer=str(folder)))
        found.append(prepared.corpus.sources["data"].row(0).tokens.tolist())
    expected = AutoTokenizer.from_pretrained(folder)(" the mill").input_ids
    assert [ids[: len(expected)] == expected for ids in found] == [False, True]


def test_lora_leaves_trained_rows_alone(tmp_path):
    base = base_model(tmp_path, chat_tokenizer(CHATML))
    assert preflight(recipe_for(base, questions(tmp_path, "a"), lora={})).recipe.lora.rows == []


def test_trained_rows_resume_exactly_and_shard(tmp_path):
    base, source = base_model(tmp_path), questions(tmp_path, CITED)
    recipe = recipe_for(base, source, lora={"rank": 2}, special_tokens=["<cite>"])
    treadle.train(recipe, tmp_path / "whole")
    train_on_ranks(2, [(recipe.with_overrides(["parallel.shard=2"]), tmp_path / "sharded", None)])
    torch.testing.assert_close(
        tensors(tmp_path / "sharded"), tensors(tmp_path / "whole"), atol=1e-4, rtol=1e-3
    )
    treadle.train(recipe, tmp_path / "stopped", stop_at=2)
    base.rename(tmp_path / "moved")
    (tmp_path / "stopped/base").symlink_to(tmp_path / "moved")
    treadle.train(recipe, tmp_path / "stopped")
    assert_identical(tmp_path / "stopped", tmp_path / "whole")


def test_a_token_without_a_row_stays_text_unless_the_model_needs_it(tmp_path, capsys):
    base = base_model(tmp_path)
    edit_json(base / "tokenizer_config.json", pad_token="<pad>")
    assert treadle.load(base).tokenizer.encode_with_specials("<pad>") == [*b"<pad>"]
    assert "no row for <pad>" in capsys.readouterr().err
    edit_json(base / "tokenizer_config.json", eos_token="<|im_end|>")
    with pytest.raises(InputError, match="grows its embedding"):
        treadle.load(base)


@pytest.mark.parametrize("rows", [257, 320])
def test_a_run_that_missed_a_side_file_goes_on_only_if_its_tokens_were_right(
    tmp_path, capsys, rows
):
    base = base_model(tmp_path, rows=rows)
    right = recipe_for(base, write_corpus(tmp_path / "plain.jsonl"), defaults=1)
    wrong = recipe_for(base, questions(tmp_path, CITED), defaults=1)
    treadle.train(right, tmp_path / "whole")
    for name, recipe in (("right", right), ("wrong", wrong)):
        treadle.train(recipe, tmp_path / name, stop_at=2)
    edit_json(base / "tokenizer_config.json", **declared(257, "<cite>", special=False))
    treadle.train(right, tmp_path / "right")
    assert_identical(tmp_path / "right", tmp_path / "whole")
    if rows > 257:
        with pytest.raises(InputError, match="data 'data' has changed"):
            treadle.train(wrong, tmp_path / "wrong")
        assert "trained on wrong tokens" in capsys.readouterr().err
        assert find_model(tmp_path / "wrong").load_tokenizer().vocab_size == 257
