"""Settings that differ only in a later stage train their common steps once."""

import pytest

import treadle
from support.campaigns import tiny_campaign
from support.runs import metrics
from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.simulation import simulate
from treadle.campaign.trials.folder import CampaignFolder

STAGE = {"stages": [{"from": 0.8, "seq_len": 64}], "model.layers": 1}


def test_variants_start_from_their_common_step_and_equal_fresh_runs(cli, tmp_path):
    file = tiny_campaign(tmp_path, STAGE, grid={"stages.0.seq_len": [16, 64]})
    assert cli("campaign", "run", file, "--out", tmp_path / "out").code == 0
    folder = CampaignFolder(tmp_path / "out")
    receipts = folder.read_receipts()
    starts = sorted((r.steps, r.parent["step"] if r.parent else 0) for r in receipts.values())
    assert starts == [(10, 0), (10, 8), (20, 8), (20, 16)]
    assert sum(r.tokens_trained for r in receipts.values()) == 4 * (16 * 32 + 6 * 16 + 6 * 64)
    for name, receipt in receipts.items():
        if receipt.parent and receipt.parent["step"] == 16:
            run, weights = folder.run(name).path, "model/model.safetensors"
            treadle.train(run / "recipe.yaml", tmp_path / "fresh")
            assert (run / weights).read_bytes() == (tmp_path / "fresh" / weights).read_bytes()
            assert metrics(run, "loss") == metrics(tmp_path / "fresh", "loss")
    assert cli("campaign", "audit", tmp_path / "out").code == 0


@pytest.mark.parametrize(
    ("changes", "grid", "tokens"),
    [
        # Under a cosine only runs of one length have steps in common.
        ({"schedule.name": "cosine"}, {"stages.0.seq_len": [16, 64]}, 24 * 32 + 6 * 80),
        ({}, {"stages": [[], STAGE["stages"]]}, 16 * 32 + 6 * 96),
        ({}, {"stages.0.from": [0.5, 0.8]}, (5 + 3 + 2 + 6) * 32 + (5 + 2 + 10 + 4) * 64),
        ({}, {"optimizer.lr": [1e-3, 1e-2]}, 2 * (16 * 32 + 6 * 64)),
    ],
)
def test_only_what_is_the_same_is_shared(tmp_path, changes, grid, tokens):
    file = tiny_campaign(tmp_path, STAGE | changes, grid=grid)
    campaign = Campaign.load(file)
    space = lay_out(campaign, file).space
    progress = simulate(space, Policy("full", campaign.race), lambda _: 1.0)
    assert sum(progress.tokens.values()) == 4 * tokens


def test_a_variant_that_has_failed_holds_up_no_other(tmp_path):
    file = tiny_campaign(tmp_path, STAGE, grid={"stages.0.seq_len": [16, 64]})
    campaign = Campaign.load(file)
    space = lay_out(campaign, file).space
    decision = Policy("full", campaign.race).decide(space, {})
    [first] = Progress(space).startable(decision)
    going_on = Progress(space).startable(decision, has_failed=first.__eq__)
    assert [point.setting for point in going_on] == [0, 1]
