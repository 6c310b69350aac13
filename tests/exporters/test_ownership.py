import errno
import shutil

import pytest

from support.models import write_tiny_model
from treadle.errors import InputError
from treadle.formats import ownership
from treadle.formats.export import export

both_formats = pytest.mark.parametrize("format", ["hf", "gguf"])


@pytest.fixture
def source(tmp_path):
    return write_tiny_model(tmp_path / "model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused_and_untouched(folder, source, out, format, named):
    before = contents(folder)
    with pytest.raises(InputError, match=named):
        export(source, out, format=format, type="f16")
    assert contents(folder) == before


@both_formats
def test_repeating_an_export_is_done_until_the_model_or_type_changes(cli, tmp_path, source, format):
    command = ("export", source, "--format", format, "--out", tmp_path / "l'été 水")
    assert cli(*command).out.startswith("Wrote")
    assert cli(*command).out.startswith("Already done")
    shutil.rmtree(source)
    write_tiny_model(source, shape={"layers": 1})
    assert cli(*command, "--json").json["written"]
    assert cli(*command, "--type", "bf16", "--json").json["written"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["l'été 水", "model"]


@both_formats
def test_nothing_foreign_is_overwritten(tmp_path, source, format):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    other = write_tiny_model(tmp_path / "other")
    for out in (notes, notes / "below", other, other / "model.safetensors", source, tmp_path):
        assert_refused_and_untouched(tmp_path, source, out, format, "another --out")


@pytest.mark.parametrize("name", ["README.md", "config.json"])
def test_a_folder_that_the_user_has_worked_in_is_kept(tmp_path, source, name):
    out = export(source, tmp_path / "out").path
    (out / name).write_text("mine")
    assert_refused_and_untouched(tmp_path, source, out, "hf", f"{name} was added or changed")


def test_a_gguf_file_made_from_an_export_is_kept(tmp_path, source):
    out = export(source, tmp_path / "out.gguf", format="gguf").path
    out.write_bytes(out.read_bytes()[:-32])
    assert_refused_and_untouched(tmp_path, source, out, "gguf", "was changed")


def test_an_export_that_lost_a_file_is_written_again(tmp_path, source):
    out = export(source, tmp_path / "out").path
    (out / "tokenizer.json").unlink()
    assert export(source, out).written
    assert (out / "tokenizer.json").exists()


@both_formats
def test_a_full_disk_leaves_the_earlier_export(cli, tmp_path, source, format, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    export(source, tmp_path / "out", format=format)
    before = contents(tmp_path)
    monkeypatch.setattr(ownership, "stamp_gguf" if format == "gguf" else "stamp_folder", full)
    outcome = cli("export", source, "--format", format, "--out", tmp_path / "out", "--type", "bf16")
    assert (outcome.code, contents(tmp_path)) == (1, before)


def while_exporting(monkeypatch, format, action):
    """Have the next export do `action` just before it takes its name."""
    name = "stamp_gguf" if format == "gguf" else "stamp_folder"
    stamp = getattr(ownership, name)

    def interrupted(*arguments):
        monkeypatch.setattr(ownership, name, stamp)
        action()
        stamp(*arguments)

    monkeypatch.setattr(ownership, name, interrupted)


@both_formats
def test_of_two_exports_at_once_one_wins_whole(cli, tmp_path, source, format, monkeypatch):
    other = write_tiny_model(tmp_path / "other", shape={"layers": 1})
    out, second = tmp_path / "out", []
    command = ("export", other, "--format", format, "--out", out)
    while_exporting(monkeypatch, format, lambda: second.append(cli(*command)))
    assert export(source, out, format=format).written
    assert (second[0].code, "in use" in second[0].err) == (2, True)
    assert not export(source, out, format=format).written


@both_formats
def test_a_file_that_appears_during_an_export_is_kept(tmp_path, source, format, monkeypatch):
    out = tmp_path / "out"
    while_exporting(monkeypatch, format, lambda: out.write_text("mine"))
    with pytest.raises(InputError, match="another --out"):
        export(source, out, format=format)
    assert out.read_text() == "mine"
