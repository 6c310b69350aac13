"""The hub's own clients, against a stand-in on loopback."""

import itertools
import json

import pytest

from support.corpora import corpus_of, documents_of, numbered
from support.hub import COMMIT, serve_hub
from treadle.data.examples.reading import holds_examples, read_examples
from treadle.errors import InputError
from treadle.hub import HubBusyError, snapshot
from treadle.recipe.data import SourceSpec

QUESTIONS = [{"question": f"{n} + 1?", "answer": str(n + 1), "text": "x"} for n in range(9)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path) as served:
        yield served


def lines(rows):
    return "".join(
        json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows
    ).encode()


def corpus(**keys):
    return corpus_of({"a": {"hub": "owner/name", **keys}}, validation_fraction=0, seq_len=128)


def once(number, status):
    counter = itertools.count()
    return lambda _: status if next(counter) == number else None


def test_no_one_failed_request_changes_what_a_dataset_holds(monkeypatch, tmp_path):
    for number, status in enumerate(itertools.cycle([500, 429, 503])):
        with serve_hub(monkeypatch, tmp_path / str(number)) as hub:
            hub.files, hub.fail = {"train.jsonl": lines(QUESTIONS)}, once(number, status)
            found = corpus()
        assert (found.has_examples, len(found.sources["a"])) == (True, 9), hub.requests[number]
        if number >= len(hub.requests):
            break
    assert number > 5


def test_a_hub_that_stays_down_is_named_and_leaves_nothing_wrong_behind(hub):
    hub.files = {"train.jsonl": lines(QUESTIONS)}
    hub.fail = lambda request: 500 if request.endswith("train.jsonl") else None
    with pytest.raises(HubBusyError, match="keeps answering 500"):
        corpus()
    hub.fail = lambda _: None
    assert corpus().has_examples
    with pytest.raises(InputError, match="Check its name"):
        corpus(hub="owner/other")


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_error_gives_neither_a_wrong_name_nor_an_older_model(status, hub):
    for hub.commit in ("a" * 40, "b" * 40):
        hub.files, hub.fail = {"config.json": hub.commit.encode()}, once(0, status)
        assert (snapshot("owner/name", ["*.json"]) / "config.json").read_text() == hub.commit
    hub.fail = lambda _: status
    with pytest.raises(HubBusyError, match=f"keeps answering {status}"):
        snapshot("owner/name", ["*.json"])


def test_a_download_goes_on_from_the_file_that_failed(hub, tmp_path):
    texts = numbered(30)
    hub.files = {f"train-{n}.jsonl": lines(texts[10 * n : 10 * n + 10]) for n in range(3)}
    hub.fail = lambda request: 502 if request.endswith("train-2.jsonl") else None
    with pytest.raises(HubBusyError):
        corpus()
    hub.fail, hub.requests = lambda _: None, []
    assert documents_of(corpus().sources["a"]) == texts
    assert hub.downloads() == {"train-2.jsonl"}
    assert not list(tmp_path.glob("treadle/tokens/hub/*"))


def test_what_configurations_share_is_read_once(hub):
    a, b, c = (numbered(3, name) for name in "abc")
    configs = {
        "default": "[train-a.jsonl, train-b.jsonl]",
        "more": "c.jsonl",
        "sample": "*-a.jsonl",
    }
    card = "".join(
        f"- {{config_name: {name}, data_files: {files if '[' in files else repr(files)}}}\n"
        for name, files in configs.items()
    )
    hub.files = {"train-a.jsonl": lines(a), "train-b.jsonl": lines(b), "c.jsonl": lines(b[:1] + c)}
    hub.files["README.md"] = f"---\nconfigs:\n{card}---\n".encode()
    assert documents_of(corpus(config="all").sources["a"]) == a + b + c


def test_a_datasets_commit_is_recorded_and_then_needs_no_network(hub):
    hub.files = {"train.jsonl": lines(numbered(50))}
    online = corpus(revision="v1")
    assert online.pins["data.sources.a.revision"] == COMMIT
    hub.requests = []
    offline = corpus(revision=COMMIT)
    assert (offline.sources["a"].fingerprint, hub.requests) == (online.sources["a"].fingerprint, [])


def test_the_first_examples_are_kept_and_more_can_follow(hub):
    def answers(limit):
        spec = SourceSpec(hub="owner/name", revision=COMMIT, limit=limit)
        assert holds_examples(spec)
        return [example.messages[1]["content"] for example in read_examples(spec).examples]

    hub.files = {"train.jsonl": lines(QUESTIONS * 30)}
    first, hub.requests = answers(2), []
    assert (first, answers(2), hub.requests) == (["1", "2"], first, [])
    assert answers(None) == list("123456789") * 30
