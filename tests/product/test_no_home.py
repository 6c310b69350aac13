"""A user without a home folder, as in a container that runs under a bare uid."""

import os
import pwd
import tempfile

import pytest

from support.tiny import tiny_recipe
from treadle.cache import cache_root
from treadle.errors import InputError


@pytest.fixture(params=["unknown", "no folder"])
def temporary(request, tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_CACHE")
    if request.param == "unknown":
        monkeypatch.delenv("HOME")
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    else:
        monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_training_keeps_its_cache_in_a_private_temporary_folder(cli, temporary):
    recipe = temporary / "recipe.yaml"
    recipe.write_text(tiny_recipe(temporary).to_yaml())
    assert cli("train", recipe, "--out", temporary / "run", "--json").json["status"] == "finished"
    cache = temporary / f"treadle-cache-{os.getuid()}"
    assert any((cache / "tokens").iterdir())
    assert cache.stat().st_mode & 0o077 == 0


def test_another_users_temporary_folder_is_not_used(temporary, monkeypatch):
    other = os.getuid() + 1
    (temporary / f"treadle-cache-{other}").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(InputError, match="Set TREADLE_CACHE"):
        cache_root()
