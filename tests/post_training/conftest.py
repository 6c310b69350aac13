import pytest

from support.models import write_tiny_model
from support.pairs import text_pairs, write_pairs
from support.questions import write_jsonl


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A model, another of other sizes, and 5 or 30 rows of pairs and of answers."""
    folder = tmp_path_factory.mktemp("post")
    write_tiny_model(folder / "model")
    other = {"width": 48, "layers": 3, "qk_norm": True, "tie_embeddings": False}
    write_tiny_model(folder / "other", shape=other)
    for count in (5, 30):
        write_pairs(folder / f"pairs{count}.jsonl", count)
        rows = [{"prompt": p["prompt"], "completion": p["chosen"]} for p in text_pairs(count)]
        write_jsonl(folder / f"answers{count}.jsonl", rows)
    return folder
