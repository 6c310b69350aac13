"""Documents begin as the base model's did."""

import pytest
import transformers

from support.corpora import BYTES, ids_of, prepare, write_jsonl
from treadle.data.corpus import open_corpus
from treadle.errors import RecipeError
from treadle.recipe.schema import Recipe

WITH_BOS = BYTES.with_bos(True)


def corpus(path, tokenizer=WITH_BOS, defaults=2, **data):
    data = {"sources": {"a": path}, "validation_fraction": 0, **data}
    values = {"defaults": defaults, "model": {"from": "owner/base"}, "data": data}
    return open_corpus(Recipe.from_dict(values), tokenizer)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_documents_begin_as_transformers_begins_them(adds_bos, tmp_path):
    tokenizer = BYTES.with_bos(adds_bos)
    tokenizer.save(tmp_path / "base")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")("One.").input_ids
    found = corpus(write_jsonl(tmp_path / "a.jsonl", ["One."] * 2), tokenizer)
    assert ids_of(found.sources["a"]) == [*theirs, 256] * 2
    assert (len(theirs), found.pins["data.bos"]) == (4 + adds_bos, adds_bos)


@pytest.mark.parametrize("keys", [{"bos": False}, {"defaults": 1}])
def test_a_recipe_may_do_without(keys, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["One."])
    assert ids_of(corpus(path, **keys).sources["a"]) == [*b"One.", 256]


def test_files_that_were_prepared_without_it_are_refused(tmp_path):
    prepare([write_jsonl(tmp_path / "a.jsonl", ["One."])], WITH_BOS, tmp_path / "o", bos=False)
    with pytest.raises(RecipeError, match=r"with --bos, or set data\.bos=false"):
        corpus(tmp_path / "o")
