import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from support.corpora import write_domains, write_jsonl
from support.encoders import TOPICS, write_encoder
from treadle.mixture.clustering import cluster, shards
from treadle.mixture.clustering.description import keywords
from treadle.recipe.schema import Recipe
from treadle.recipe.yaml_files import read_yaml


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def run(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_DOCUMENTS", 25)
    rng = random.Random(0)
    records = [
        {"body": " ".join(rng.choices(TOPICS[topic], k=rng.randint(20, 24))), "topic": topic}
        | {"quality": rng.gauss(1 if topic == "spam" else 4, 0.5)}
        for topic in list(TOPICS) * 40
    ]
    pile = write_jsonl(tmp_path / "pile.jsonl", records)
    flags = ("--model", model, "--field", "body", "--json")
    return lambda out, *more: cli("mix", "cluster", pile, "--out", tmp_path / out, *flags, *more)


def members(folder, key):
    return [
        Counter(json.loads(line)[key] for line in path.read_bytes().splitlines())
        for path in sorted(folder.glob("cluster-*.jsonl"))
    ]


def test_topics_become_sources_with_their_words(run, tmp_path):
    result = run("out", "--clusters", 3).json
    for counts, facts in zip(
        members(tmp_path / "out", "topic"), result["clusters"].values(), strict=True
    ):
        [(topic, count)] = counts.items()
        assert count == facts["documents"] == 40
        assert set(facts["words"]) == set(TOPICS[topic])
        assert facts["samples"][0].split()[0] in TOPICS[topic]
    block = read_yaml(tmp_path / "out" / "sources.yaml")
    recipe = Recipe.from_dict({"model": {"width": 64, "layers": 1}, **block})
    assert list(recipe.data.sources) == ["cluster-1", "cluster-2", "cluster-3"]
    assert "already done" in run("out", "--clusters", 3).err


def test_pruning_and_regrouping_keep_the_embeddings(run, tmp_path, monkeypatch):
    scored = ("--score-field", "quality", "--min-score")
    assert run("out", "--clusters", 3, *scored, 0).json["pruned"] == 0
    monkeypatch.setattr(cluster._LazyEmbedder, "__call__", None)
    assert "--regroup" in run("out", "--clusters", 2, *scored, 3).err
    assert run("out", "--clusters", 2, *scored, 3, "--regroup").json["pruned"] == 40
    assert sorted(map(list, members(tmp_path / "out", "topic"))) == [["code"], ["sea"]]
    assert "another --max-tokens" in run("out", *scored, 3, "--max-tokens", 8).err


@pytest.mark.parametrize(
    ("owner", "name", "calls"), [(cluster._LazyEmbedder, "__call__", 2), (cluster, "_line", 60)]
)
def test_an_interrupted_run_ends_with_the_same_files(
    run, tmp_path, monkeypatch, owner, name, calls
):
    whole = run("whole", "--clusters", 3).json
    original, made = getattr(owner, name), []

    def interrupted_once(*arguments):
        made.append(1)
        if len(made) == calls + 1:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted_once)
    assert run("out", "--clusters", 3).code == 75
    assert run("out", "--clusters", 3).json == whole
    assert len(made) == {"__call__": 5 + 1, "_line": 61 + 70}[name]  # Only one shard again.
    for path in (tmp_path / "whole").glob("*.jsonl"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--min-score", 3), "go together"),
        (("--score-field", "topic", "--min-score", 3), "pile.jsonl, line 1: --score-field"),
        (("--score-field", "quality", "--min-score", 9), "lower --min-score"),
        (("--clusters", 200), "120 documents, too few"),
    ],
)
def test_bad_input(run, flags, message):
    outcome = run("out", *flags)
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.external
def test_other_packages_have_nothing_to_say(model, tmp_path):
    """In a new process, since they speak as they are imported."""
    pile = write_jsonl(tmp_path / "pile.jsonl", [" ".join(words) for words in TOPICS.values()])
    flags = ("--model", model, "--clusters", "2", "--out", tmp_path / "out")
    command = [sys.executable, "-m", "treadle", "mix", "cluster", pile, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    said = done.stderr.removeprefix("Embedded 3 documents.\n")  # Told only on a slow host.
    assert (done.returncode, said) == (0, "Grouping 3 documents.\n")


def test_padding_and_order_do_not_change_an_embedding(model):
    from treadle.mixture.clustering.embedding import Embedder

    embed, texts = Embedder(model), ["whale ship wave sail buy", "self", "buy cheap"]
    np.testing.assert_allclose(embed(texts), [embed([text])[0] for text in texts], atol=1e-5)


def test_words_of_a_script_without_spaces():
    words = keywords({"ja": ["このファイルを削除する the"] * 3, "en": ["the file"] * 3})
    assert words["ja"][:2] == ["ファイル", "削除"]


@pytest.mark.acceptance
def test_six_real_domains_are_recovered(cli, tmp_path):
    pile = write_domains(tmp_path) / "pile.jsonl"
    result = cli("mix", "cluster", pile, "--clusters", 6, "--out", tmp_path / "out", "--json").json
    purity = sum(max(c.values()) for c in members(tmp_path / "out", "domain")) / result["documents"]
    print(f"purity: {purity:.3f}")
    assert purity >= 0.85


def test_the_encoding_can_be_named_and_a_test_split_is_refused(cli, model, tmp_path):
    texts = [f"{word} Ţară" for words in TOPICS.values() for word in words[:3]]
    (pile := tmp_path / "pile").mkdir()
    (pile / "train.csv").write_bytes("\n".join(["text", *texts]).encode("cp852"))
    flags = ("--model", model, "--clusters", 2, "--encoding", "cp852", "--out", tmp_path / "out")
    assert cli("mix", "cluster", pile, *flags).code == 0
    assert sum(members(tmp_path / "out", "text"), Counter()) == Counter(texts)
    (pile / "test.csv").write_text("text\nHeld out")
    assert "holds several splits" in cli("mix", "cluster", pile, *flags).err
