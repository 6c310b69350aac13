"""Likely slips, and the messages that lead out of them."""

import pytest

from treadle import Recipe, RecipeError


def test_a_ladder_file_is_not_taken_for_a_campaign(cli, tmp_path):
    (tmp_path / "ladder.yaml").write_text("recipe: base.yaml\ntarget: {parameters: 1B}\n")
    outcome = cli("campaign", "run", tmp_path / "ladder.yaml", "--dry-run")
    assert (outcome.code, "meant for `treadle ladder run`" in outcome.err) == (2, True)


def test_a_groups_lr_leads_to_its_factor():
    with pytest.raises(RecipeError, match="Did you mean 'lr_factor'"):
        Recipe.from_dict({"optimizer": {"groups": {"embedding": {"lr": 0.01}}}})
