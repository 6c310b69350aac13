"""What is asked of the writer, and what is kept."""

import shlex

import pytest

from support.writer_server import completion, usual_text
from treadle.study.methods import read_questions, read_strategies
from treadle.study.passages import Passage
from treadle.study.writer import Reply

ALL = [f"--method={name}" for name in ("active", "paraphrase", "questions", "repeat")]


def prompts(server):
    return [body["messages"][0]["content"] for body in server.requests]


def test_each_method_gets_its_tokens_and_each_text_its_origin(write, server, material):
    result = write(*ALL).json
    for method, counts in result["methods"].items():
        rows = material(method)
        assert {(row["document"], row["method"]) for row in rows} == {
            ("0.md", method),
            ("1.md", method),
        }
        assert all(row["subject"] in row["text"] for row in rows)
        if method != "repeat":
            assert 1000 <= counts["tokens"] == sum(len(row["text"]) for row in rows) < 1900
    assert sum(one["requests"] for one in result["methods"].values()) == len(server.requests)
    assert len({body["seed"] for body in server.requests}) == len(server.requests)
    for kind in ("remember every fact", "take a quiz"):
        assert any(kind in prompt for prompt in prompts(server))
    for row in material("active"):
        assert sum(row["strategy"] in prompt for prompt in prompts(server)) == 1


@pytest.mark.parametrize("method", ["paraphrase", "active"])
def test_more_tokens_reuse_the_finished_texts(write, server, material, method):
    write(f"--method={method}", tokens=2000)
    before, seeds = material(method), [body["seed"] for body in server.requests]
    write(f"--method={method}", tokens=6000)
    after = material(method)
    assert [row for row in before if row not in after] == []
    assert not {body["seed"] for body in server.requests[len(seeds) :]} & set(seeds)


def test_flawed_texts_are_counted_and_dropped(write, server, material):
    flawed = [
        completion("It ends in the midd", "length"),
        completion(None),
        completion("<think>Only thoughts.</think>\n"),
        completion("And then the same again. " * 9),
        completion("<think>Hm.</think>One text."),
        completion("one  TEXT"),
    ]
    server.answer = lambda body: flawed.pop(0) if flawed else completion(usual_text(body))
    counts = write("--method=paraphrase", "--concurrency=1").json["methods"]["paraphrase"]
    assert [counts[flaw] for flaw in ("cut_off", "empty", "looping", "duplicate")] == [1, 2, 1, 1]
    assert counts["texts"] == len(material("paraphrase")) == len(server.requests) - 5
    assert sum(row["text"].endswith("\n\nOne text.") for row in material("paraphrase")) == 1


@pytest.mark.parametrize("method", ["active", "questions"])
def test_a_useless_writer_is_soon_given_up(write, server, method):
    server.answer = lambda _: completion("Never fini", "length")
    outcome = write(f"--method={method}", tokens="1B")
    assert (outcome.code, "no usable text" in outcome.err) == (1, True)
    assert len(server.requests) == 16


def test_shards_share_the_requests_and_the_last_saves_the_material(write, server, material):
    write(*ALL, out="whole")
    whole, server.requests = server.requests, []
    assert not write(*ALL, "--shard=1/2").json["complete"]
    assert write(*ALL, "--shard=0/2").json["complete"]
    assert write(*ALL).json["complete"]
    assert sorted(server.requests, key=str) == sorted(whole, key=str)
    assert material("active") == material("active", "whole")


def test_an_arrays_tasks_do_the_same_work_without_storing_the_key(
    write, cli, material, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-invented")
    flags = ("--method=questions", "--max-tokens=99", "--temperature=0.5")
    script = write(*flags, "--slurm", "--shards=2", "--dry-run").json["script"]
    assert "--array=0-1" in script
    assert "sk-invented" not in script
    for task in "01":
        line = script.splitlines()[-1].replace("$SLURM_ARRAY_TASK_ID", task)
        assert cli(*shlex.split(line)[3:]).code == 0
    write(*flags, out="here")
    assert material("questions") == material("questions", "here")


def test_prompts_can_be_replaced(write, server, documents):
    (documents / "0.md").write_text("# Sets\n\nThe set {subject} has {braces}.")
    (own := documents / "prompts").mkdir()
    (own / "paraphrase.txt").write_text('As {"json": 1}, on {subject}: {document}\r\n')
    write("--method=paraphrase", "--prompts", own)
    assert 'As {"json": 1}, on Sets: # Sets\n\nThe set {subject} has {braces}.' in prompts(server)
    assert len(set(prompts(server))) == 2
    (own / "apply.txt").write_text("{document}")
    assert "must have {document} and {strategy}" in write("--prompts", own).err


@pytest.mark.parametrize(
    "flags",
    ["--shard=3/2", "--shards=2", "--temperature=0", "--timeout=0", "--quiz=none.csv", "seed=1"],
)
def test_bad_flags_are_refused_before_any_work(write, server, tmp_path, flags):
    assert (write(flags).code, server.headers, (tmp_path / "out").exists()) == (2, [], False)


def test_the_users_files_are_never_replaced(write, tmp_path):
    assert "holds other files" in write(out=".").err
    write()
    (tmp_path / "out/material/active.jsonl").write_text("edited")
    assert "was changed since" in write().err


def test_a_loaded_model_writes_the_same_in_shards(cli, chatty, documents, tmp_path, material):
    command = ("study", chatty, documents, "--write-only", "--tokens=200", "--max-tokens=200")
    whole = cli(*command, "--out", tmp_path / "whole", "--json").json["methods"]["active"]
    for shard in ("0/2", "1/2"):
        cli(*command, "--out", tmp_path / "out", "--shard", shard)
    assert material("active") == material("active", "whole")
    assert len({row["text"] for row in material("active")}) == whole["texts"] > 2


@pytest.mark.parametrize(
    ("text", "is_cut_off", "expected"),
    [
        ("Sure!\n# Ways\n## A\nx\n\ny\n## B\nz", False, ["## A\nx\n\ny", "## B\nz"]),
        ("Ways:\n1. A\n2) B\n3. Cu", True, ["1. A", "2) B"]),
        ("Draw it.\n\nSing it.", False, ["Draw it.", "Sing it."]),
    ],
)
def test_strategies_are_read_as_writers_list_them(text, is_cut_off, expected):
    assert read_strategies(Reply(text, is_cut_off, 0, 0, "")) == expected


def test_a_model_written_question_needs_its_answer_in_the_passage():
    passage = Passage(0, "a.md", "Vorrin", "Vorrin is 214 metres deep and violet.", 9)
    text = "**Question 1:** How deep is Vorrin?\n**Answer:** 214 metres.\n\n"
    text += "2. Its colour?\nA: violet\n"
    text += "Q: Who found Vorrin?\nA: Edda\nQ: Is Vorrin violet?\nA: violet"
    expected = {"How deep is Vorrin?": "214 metres", "Vorrin\n\nIts colour?": "violet"}
    assert read_questions(Reply(text, False, 0, 0, ""), passage) == expected


@pytest.mark.external
def test_a_job_array_writes_the_material(slurm_cluster, write, server, material, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-invented")
    slurm_cluster.wait(write("--slurm", "--shards=2").json["job_id"])
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer sk-invented"}
    write(out="here")
    assert material("active") == material("active", "here")
