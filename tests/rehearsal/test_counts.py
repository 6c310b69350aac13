"""Each reference job asks of a GPU what docs/gpus.md says. `make gpu-counts` rewrites that."""

import pytest
import torch
from jobs import JOBS, UPDATES, count_step, count_update, recorded

pytestmark = pytest.mark.cards(90)


def assert_as_recorded(found, written):
    """A gain must be recorded too, or it could be lost again unseen."""
    assert found == pytest.approx(float(written.replace(",", "")), rel=0.02)


@pytest.mark.parametrize("job", JOBS)
def test_a_step_asks_what_is_recorded(tmp_path, job):
    rows = {row["Trainer"]: row for row in recorded("Job") if row["Job"] == job}
    of_other_tests = {"Peak GiB": torch.cuda.memory_allocated() / 2**30}
    for trainer, counts in count_step(job, tmp_path).items():
        for measure, found in counts.items():
            assert_as_recorded(found - of_other_tests.get(measure, 0), rows[trainer][measure])


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_launches_what_is_recorded(tmp_path, name):
    rows = {row["Update"]: row["Launches"] for row in recorded("Update")}
    assert_as_recorded(count_update(name, tmp_path), rows[name])
