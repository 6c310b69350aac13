from support.corpora import numbered, write_jsonl
from support.tiny import tiny_recipe
from treadle.data.order.stream import Stream
from treadle.training.run import train


def test_rows_are_those_that_were_read_also_after_the_weights_changed(cli, tmp_path, monkeypatch):
    def recipe(weight):
        other = {"path": str(tmp_path / "other.jsonl"), "weight": weight}
        return tiny_recipe(tmp_path, {"data.sources.text.weight": 1, "data.sources.other": other})

    def shown(step):
        return cli("rows", tmp_path / "run", step, "--json").json["rows"]

    read, rows = {}, Stream.rows

    def record(stream, numbers):
        found = rows(stream, numbers)
        read.update({n: row.tokens.tolist() for n, row in zip(numbers, found, strict=True)})
        return found

    write_jsonl(tmp_path / "other.jsonl", numbered(200))
    monkeypatch.setattr(Stream, "rows", record)
    train(recipe(1), tmp_path / "run", stop_at=5)
    train(recipe(9), tmp_path / "run")
    for step in (1, 5, 6, 12):
        expected = [read[number] for number in range(4 * step - 4, 4 * step)]
        assert [row["tokens"] for row in shown(step)] == expected
    assert "Its steps are 1 to 12" in cli("rows", tmp_path / "run", 13).err
    assert "--- row 47: " in cli("rows", tmp_path / "run", 12).out

    before = shown(12)
    write_jsonl(tmp_path / "other.jsonl", numbered(100))
    gone = {"tokens": None, "targets": None, "text": None}
    assert shown(12) == [row | gone if row["source"] == "other" else row for row in before]
