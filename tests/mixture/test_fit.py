import numpy as np
import pytest

MIXTURES = np.random.default_rng(0).dirichlet(np.ones(3), 30).round(4)
LOSSES = -np.log(MIXTURES + 1e-3)


def write(path, header, rows, separator=","):
    path.write_text("\n".join(separator.join(map(str, row)) for row in [header, *rows]) + "\n")
    return path


@pytest.fixture
def fit(cli, tmp_path):
    named = [[f"r{at}", *row] for at, row in enumerate(MIXTURES)]
    mixtures = write(tmp_path / "mixtures.csv", ["run", "web", "code", "math"], named)
    scored = [[f"r{at}", row[0], row[1]] for at, row in enumerate(LOSSES)]
    scores = write(tmp_path / "scores.csv", ["", "web_loss", "code_loss"], scored[::-1])
    return lambda *more: cli("mix", "fit", "--mixtures", mixtures, "--scores", scores, *more)


def test_the_files_are_joined_by_name_and_new_rows_predicted(fit, tmp_path):
    new = write(tmp_path / "new.csv", ["math", "web", "code"], [[2, 5, 3], [0.2, 0.2, 0.6]])
    result = fit("--predict", new, "--json").json
    assert result["spearman"] > 0.95
    assert result["best"] == pytest.approx({"web": 0.5, "code": 0.5, "math": 0}, abs=0.06)
    assert result["predictions"] == pytest.approx(-np.log([0.5 * 0.3, 0.2 * 0.6]) / 2, abs=0.02)


def test_one_target_maximized(fit):
    result = fit("--target", "web_loss", "--maximize", "--predictor", "ridge", "--json").json
    assert result["best"]["web"] < 0.01
    assert result["best_prediction"] > 4


def test_the_cap_and_the_budget(fit, tmp_path):
    rows = [["code", "1B"], ["web", "1T"], ["math", "1T"]]
    sizes = write(tmp_path / "sizes.csv", ["source", "tokens"], rows)
    tokens = fit("--budget", "30B", "--sizes", sizes, "--json").json["tokens"]
    assert sum(tokens.values()) == 30 * 10**9
    assert 3.9e9 < tokens["code"] <= 4e9


def test_decimal_commas_and_a_failed_run(fit, tmp_path):
    rows = [[f"r{at}", f"{row[0]:.4f}".replace(".", ",")] for at, row in enumerate(LOSSES)]
    rows[3][1] = "NaN"
    write(tmp_path / "scores.csv", ["", "id", "loss"], [["", *row] for row in rows], ";")
    outcome = fit("--json")
    assert outcome.json["runs"] == 29
    assert outcome.json["spearman"] > 0.99
    assert "left out: r3" in outcome.err


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("scores.csv", "id,loss\nx,1\n", "share no name"),
        ("scores.csv", "id,loss\nr1,1\nr1,2\n", "row 3: 'id' repeats row 2"),
        ("scores.csv", "id,loss\nr1,1\nr2,2\n", "at least 5 different mixtures"),
        ("scores.csv", "id;loss\nr1;1,234\n", "row 2: 'loss' holds '1,234'"),
        ("mixtures.csv", "id,a,b\nr1,1,-1\n", "row 2: 'b' needs a weight"),
        ("mixtures.csv", "id,a,b\nr1,0,0\n", "row 2: every weight is 0"),
        ("mixtures.csv", "", "needs a header"),
    ],
)
def test_bad_tables(fit, tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    outcome = fit()
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target", "web"), "Did you mean 'web_loss'?"),
        (("--max-epochs", "2"), "needs --sizes"),
        (("--budget", "lots"), "--budget: expected a whole number"),
    ],
)
def test_bad_flags(fit, flags, message):
    outcome = fit(*flags)
    assert outcome.code == 2
    assert message in outcome.err
