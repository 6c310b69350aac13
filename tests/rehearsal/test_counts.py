"""Each reference job asks of a GPU what `make gpu-counts` has recorded.

A gain must be recorded too, or it could be lost again unseen.
"""

import json

import pytest
import torch
from jobs import HELD, HELD_LAYERS, JOBS, UPDATES, count_step, count_update, recorded

pytestmark = pytest.mark.cards(90)
ROUNDING = {"GB moved": 1, "Peak GiB": 0.2}


@pytest.mark.parametrize("job", JOBS)
def test_a_step_asks_what_is_recorded(tmp_path, job):
    of_other_tests = {"Peak GiB": torch.cuda.memory_allocated() / 2**30}
    held, found = json.loads(HELD.read_text())[job], count_step(job, tmp_path, HELD_LAYERS)
    assert found.keys() == held.keys()
    for trainer, counts in held.items():
        for measure, count in counts.items():
            own = found[trainer][measure] - of_other_tests.get(measure, 0)
            assert own == pytest.approx(count, rel=0.02, abs=ROUNDING.get(measure, 0)), measure


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_launches_what_is_recorded(tmp_path, name):
    rows = {row["Update"]: int(row["Launches"].replace(",", "")) for row in recorded("Update")}
    assert count_update(name, tmp_path) == pytest.approx(rows[name], rel=0.02)
