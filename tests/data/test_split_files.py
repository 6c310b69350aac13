"""A folder with a dataset's splits does not train on the held-out ones unasked."""

from pathlib import Path

import numpy as np
import pytest

from support.tiny import tiny_recipe, write_corpus
from treadle.data.splits import held_out_splits
from treadle.errors import InputError
from treadle.planning.preflight import preflight


def test_a_test_split_is_trained_on_only_if_it_is_listed(tmp_path):
    (folder := tmp_path / "dataset").mkdir()
    train, test = (
        str(write_corpus(folder / f"{name}-00000.jsonl", seed=seed))
        for seed, name in enumerate(("train", "test"))
    )

    def tokens(path, **more):
        data = {"sources": {"text": {"path": path}}, "validation_fraction": 0, **more}
        return preflight(tiny_recipe(tmp_path, {"data": data})).corpus.tokens["text"]

    with pytest.raises(InputError, match=r"would train on .*test-00000"):
        tokens(str(folder))
    assert tokens(str(folder), test=test) == tokens(train) < tokens([train, test])
    assert tokens(str(folder), mask_held_out=False) == tokens([train, test])


@pytest.mark.parametrize(
    ("train", "other", "is_held_out"),
    [
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", True),
        ("wiki.train.raw", "wiki.valid.raw", True),
        ("TinyStories-train.txt", "TinyStories-valid.txt", True),
        ("train/chunk1/0.jsonl.zst", "test/chunk1/0.jsonl.zst", True),
        ("train/00.jsonl.zst", "val.jsonl.zst", True),
        ("train_sft-00000.parquet", "test_sft-00000.parquet", True),
        ("faq_train.csv", "TestSet.csv", True),
        ("train-0.jsonl", "more.jsonl", False),
        ("night_train.txt", "turing_test.txt", False),
        ("train.txt", "testament.txt", False),
        ("web.txt", "test.txt", False),
    ],
)
def test_splits_are_known_under_their_published_names(train, other, is_held_out):
    files = [Path("/data/test", name) for name in (train, other)]
    assert held_out_splits(files) == files[1:] * is_held_out


def test_token_files_do_not_bring_their_validation_split_along(tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    for seed, name in enumerate(("train.bin", "val.bin")):
        np.random.default_rng(seed).integers(1, 256, 4000, np.uint16).tofile(folder / name)

    def tokens(**more):
        data = {"sources": {"text": {"path": str(folder)}}, **more}
        return preflight(tiny_recipe(tmp_path, {"data": data})).corpus.tokens["text"]

    with pytest.raises(InputError, match=r"would train on .*val\.bin"):
        tokens()
    assert tokens(validation=str(folder / "val.bin")) == 4000


def test_splits_are_prepared_together_only_if_each_is_named(tmp_path, cli):
    splits = [tmp_path / "dataset" / name for name in ("train", "test")]
    for folder in splits:
        folder.mkdir(parents=True)
        (folder / "a.txt").write_text(f"The {folder.name} text.")
    flags = ("--tokenizer", "bytes", "--out", tmp_path / "tokens", "--json")
    refused = cli("prepare", tmp_path / "dataset", *flags)
    assert (refused.code, "holds several splits" in refused.err) == (2, True)
    assert cli("prepare", *splits, *flags).json["documents"] == 2
