"""What a campaign ranks by, and what it refuses to rank."""

import csv
import shutil

import pytest

from support.campaigns import tiny_campaign
from support.evals import hellaswag_rows, write_rows
from support.searches import write_search
from support.tiny import tiny_recipe, write_corpus
from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.trials.folder import CampaignFolder, write_record
from treadle.cli.main import main
from treadle.planning.preflight import preflight
from treadle.training.run import train


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """A finished campaign over bytes and a BPE, and its file."""
    folder = tmp_path_factory.mktemp("tokenizers")
    text, swag = write_corpus(folder / "text.jsonl"), folder / "swag.jsonl"
    assert main(["tokenizer", str(text), "--vocab-size", "300", "--out", str(folder / "bpe")]) == 0
    recipe = {
        "data.validation": str(write_corpus(folder / "held.jsonl", documents=10, seed=1)),
        "eval.tasks": [f"hellaswag={write_rows(swag, hellaswag_rows(4))}"],
    }
    grid = {"tokenizer": ["bytes", "./bpe"]}
    file = tiny_campaign(folder, recipe, grid=grid, horizons={"steps": [80]})
    assert main(["campaign", "run", str(file), "--out", str(folder / "out")]) == 0
    return file, CampaignFolder(folder / "out")


def results(folder):
    """That of the bytes, and that of the BPE."""
    names = sorted(folder.receipted(), key=lambda name: "bpe" in name)
    return [folder.run(name).read_result() for name in names]


def first_row(path):
    with path.open(newline="") as file:
        return next(csv.DictReader(file))


def test_tokenizers_are_ranked_by_bits_per_byte(cli, tokenizers):
    file, folder = tokenizers
    of_bytes, of_bpe = results(folder)
    assert of_bytes.val_loss < of_bpe.val_loss
    status = cli("campaign", "run", file, "--out", folder.path, "--json").json
    [winner] = status["winners"]
    assert (status["metric"], winner["settings"]) == ("val_bits_per_byte", {"tokenizer": "./bpe"})
    assert winner["val_bits_per_byte"] == of_bpe.val_bits_per_byte < of_bytes.val_bits_per_byte
    assert cli("campaign", "audit", folder.path).code == 0
    assert cli("campaign", "report", folder.path).code == 0
    replayed = cli("campaign", "replay", file, folder.path / "runs.csv", "--json").json
    assert replayed["winners"] == [winner]


def test_tokenizers_hold_out_the_same_text(tokenizers, tmp_path):
    file = tiny_campaign(tmp_path, grid={"tokenizer": ["bytes", str(tokenizers[0].parent / "bpe")]})
    texts = []
    for resolved in map(preflight, lay_out(Campaign.load(file), file).recipes):
        [source] = resolved.corpus.validation.values()
        ids = [id_ for n in range(len(source)) for id_ in source.row(n).targets.tolist()]
        texts.append(resolved.tokenizer.decode([id_ for id_ in ids if id_ >= 0]))
    shorter, longer = sorted(texts, key=len)  # The first token is no target.
    assert len(shorter) > 100
    assert longer.endswith(shorter)
    assert len(longer) - len(shorter) < 10


def test_a_named_metric_ranks_the_same_runs_again(cli, tokenizers):
    file, folder = tokenizers
    before, name = folder.read_receipts(), "eval/hellaswag/acc_norm"
    scores = [folder.run(run).read_metrics()[-1][name] for run in before]
    status = cli("campaign", "run", file, f"metric={name}", "--out", folder.path, "--json").json
    assert status["winners"][0][name] == max(scores)

    more = ("metric=val_bits_per_byte", "maximize=true")
    [winner] = cli("campaign", "run", file, *more, "--out", folder.path, "--json").json["winners"]
    low, high = sorted(result.val_bits_per_byte for result in results(folder))
    assert (winner["val_bits_per_byte"], winner["lead"]) == (high, high - low)
    assert cli("campaign", "audit", folder.path).code == 0
    assert cli("campaign", "report", folder.path).code == 0
    assert float(first_row(folder.path / "rankings.csv")["val_bits_per_byte"]) == high

    slip = cli("campaign", "run", file, "metric=eval/hellaswag/f1", "--out", folder.path)
    assert (slip.code, name in slip.err) == (2, True)
    assert folder.read_receipts() == before


