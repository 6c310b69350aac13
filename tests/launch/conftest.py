import pytest

from support.ranks import Reference, Traps


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return Reference.train(tmp_path_factory.mktemp("reference"))


@pytest.fixture
def traps(tmp_path, monkeypatch):
    return Traps.install(tmp_path / "traps", monkeypatch)
