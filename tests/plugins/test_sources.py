"""A plug-in's source is read like a file of its records."""

import json

import pytest

import treadle
from support.plugins import write_plugin
from support.runs import assert_identical
from support.tiny import tiny_recipe
from treadle.data.plugin_sources import with_records_written
from treadle.planning.resolve import resolve

SUMS = """
import itertools

@treadle.offer("sums")
class Sums(treadle.Source):
    class Options(treadle.Options):
        added: int = 1

    def records(self, files):
        prefix = "".join(file.read_text() for file in files)
        for n in itertools.count():
            yield f"{prefix}{n} + {self.options.added} = {n + self.options.added}"
"""


def test_it_trains_as_the_file_of_its_records_does(tmp_path):
    treadle.load_plugin(write_plugin(tmp_path / "sums.py", SUMS))
    prefix, file = tmp_path / "prefix.odd", tmp_path / "sums.jsonl"
    for run, (text, added, path) in enumerate(
        [("", 7, None), ("Q: ", 7, prefix), ("A ", 7, prefix)]
    ):
        prefix.write_text(text)
        source = {"kind": "sums", "added": added, "limit": 200, "path": path and str(path)}
        recipe = tiny_recipe(tmp_path, {"data.sources.text": source, "train.steps": 2})
        treadle.train(recipe, tmp_path / f"offered-{run}")
        rows = ({"text": f"{text}{n} + {added} = {n + added}"} for n in range(200))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        plain = recipe.with_overrides({"data.sources.text": str(file)})
        treadle.train(plain, tmp_path / f"plain-{run}")
        assert_identical(tmp_path / f"offered-{run}", tmp_path / f"plain-{run}")


@pytest.mark.parametrize("key", ["validation", "validation_sets.sums", "test", "withhold.sums"])
def test_held_out_data_may_come_from_one_too(tmp_path, key):
    treadle.load_plugin(write_plugin(tmp_path / "sums.py", SUMS))
    recipe = resolve(tiny_recipe(tmp_path, {f"data.{key}": {"kind": "sums", "limit": 20}}))
    assert list(recipe.plugins) == ["source/sums"]
    assert "records.jsonl" in with_records_written(recipe.data).model_dump_json()
