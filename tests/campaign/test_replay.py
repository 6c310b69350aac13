import subprocess
import sys

import pytest

from support.campaigns import recorded_campaign, tiny_campaign
from support.paths import reference

# As published: the rate, beta2, and the mean and deviation of the loss. Every beta1 is 0.95.
WINNERS = {
    "sync": [
        (0.004, 0.98, 3.556699, 0.002045),
        (0.004, 0.98, 3.452800, 0.003136),
        (0.003, 0.999, 3.374770, 0.003080),
        (0.003, 0.999, 3.339164, 0.003378),
        (0.003, 0.999, 3.317091, 0.003773),
    ],
    "gossip": [
        (0.006, 0.999, 3.593128, 0.004363),
        (0.006, 0.999, 3.476282, 0.002687),
        (0.003, 0.999, 3.395320, 0.004652),
        (0.003, 0.999, 3.356347, 0.003996),
        (0.003, 0.999, 3.332262, 0.003611),
    ],
}
RECORDED_TOKENS = 399_398_141_952
HEADER = "optimizer.lr,seed,horizon,val_loss\n"
ROWS = "0.001,1,10,3.5\n0.01,1,10,3.25\n0.001,1,20,3.0\n0.01,1,20,3.125\n"


def replay_recorded(cli, folder, *arguments):
    results = {}
    for method, winners in WINNERS.items():
        table = reference(f"jobs/tuning-campaign/runs-{method}.csv")
        file = recorded_campaign(folder, method)
        results[method] = cli("campaign", "replay", file, table, *arguments, "--json").json
        assert [
            (*w["settings"].values(), round(w["val_loss"], 6), round(w["spread"], 6))
            for w in results[method]["winners"]
        ] == [(lr, 0.95, *rest) for lr, *rest in winners]
    return results


def test_lr_ceiling_asks_for_the_recorded_runs(cli, tmp_path):
    sync, gossip = replay_recorded(cli, tmp_path).values()
    # Replay refuses a run that the table lacks, so equal counts mean the same runs.
    assert [h["runs"] for h in sync["horizons"]] == [90, 54, 54, 36, 36]
    assert [h["runs"] for h in gossip["horizons"]] == [108, 72, 72, 36, 36]
    assert sync["runs"] + gossip["runs"] == 594
    assert sync["tokens"] + gossip["tokens"] == RECORDED_TOKENS
    assert sync["full_tokens"] + gossip["full_tokens"] == 1_696_758_497_280
    assert [h["steps"] for h in sync["horizons"]] == [3113, 6227, 12453, 18680, 24907]
    assert gossip["winners"][2]["within_noise"]  # It leads by 0.000015.
    assert gossip["winners"][2]["on_edge"] == dict.fromkeys(
        ["optimizer.beta1", "optimizer.beta2"], "highest"
    )


@pytest.mark.parametrize("seeds", ["[42,43,44]", "[43,44,42]", "[44,42,43]"])
def test_race_finds_the_recorded_winners_cheaply(cli, tmp_path, seeds):
    results = replay_recorded(cli, tmp_path, f"seeds={seeds}", "--policy", "race")
    assert sum(result["tokens"] for result in results.values()) <= 0.3 * RECORDED_TOKENS


def test_dry_run_gives_the_published_branch_points_and_cost(cli, tmp_path):
    sync, gossip = (
        cli("campaign", "run", recorded_campaign(tmp_path, method), "--dry-run", "--json").json
        for method in WINNERS
    )
    assert [h["branch_step"] for h in sync["horizons"]] == [2724, 5604, 11130, 16812, 22416]
    full = [result["policies"]["full"]["most"] for result in (sync, gossip)]
    assert sum(cost["runs"] for cost in full) == 990
    assert sum(cost["tokens"] for cost in full) == 755_470_172_160
    ceiling = sync["policies"]["lr_ceiling"]
    assert ceiling["least"]["runs"] < 270 < ceiling["most"]["runs"]
    assert gossip["disk_gib"] > 4 * sync["disk_gib"]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".yaml", ".yaml"]


def test_replay_and_dry_run_do_without_torch(tmp_path):
    (tmp_path / "t.csv").write_text(HEADER + ROWS)
    code = (
        "import sys; from treadle.cli.main import main; file, table = sys.argv[1:]; "
        "assert main(['campaign', 'replay', file, table]) == 0; "
        "assert main(['campaign', 'run', file, '--dry-run']) == 0; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code, tiny_campaign(tmp_path), tmp_path / "t.csv"], check=True
    )


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "\ufeffResults\r\n\r\nSeed;Horizon;Val Loss;optimizer.lr;note\r\n1;10;3,5;0,001;\r\n"
        "1;10;3,25;1,00E-02;\r\n1;20;3;0,001;x\r\n1;20;3,125;0,01;\r\n",
        HEADER + ROWS + "1e-3,1.0,10.0,3.5\n0.5,1,10,1.0\n0.001,1,40,\n",
    ],
)
def test_tables_as_people_save_them(cli, tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    result = cli("campaign", "replay", tiny_campaign(tmp_path), tmp_path / "t.csv", "--json").json
    assert [(w["horizon"], w["settings"], w["val_loss"]) for w in result["winners"]] == [
        (10, {"optimizer.lr": 0.01}, 3.25),
        (20, {"optimizer.lr": 0.001}, 3.0),
    ]
    assert result["tokens"] == 2 * (10 + 12) * 4 * 32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer.lr,seed,val_loss\n0.001,1,3\n", "no column 'horizon'"),
        (HEADER + ROWS.replace("3.25", "good"), "row 3: val_loss is 'good'"),
        (HEADER + ROWS + "0.01,1,20,2\n", "row 6: optimizer.lr=0.01, seed 1, horizon 20 has"),
        (HEADER + ROWS.replace("3.125", ""), "no result for optimizer.lr=0.01, seed 1, horizon 20"),
    ],
)
def test_a_bad_table_is_refused_by_row(cli, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    outcome = cli("campaign", "replay", tiny_campaign(tmp_path), tmp_path / "t.csv")
    assert outcome.code == 2
    assert message in outcome.err


def test_a_diverged_row_is_a_result(cli, tmp_path):
    (tmp_path / "t.csv").write_text(HEADER + ROWS.replace("3.25", "NaN"))
    result = cli("campaign", "replay", tiny_campaign(tmp_path), tmp_path / "t.csv", "--json").json
    assert result["runs"] == 4
    assert result["winners"][0]["settings"] == {"optimizer.lr": 0.001}
