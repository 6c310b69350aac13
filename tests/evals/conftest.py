import pytest

from support.evals import write_random_model
from treadle.inference.generation import Completion
from treadle.inference.loading import LoadedModel, load


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("evals") / "model")


@pytest.fixture(scope="session")
def loaded(model_folder):
    return load(model_folder, "cpu", "fp32")


@pytest.fixture(scope="session")
def reference_model(model_folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_folder).eval().requires_grad_(False)


@pytest.fixture
def replying(monkeypatch):
    """Makes every model write this text, a byte at a time and for as long as it is let."""

    def install(text):
        def completions(self, requests, *, is_done, **_):
            ids = list(text.encode())[: requests[0].max_tokens]
            end = next((n for n in range(1, len(ids)) if is_done(ids[:n])), len(ids))
            return [Completion(number, ids[:end]) for number in range(len(requests))]

        monkeypatch.setattr(LoadedModel, "completions", completions)

    return install
