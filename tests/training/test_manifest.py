"""A checkpoint's manifest, against those that the released version wrote."""

import json
import tarfile
from pathlib import Path

import pytest

from treadle.checkpoint.manifest import Manifest
from treadle.errors import CheckpointError
from treadle.files import seal


@pytest.fixture(scope="module")
def released():
    with tarfile.open(Path(__file__).parents[1] / "product/stored/01.tar.xz") as archive:
        paths = [m for m in archive if Path(m.name).match("step-*/manifest.json")]
        return [json.load(archive.extractfile(member)) for member in paths]


def test_a_released_manifest_is_written_back_with_all_that_it_held(released, tmp_path):
    file = tmp_path / "manifest.json"
    assert len(released) > 3
    for stored in released:
        file.write_text(json.dumps(stored))
        Manifest.read(tmp_path).write(tmp_path)
        written = json.loads(file.read_text())
        assert seal({key: written[key] for key in stored}) == stored


def test_a_manifest_that_lacks_a_field_is_damaged(released, tmp_path):
    stored = {key: value for key, value in released[0].items() if key != "stream"}
    (tmp_path / "manifest.json").write_text(json.dumps(seal(stored)))
    with pytest.raises(CheckpointError, match="has no valid 'stream'"):
        Manifest.read(tmp_path)
