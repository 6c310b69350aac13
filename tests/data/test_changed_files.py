"""A file is checked again when its size or times change, and redone when its content does."""

import json
import os

import numpy as np
import pytest

from support.corpora import BYTES, corpus_of, numbered, prepare, write_jsonl
from support.evals import write_random_model
from support.searches import write_search
from treadle.campaign.trials.runner import open_runner
from treadle.data import corpus, memos
from treadle.data.inputs import expand_paths, file_stamps
from treadle.data.preparing import input_groups as parts
from treadle.data.preparing import prepare as preparing
from treadle.data.tokens import manifest
from treadle.errors import InputError
from treadle.files import json_sha256
from treadle.mixture.definition import Search

RECIPE = """
model: {width: 32, layers: 1, heads: 2}
data: {seq_len: 16, sources: {a: %s}, validation_fraction: 0}
train: {steps: 3, batch_size: 2, compile: false}
"""


def overwrite(path, start, content):
    """In place, and with the time of modification set back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def raw(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", numbered(50))


def test_an_edit_that_keeps_size_and_time_is_not_already_prepared(raw, tmp_path):
    first = prepare([raw], BYTES, tmp_path / "o")
    raw.chmod(0o600)
    os.utime(raw)
    assert prepare([raw], BYTES, tmp_path / "o") == first
    overwrite(raw, 10, b"D")
    with pytest.raises(InputError, match="since changed files"):
        prepare([raw], BYTES, tmp_path / "o")


def test_touched_or_moved_text_is_not_tokenized_again(raw, tmp_path, monkeypatch):
    first = corpus_of(raw).sources["a"].fingerprint
    monkeypatch.setattr(preparing, "write_shard", None)
    raw.chmod(0o600)
    raw = raw.rename(tmp_path / "b.jsonl")
    assert corpus_of(raw).sources["a"].fingerprint == first
    for module in (memos, manifest):  # Nor is anything hashed twice.
        monkeypatch.setattr(module, "file_sha256", lambda path: pytest.fail(f"{path} is hashed"))
    assert corpus_of(raw).sources["a"].fingerprint == first


def test_a_damaged_shard_is_refused_and_a_touched_one_is_not(raw, tmp_path):
    prepare([raw], BYTES, tmp_path / "o")
    first = corpus_of(tmp_path / "o").sources["a"].fingerprint
    os.utime(shard := tmp_path / "o/shard-00000-00000.bin")
    assert corpus_of(tmp_path / "o").sources["a"].fingerprint == first
    overwrite(shard, 100, b"\0\0")
    for use in (corpus_of, lambda out: prepare([raw], BYTES, out)):
        with pytest.raises(InputError, match="has changed since it was prepared"):
            use(tmp_path / "o")


def test_a_folder_that_knows_its_inputs_by_their_times_is_already_prepared(raw, tmp_path):
    made = prepare([raw], BYTES, tmp_path / "o")
    stored = json.loads((path := tmp_path / "o/manifest.json").read_text())
    identity = [file_stamps([raw]), None, None, parts.SMALLEST_SHARD]
    stored["inputs"] = json_sha256([[BYTES.fingerprint, None, 256], [identity]])
    del stored["remarks"]
    path.write_text(json.dumps(stored))
    assert prepare([raw], BYTES, tmp_path / "o").shards == made.shards


@pytest.mark.parametrize(("zeroed", "hashed"), [(2, 1 << 28), (1 << 18, 0)], ids=["whole", "huge"])
def test_a_run_notices_that_a_large_token_file_was_edited(
    zeroed, hashed, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(corpus, "_MOST_HASHED_BYTES", hashed)
    np.full(19_000_000, 7, "<u2").tofile(path := tmp_path / "a.npy")
    (tmp_path / "r.yaml").write_text(RECIPE % "a.npy")
    command = ["train", tmp_path / "r.yaml", "--out", tmp_path / "run"]
    assert cli(*command, "--stop-at", 1).code == 75
    overwrite(path, 1_000_000, bytes(zeroed))
    refused = cli(*command)
    assert (refused.code, "data.sources.a (by its" in refused.err) == (2, True)
    overwrite(path, 1_000_000, b"\7\0" * (zeroed // 2))
    assert cli(*command).code == 0


@pytest.mark.parametrize(("path", "out"), [(".", "runs/a"), ("'**'", "a"), (".", ".")])
def test_a_run_does_not_read_its_own_files(path, out, tmp_path, cli):
    (tmp_path / "novel.txt").write_text("It was a fine day. " * 9)
    (tmp_path / "r.yaml").write_text(RECIPE % path)
    command = ["train", tmp_path / "r.yaml", "--out", tmp_path / out]
    outcomes = [cli(*command, "--stop-at", 1), cli(*command)]
    assert [outcome.code for outcome in outcomes] == [75, 0], outcomes[-1].err
    for outcome in outcomes:
        assert "data.sources.a: 1 document of 172 tokens from" in outcome.err
        assert "(a recipe)" in outcome.err
    assert "already finished" in cli(*command).err


def test_exports_and_searches_are_no_data(tmp_path, cli):
    project, model = tmp_path / "project", write_random_model(tmp_path / "model")
    (project / "mine").mkdir(parents=True)
    own = [project / "mine" / name for name in ("tokenizer.json", "training.json")]
    for path in own:
        path.write_text('{"text": "Mine, under the names of a tokenizer."}')
    for kind, name in (("hf", "exported"), ("gguf", "model.gguf")):
        assert cli("export", model, "--format", kind, "--out", project / name).code == 0
    with open_runner(project / "search", Search.load(write_search(tmp_path))):
        pass
    assert expand_paths([project]) == expand_paths([project / "**"]) == own
