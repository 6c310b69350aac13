"""Keys without effect are refused, except where a longer run or an old one needs them."""

import pytest

from support.campaigns import tiny_campaign
from support.tiny import tiny_recipe
from treadle import RecipeError, train
from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.grid.space import Point
from treadle.campaign.trials.folder import CampaignFolder, write_record
from treadle.planning.preflight import preflight

LATE = ["quantize.levels=3", "quantize.start_step=15"]


def test_quantization_that_never_starts_is_refused(tmp_path):
    recipe = tiny_recipe(tmp_path, [*LATE, "train.steps=14"])
    with pytest.raises(RecipeError, match="start_step has no effect"):
        train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for change in ("train.steps=15", "defaults=1"):
        assert preflight(recipe.with_overrides([change]), tmp_path / "run").recipe.quantize


def test_only_a_campaigns_longest_horizon_must_reach_quantization(tmp_path):
    file, folder = tiny_campaign(tmp_path, LATE), CampaignFolder(tmp_path / "out")
    write_record(folder.manifest, {})
    short = lay_out(Campaign.load(file), file).recipe(Point(0, 1, 0))
    assert preflight(short, folder.run("short").path).steps == 10
    with pytest.raises(RecipeError, match="start_step has no effect"):
        lay_out(Campaign.load(file, ["quantize.start_step=21"]), file)


@pytest.mark.parametrize(
    ("policy", "edition", "is_refused"), [("full", 2, True), ("race", 2, False), ("full", 1, False)]
)
def test_race_thresholds_need_a_file_that_races(cli, tmp_path, policy, edition, is_refused):
    no_data = ["data.sources.text=absent.jsonl"]  # The check that follows, so that nothing trains.
    file = tiny_campaign(tmp_path, no_data, policy=policy, race={"margin": 0.5})
    write_record(CampaignFolder(tmp_path / "out").manifest, {"defaults": edition})
    outcome = cli("campaign", "run", file, "--policy", "full", "--out", tmp_path / "out")
    assert outcome.code == 2
    assert ("race has no effect" if is_refused else "absent.jsonl") in outcome.err
