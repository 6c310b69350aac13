import json
import os
import random

import pytest

import treadle
from support.invented import write_subjects
from support.models import edit_json
from support.questions import QWEN_STYLE, write_jsonl, write_model
from support.tiny import WORDS
from support.writer_server import writer_server
from treadle.planning.finetune import finetune_recipe


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("study") / "model", QWEN_STYLE)
    edit_json(folder / "config.json", max_position_embeddings=2048)
    return folder


@pytest.fixture(scope="session")
def chatty(learner, tmp_path_factory):
    """A model that answers anything with a few letters, and then ends its turn."""
    folder, rng = tmp_path_factory.mktemp("chatty"), random.Random(0)
    rows = [{"question": f"{n}?", "answer": " ".join(rng.choices(WORDS, k=5))} for n in range(80)]
    write_jsonl(folder / "chats.jsonl", rows)
    changes = ["optimizer.lr=1e-2", "logging.report=false", "logging.samples=0"]
    treadle.train(
        finetune_recipe(str(learner), str(folder / "chats.jsonl"), changes), folder / "run"
    )
    return folder / "run/model"


@pytest.fixture(autouse=True)
def _no_key_of_the_users(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def documents(tmp_path):
    return write_subjects(tmp_path, 2)[0]


@pytest.fixture
def server():
    with writer_server() as running:
        yield running


@pytest.fixture
def write(cli, learner, documents, server, tmp_path):
    """`study --write-only` with the mock as the writer."""

    def run(*flags, out="out", tokens=1000):
        usual = ("--out", tmp_path / out, "--writer", server.url, "--tokens", tokens)
        return cli("study", learner, documents, *usual, "--write-only", "--json", *flags)

    return run


@pytest.fixture
def material(tmp_path):
    def rows(method, out="out"):
        text = (tmp_path / out / "material" / f"{method}.jsonl").read_text()
        return [json.loads(line) for line in text.split("\n") if line]

    return rows