def test_two_campaigns_with_other_tokenizers_are_compared_per_byte(cli, tokenizers, tmp_path):
    file, folder = tokenizers
    for name, tokenizer in (("a", "bytes"), ("b", "./bpe")):
        out = shutil.copytree(folder.path, tmp_path / name)
        assert cli("campaign", "run", file, f"grid.tokenizer=[{tokenizer}]", "--out", out).code == 0
    assert cli("campaign", "report", tmp_path / "a", tmp_path / "b").code == 0
    of_bytes, of_bpe = results(folder)
    difference = float(first_row(tmp_path / "a" / "comparison.csv")["difference"])
    assert difference == of_bytes.val_bits_per_byte - of_bpe.val_bits_per_byte


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("metric=val_loss", "different tokenizers"),
        ("metric=accuracy", "choose val_loss"),
        ("metric=eval/piqa/acc", "needs piqa among eval.tasks"),
        ("metric=eval/hellaswag/charm", "`maximize`"),
    ],
)
def test_a_metric_that_cannot_rank_is_refused(cli, tokenizers, tmp_path, override, message):
    outcome = cli("campaign", "run", tokenizers[0], override, "--out", tmp_path / "out")
    assert (outcome.code, message in outcome.err) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"grid": {"data.sources.text": ["corpus.jsonl", "other.jsonl"]}}, "on other text"),
        ({"grid": {"data.validation_fraction": [0.1, 0.2]}}, "on other text"),
        ({"metric": "val_loss/code"}, "validation sources are text"),
        ({"metric": "test_loss"}, "data.test"),
    ],
)
def test_all_settings_are_scored_on_one_text(cli, tmp_path, keys, message):
    outcome = cli("campaign", "run", tiny_campaign(tmp_path, **keys), "--out", tmp_path / "out")
    assert (outcome.code, message in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("grid", "metric"),
    [
        ({"chat_template": ["./a.jinja", "./b.jinja"]}, "val_loss"),
        ({"data.sources.text.chat_template_kwargs.enable_thinking": [True, False]}, "val_loss"),
        ({"data.sources.text.sheet": ["A", "B"]}, "val_loss"),
        ({"special_tokens": [[], ["<cite>"]]}, "val_bits_per_byte"),
    ],
)
def test_a_grid_may_vary_how_text_is_read(tmp_path, grid, metric):
    for name in "ab":
        (tmp_path / f"{name}.jinja").write_text(name + "{{ messages[0].content }}")
    held_out = {"data.validation": str(write_corpus(tmp_path / "held.jsonl", seed=1))}
    file = tiny_campaign(tmp_path, held_out, grid=grid)
    space = lay_out(Campaign.load(file), file).space
    assert len({cell.identity for cells in space.cells for cell in cells}) == 4
    assert space.metric.name == metric


@pytest.fixture
def from_a_run(tmp_path):
    train(tiny_recipe(tmp_path), tmp_path / "parent")
    return {"model": {"from": str(tmp_path / "parent"), "carry": {"data": True, "step": True}}}


@pytest.mark.parametrize("defaults", [1, 2])
def test_seeds_that_cannot_differ_are_refused(cli, tmp_path, from_a_run, defaults):
    from_a_run["defaults"] = defaults
    file = tiny_campaign(tmp_path, from_a_run, seeds=[1, 2], horizons={"steps": [20]})
    refusal = cli("campaign", "run", file, "--out", tmp_path / "out")
    assert (refusal.code, "carry.data" in refusal.err) == (2, True)
    refusal = cli("mix", "search", write_search(tmp_path, from_a_run), "--out", tmp_path / "out")
    assert (refusal.code, "every seed" in refusal.err) == (2, True)


def test_a_campaign_counts_only_what_it_trained_and_trusts_no_equal_seeds(
    cli, tmp_path, from_a_run
):
    file = tiny_campaign(tmp_path, from_a_run, seeds=[1, 2], horizons={"steps": [20, 30]})
    (tmp_path / "out").mkdir()
    write_record(CampaignFolder(tmp_path / "out").manifest, {})  # As the first edition began it.
    command = ("campaign", "run", file, "defaults=1", "--out", tmp_path / "out", "--json")
    planned, status = cli(*command, "--dry-run").json, cli(*command).json
    per_step, runs = 4 * 32, 4
    assert status["tokens"] == planned["tokens"] == runs * ((20 - 12) + (30 - 16)) * per_step
    assert status["full_tokens"] == runs * ((20 - 12) + (30 - 12)) * per_step
    assert [(w["spread"], w["within_noise"]) for w in status["winners"]] == [(0, None)] * 2
    assert "noise unknown" in cli("campaign", "status", tmp_path / "out").out
