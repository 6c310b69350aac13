import pytest

from support.evals import write_random_model
from treadle.inference.loading import load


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
