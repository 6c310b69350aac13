import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.corpora import BYTES, corpus_of, numbered, prepare, prepared_ids, prose, write_jsonl
from treadle.data.preparing import input_groups as parts
from treadle.data.preparing import prepare as preparing
from treadle.errors import InputError
from treadle.text.tokenizer import load_tokenizer

TEXTS = numbered(600)


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_SHARD", 4096)


@pytest.fixture
def raw(tmp_path):
    """One file of several shards, and small ones that share a shard."""
    for number, (start, end) in enumerate([(0, 500), (500, 520), (520, 540), (540, 600)]):
        write_jsonl(tmp_path / "raw" / f"{number}.jsonl", TEXTS[start:end])
    return tmp_path / "raw"


def expected_ids(texts, before=(), after=(256,)):
    return [id_ for text in texts for id_ in (*before, *text.encode(), *after)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_prepare_writes_the_documents_in_order_and_only_once(cli, raw, tmp_path):
    command = ["prepare", raw, "--tokenizer", "bytes", "--out", raw / "tokens", "--json"]
    result = cli(*command).json
    assert prepared_ids(raw / "tokens") == expected_ids(TEXTS)
    assert (result["documents"], result["tokens"]) == (600, len(expected_ids(TEXTS)))
    again = cli(*command)
    assert again.json == result
    assert "already prepared" in again.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--bos", "--limit", 510], expected_ids(TEXTS[:510], before=[256])),
        (["--no-eos"], expected_ids(TEXTS, after=[])),
        (["--eos-id", 300], expected_ids(TEXTS, after=[300])),
    ],
)
def test_options_shape_the_documents(flags, expected, cli, raw, tmp_path):
    assert cli("prepare", raw, "--tokenizer", "bytes", "--out", tmp_path / "o", *flags).code == 0
    assert prepared_ids(tmp_path / "o") == expected


def test_one_long_text_file_spans_shards_as_one_document(cli, tmp_path):
    text = prose(1000)
    (tmp_path / "a.txt").write_text(text)
    manifest = prepare([tmp_path / "a.txt"], BYTES, tmp_path / "out")
    assert len(manifest.shards) > 3
    assert prepared_ids(tmp_path / "out") == expected_ids([text])
    assert cli("inspect", tmp_path / "out", "--json").json["count"] == 1


@pytest.mark.parametrize(("tasks", "first"), [(2, 0), (2, 1), (7, 0)])
def test_shares_add_up_to_the_same_folder(tasks, first, raw, tmp_path):
    prepare([raw], BYTES, tmp_path / "whole")
    with ThreadPoolExecutor(tasks) as pool:
        shares = [(task, tasks) for task in range(first, first + tasks)]
        list(pool.map(lambda share: prepare([raw], BYTES, tmp_path / "o", shard=share), shares))
    assert contents(tmp_path / "o") == contents(tmp_path / "whole")


def test_an_unfinished_folder_is_not_trained_on(raw, tmp_path):
    assert prepare([raw], BYTES, tmp_path / "o", shard=(0, 2)) is None
    with pytest.raises(InputError, match="not fully prepared"):
        corpus_of(tmp_path / "o")


KILLED = """
import os, sys
from treadle.cli.main import main
from treadle.data.preparing import input_groups as parts
from treadle.data.preparing import shard_writer
parts.SMALLEST_SHARD = 4096
write = shard_writer.write_keys
def write_or_die(path, *table):
    write(path, *table)
    if "00000-00002" in path.name:
        os.kill(os.getpid(), 9)
shard_writer.write_keys = write_or_die
main(sys.argv[1:])
"""


def test_after_a_kill_only_the_missing_shards_are_written(cli, raw, tmp_path):
    command = ["prepare", raw, "--tokenizer", "bytes", "--out", tmp_path / "o"]
    assert subprocess.run([sys.executable, "-c", KILLED, *command], check=False).returncode == -9
    resumed = cli(*command)
    assert "00000-00001" not in resumed.err
    assert "00000-00002" in resumed.err
    prepare([raw], BYTES, tmp_path / "whole")
    assert contents(tmp_path / "o") == contents(tmp_path / "whole")


