"""Names that a shell, Slurm, a browser or a spreadsheet would like to interpret."""

import csv

FOLDER = """my run's "$(id)" `id` 100%j #1: [größe] 実験"""
NAMES = ("<script>", "=SUM(A1)", "$(id)")


def assert_stays_text(folder):
    """In the page and the tables of `folder`, each of NAMES shows, and none is live."""
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert all(name.replace("<", "&lt;").replace(">", "&gt;") in page for name in NAMES)
    cells = []
    for table in folder.glob("*.csv"):
        with table.open(encoding="utf-8-sig", newline="") as file:
            cells += [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.startswith("=")] == []
    assert all(any(name in cell for cell in cells) for name in NAMES)
