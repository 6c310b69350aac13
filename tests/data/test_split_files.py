"""A folder with a dataset's splits does not train on the held-out ones unasked."""

import pytest

from support.tiny import tiny_recipe, write_corpus
from treadle.errors import InputError
from treadle.training.preflight import preflight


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
