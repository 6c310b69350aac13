import psutil
import pytest

from treadle.host_memory import host_memory_bytes


@pytest.mark.parametrize(
    ("line", "folder", "file", "unlimited"),
    [
        ("0::/slurm/job_7/step_0", "", "memory.max", "max"),
        ("4:memory:/slurm/job_7/step_0", "memory", "memory.limit_in_bytes", str(2**63 - 4096)),
    ],
)
def test_a_limit_on_any_enclosing_cgroup_counts(tmp_path, line, folder, file, unlimited):
    assert host_memory_bytes(tmp_path) == psutil.virtual_memory().total
    step = tmp_path / "sys/fs/cgroup" / folder / "slurm/job_7/step_0"
    step.mkdir(parents=True)
    (step / file).write_text(f"{unlimited}\n")
    (step.parent / file).write_text("1048576\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    assert host_memory_bytes(tmp_path) == 1048576
