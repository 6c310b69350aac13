import numpy as np
import pytest

from treadle.evals.metrics import means, ratio


def test_the_standard_error_of_hellaswags_sample_is_the_known_one():
    summary = means([{"acc": 1}] * 156 + [{"acc": 0}] * 344, "acc")
    assert summary == pytest.approx({"count": 500, "acc": 0.312, "acc_stderr": 0.02074}, abs=1e-5)


def test_the_standard_error_of_a_ratio_agrees_with_the_bootstrap():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 100, 400)
    amounts = sizes * rng.normal(3, 0.5, 400)
    draws = rng.integers(0, 400, (2000, 400))
    bootstrap = (amounts[draws].sum(1) / sizes[draws].sum(1)).std()
    assert ratio("loss", amounts, sizes)["loss_stderr"] == pytest.approx(bootstrap, rel=0.06)


def test_one_example_has_no_standard_error():
    assert means([{"acc": 1}], "acc") == {"count": 1, "acc": 1, "acc_stderr": None}
