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


def rewrite(path, **columns):
    """The table of these columns, in this order."""
    write(path, columns, zip(*columns.values(), strict=True))


NAMES = [f"r{at}" for at in range(30)]
WEIGHTS = dict(zip(["web", "code", "math"], MIXTURES.T, strict=True))
SCORES = {"web_loss": LOSSES[:, 0], "code_loss": LOSSES[:, 1]}
SEEDS = [1, 2, 3] * 10


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        ("mixtures.csv", {"run": NAMES, **WEIGHTS, "seed": SEEDS}),
        ("mixtures.csv", {"run": NAMES, "Durchlauf": [0, 1] * 15, **WEIGHTS, "GPUs": [8] * 30}),
        ("mixtures.csv", {"run": NAMES, **WEIGHTS, "lr": [1e-3, 3e-4] * 15, "total": [1] * 30}),
        ("mixtures.csv", {"run": NAMES, **{k: 100 * v for k, v in WEIGHTS.items()}, "seed": SEEDS}),
        ("mixtures.csv", {"run": NAMES, **{k: 1e9 * v for k, v in WEIGHTS.items()}, "seed": SEEDS}),
        ("mixtures.csv", {"run": NAMES, **WEIGHTS, "dropout": [0.01, 0.02, 0] * 10}),
        ("mixtures.csv", {**WEIGHTS, "note": ["2nd try", ""] * 15, "run": NAMES}),
        ("mixtures.csv", {"": range(30), "run": NAMES, **WEIGHTS}),
        ("scores.csv", {"run": NAMES, **SCORES, "Remarks": ["checked"] * 30}),
        ("scores.csv", {"seed": SEEDS, **SCORES, "step": [500] * 30, "name": NAMES}),
    ],
)
def test_other_columns_and_their_order_change_nothing(fit, tmp_path, file, columns):
    clean = fit("--predictor", "ridge", "--json").json
    rewrite(tmp_path / file, **columns)
    result = fit("--predictor", "ridge", "--json").json
    assert result["best"] == pytest.approx(clean["best"], abs=1e-6)
    assert result["best_prediction"] == pytest.approx(clean["best_prediction"])


def test_row_numbers_do_not_join_tables_that_have_names(fit, tmp_path):
    rewrite(tmp_path / "mixtures.csv", **{"": range(30)}, run=NAMES, **WEIGHTS)
    rewrite(tmp_path / "scores.csv", **{"": range(30)}, run=NAMES[::-1], loss=LOSSES[::-1, 0])
    assert fit("--predictor", "ridge", "--json").json["spearman"] > 0.99


def test_one_file_holds_weights_and_scores(cli, fit, tmp_path):
    rewrite(both := tmp_path / "both.csv", run=NAMES, **WEIGHTS, seed=SEEDS, **SCORES)
    flags = ("--predictor", "ridge", "--json")
    assert cli("mix", "fit", "--mixtures", both, "--scores", both, *flags).json == fit(*flags).json


@pytest.mark.parametrize("digits", [2, 3, 9])
def test_a_tiny_source_is_a_source(fit, tmp_path, digits):
    tiny = np.linspace(0, 0.012, 30)
    weights = {name: column * (1 - tiny) for name, column in WEIGHTS.items()} | {"poems": tiny}
    rounded = {name: column.round(digits) for name, column in weights.items()}
    rewrite(tmp_path / "mixtures.csv", run=NAMES, **rounded)
    assert list(fit("--predictor", "ridge", "--json").json["best"]) == list(weights)


def test_a_source_may_be_called_seed(fit, tmp_path):
    rewrite(
        tmp_path / "mixtures.csv",
        run=NAMES,
        **dict(zip(["a", "b", "seed"], MIXTURES.T, strict=True)),
    )
    assert list(fit("--predictor", "ridge", "--json").json["best"]) == ["a", "b", "seed"]


def test_a_doubt_about_a_column_is_named_and_can_be_settled(fit, tmp_path):
    relative = {name: column * np.arange(1, 31) for name, column in WEIGHTS.items()}
    clean = fit("--predictor", "ridge", "--json").json
    rewrite(tmp_path / "mixtures.csv", run=NAMES, **relative, seed=SEEDS)
    outcome = fit()
    assert outcome.code == 2
    assert "'seed' may be a source or a setting" in outcome.err
    settled = fit(*(f"--source={name}" for name in WEIGHTS), "--predictor", "ridge", "--json")
    assert settled.json["best"] == pytest.approx(clean["best"], abs=1e-6)


def test_an_accuracy_is_not_minimised_with_the_losses(fit, tmp_path):
    rewrite(tmp_path / "scores.csv", run=NAMES, **SCORES, piqa_acc=MIXTURES[:, 0])
    outcome = fit()
    assert outcome.code == 2
    assert "more of 'piqa_acc' is better" in outcome.err
