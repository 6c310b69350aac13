import pytest

from support.campaigns import tiny_campaign, write_campaign
from support.searches import write_search
from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.grid.space import Point


def layout_of(file, *overrides):
    return lay_out(Campaign.load(file, overrides), file)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"polcy": "race"}, "Did you mean 'policy'"),
        ({"grid": {"optimizer.learning_rate": [1e-3]}}, "Did you mean 'lr'"),
        ({"grid": {"optimizer.beta2": [0.9, 1.5]}}, "with optimizer.beta2=1.5"),
        ({"grid": {"optimizer.lr": []}}, "at least one value"),
        ({"grid": {"optimizer.lr": [1e-3, 0.001]}}, "given twice"),
        ({"grid": {"optimizer.lr": [1e-3, "1e-3"]}}, "are the same run"),
        ({"grid": {"seed": [1, 2]}}, "under `seeds`"),
        ({"grid": {"train.steps": [1, 2]}}, "under `horizons`"),
        ({"grid": [1e-3]}, "grid: should be a section"),
        ({"grid": {f"key{i}": list(range(10)) for i in range(9)}}, "the limit is 100,000"),
        ({"grid": {"optimizer.beta2": [0.9]}, "policy": "lr_ceiling"}, "needs optimizer.lr"),
        ({"horizons": {"steps": [10], "tokens": ["1M"]}}, "give one of"),
        ({"horizons": {"tokens": [1280, 1281]}}, "same run of 10 steps"),
        ({"seeds": [1, 1]}, "given twice"),
        ({"pilot": {"optimizer.lr": 5}}, "the grid has no optimizer.lr of 5"),
        ({"recipe": "absent.yaml"}, "absent.yaml"),
        ({"jobs": 0}, "jobs"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(cli, tmp_path, keys, message):
    outcome = cli("campaign", "run", tiny_campaign(tmp_path, **keys), "--out", tmp_path / "out")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sources.text=absent.jsonl"], "absent.jsonl"),
        (["data.validation_fraction=0"], "ranks by val_loss"),
    ],
)
def test_unusable_data_is_refused_before_any_work(cli, tmp_path, overrides, message):
    outcome = cli("campaign", "run", tiny_campaign(tmp_path), *overrides, "--out", tmp_path / "out")
    assert (outcome.code, message in outcome.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(cli, tmp_path):
    file = tiny_campaign(tmp_path)
    before = sorted(tmp_path.iterdir())
    assert "holds other files" in cli("campaign", "run", file, "--out", tmp_path).err
    assert "holds no campaign" in cli("campaign", "status", tmp_path).err
    assert sorted(tmp_path.iterdir()) == before


def test_overrides_reach_the_campaign_the_grid_and_the_recipe(tmp_path):
    """Seen in other trainers: 1e-4 is read as text, or a mistyped key is ignored."""
    overrides = ("horizons.tokens=[2560]", "grid.optimizer.lr=[2e-4]", "train.batch_size=2")
    space = layout_of(tiny_campaign(tmp_path), *overrides).space
    assert space.settings == [{"optimizer.lr": 0.0002}]
    assert space.cells[0][0].steps == 40


def test_the_grid_takes_nested_keys_sections_and_paths(tmp_path):
    grid = {"optimizer": {"lr": 0.5}, "gossip": [None, {"workers": 2}], "data.sources.text": ["a"]}
    layout = layout_of(tiny_campaign(tmp_path, grid=grid))
    plain, gossiping = (layout.recipe(Point(setting, 7, 1)) for setting in (0, 1))
    assert (plain.gossip, gossiping.gossip.workers) == (None, 2)
    assert (plain.optimizer.lr, plain.seed, plain.train.steps) == (0.5, 7, 20)
    assert plain.data.sources["text"].path == str(tmp_path / "a")


def test_a_recipe_alone_is_a_campaign_of_one_run(tmp_path):
    tiny_campaign(tmp_path)
    space = layout_of(write_campaign(tmp_path / "one.yaml", recipe="base.yaml")).space
    assert (list(space.points()), space.horizons) == ([Point(0, 42, 0)], [12])


def test_all_horizons_share_the_default_warmup_of_the_shortest(tmp_path):
    file = tiny_campaign(tmp_path, {"schedule.warmup_steps": None}, horizons={"steps": [50, 400]})
    layout = layout_of(file)
    assert [layout.recipe(Point(0, 1, h)).schedule.warmup_steps for h in (0, 1)] == [5, 5]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"schedule.name": "cosine"}, "cosine schedule"),
        ({"schedule.warmup_fraction": 0.1}, "warmup_fraction"),
        ({"gossip": {"workers": 2, "adaptive_consensus": {"power": 1}}}, "adaptive_consensus"),
    ],
)
def test_what_cannot_be_continued_trains_from_scratch_and_says_so(cli, tmp_path, overrides, reason):
    outcome = cli("campaign", "run", tiny_campaign(tmp_path, overrides), "--dry-run", "--json")
    assert outcome.json["tokens"] == outcome.json["full_tokens"]
    assert reason in outcome.err
    assert "from scratch" in outcome.err


def test_a_dry_run_on_slurm_shows_the_script(cli, tmp_path):
    flags = ("--out", tmp_path / "out", "--slurm", "--time", "4h", "--gpus", "1", "--dry-run")
    script = cli("campaign", "run", tiny_campaign(tmp_path), *flags, "--json").json["script"]
    assert "--time=4:00:00" in script
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_meant_for_another_command_is_told_so(cli, tmp_path):
    campaign, search = tiny_campaign(tmp_path), write_search(tmp_path)
    for arguments, words in [
        (("campaign", "run", tmp_path / "base.yaml"), "is a recipe"),
        (("campaign", "run", search), "treadle mix search"),
        (("mix", "search", campaign), "treadle campaign run"),
    ]:
        done = cli(*arguments, "--dry-run")
        assert (done.code, words in done.err) == (2, True)