def test_mending_a_bad_file_keeps_the_work_on_the_others(cli, raw, tmp_path):
    command = ["prepare", raw, "--tokenizer", "bytes", "--out", tmp_path / "o"]
    (raw / "3.jsonl").write_text('{"text": "a"}\n' * 300 + "oops\n")
    assert "3.jsonl, line 301" in cli(*command).err
    write_jsonl(raw / "3.jsonl", TEXTS[540:])
    assert "0.jsonl" not in cli(*command).err
    assert prepared_ids(tmp_path / "o") == expected_ids(TEXTS)


def test_finished_work_is_never_replaced(raw, tmp_path):
    prepare([raw], BYTES, tmp_path / "o")
    before = contents(tmp_path / "o")
    with pytest.raises(InputError, match="other settings"):
        prepare([raw], BYTES, tmp_path / "o", bos=True)
    assert contents(tmp_path / "o") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "3/2"], "no shard 3/2"),
        (["--shard", "half"], "takes I/N"),
        (["--shards", "2"], "--slurm --shards"),
        (["--limit", "0"], "1 or more"),
        (["--no-eos", "--eos-id", "3"], "no effect"),
        (["--field", "body"], "no field 'body'"),
    ],
)
def test_bad_flags_are_refused(flags, message, cli, raw, tmp_path):
    outcome = cli("prepare", raw, "--tokenizer", "bytes", "--out", tmp_path / "o", *flags)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_raw_text_is_tokenized_once_until_it_changes(raw, tmp_path, monkeypatch):
    def fingerprint():
        return corpus_of(raw, cache_dir=tmp_path / "cache").sources["a"].fingerprint

    first = fingerprint()
    assert len(list(tmp_path.glob("cache/tokens/*/manifest.json"))) == 1
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "write_shard", None)
        assert fingerprint() == first
    path, status = raw / "1.jsonl", (raw / "1.jsonl").stat()
    original = path.read_text()
    path.write_text(original.replace("says", "said", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint() != first
    path.write_text(original)
    raw = raw.rename(tmp_path / "moved")
    assert fingerprint() == first


def test_the_tokenizer_command_trains_once(cli, tmp_path):
    (tmp_path / "a.txt").write_text(prose(300))
    command = ["tokenizer", tmp_path, "--out", tmp_path / "tok", "--vocab-size"]
    assert cli(*command, 320, "--json").json["vocab_size"] == 320
    assert len(load_tokenizer(tmp_path / "tok").encode(" heddle")) == 1
    assert "already trained" in cli(*command, 320).err
    assert "Choose another folder" in cli(*command, 330).err
    assert "between 259" in cli(*command, 100).err


def test_a_tokenizer_on_a_budget_learns_from_every_file(cli, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["alpha"] * 100 + ["omega"] * 900)
    write_jsonl(tmp_path / "b.jsonl", ["gamma"] * 1000)
    flags = ["--vocab-size", 300, "--max-characters", "1K", "--out", tmp_path / "tok"]
    assert "enough for only" in cli("tokenizer", tmp_path, *flags).err
    encoded = load_tokenizer(tmp_path / "tok").encode_batch(["alpha", "gamma", "omega"])
    assert [len(ids) == 1 for ids in encoded] == [True, True, False]


def test_inspect_shows_text_and_its_tokens_alike(cli, raw, tmp_path):
    prepare([raw], BYTES, tmp_path / "o")
    text = cli("inspect", raw, "--show", 2, "--tokenizer", "bytes", "--json").json
    tokens = cli("inspect", tmp_path / "o", "--show", 2, "--json").json
    assert text["samples"] == TEXTS[:2]
    assert tokens["samples"] == [f"{sample}<|endoftext|>" for sample in TEXTS[:2]]
    for key in ("count", "tokens", "ids"):
        assert text[key] == tokens[key]
    assert "documents: 600" in cli("inspect", raw).out


@pytest.mark.external
def test_a_job_array_prepares_the_folder(slurm_cluster, cli, raw, tmp_path):
    command = ["prepare", raw, "--tokenizer", "bytes", "--bos", "--out", tmp_path / "o", "--json"]
    slurm_cluster.wait(cli(*command, "--slurm", "--shards", 2).json["job_id"])
    assert json.loads((tmp_path / "o" / "manifest.json").read_text())["documents"] == 600
    assert prepared_ids(tmp_path / "o") == expected_ids(TEXTS, before=[256])
