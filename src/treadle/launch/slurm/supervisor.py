"""What a job's script runs: it starts `srun`, passes signals on and decides about requeueing."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from treadle.console import note, warn
from treadle.errors import EXIT_BAD_INPUT, EXIT_FAILED, TreadleError
from treadle.files import read_manifest, write_json
from treadle.launch.outcome import NextResult, exit_code
from treadle.launch.signals import handling
from treadle.launch.slurm.client import call, describe
from treadle.launch.slurm.job import JOB_FORMAT, JOB_VARIABLE, Job
from treadle.launch.slurm.ranks import meeting_place
from treadle.run_folder import RunFolder

MAX_FRUITLESS_ATTEMPTS = 3
_POLL_SECONDS = 0.1
_RETRY_SECONDS = (1, 5, 20, 60)


class JobStart:
    """One start of a job. Slurm keeps the job's id when it requeues it."""

    def __init__(self, job: Job, job_id: str) -> None:
        self.job = job
        self.job_id = job_id
        self.run = RunFolder(job.run) if job.run else None
        self.first_step = self._saved_step()
        self.next_result = NextResult(self.run) if self.run else None

    def conclude(self, code: int) -> tuple[int, bool]:
        """The job's exit code, and whether another attempt could get further."""
        result = self.next_result.read() if self.next_result else None
        if result is None or result.status == "failed":
            return (code if code >= 0 else EXIT_FAILED), code not in (0, EXIT_BAD_INPUT)
        reached_stop = self.job.stop_at is not None and result.steps >= self.job.stop_at
        return exit_code(result), result.status == "stopped" and not reached_stop

    def requeue(self) -> None:
        """Go back into the queue, unless the job was cancelled or keeps getting nowhere."""
        state = describe("job", self.job_id)
        preempted = state.get("PreemptTime", "None") != "None"
        if state["JobState"] != "RUNNING" and state["Reason"] != "TimeLimit" and not preempted:
            note("Slurm has cancelled or requeued the job.")
        elif state["Requeue"] == "0":
            note("Slurm does not let this job be requeued. The same command continues the run.")
        elif preempted or self._count_fruitless() < MAX_FRUITLESS_ATTEMPTS:
            note(f"Requeueing job {self.job_id}.")
            call("scontrol", "requeue", self.job_id)
        else:
            note(
                f"Giving up: {MAX_FRUITLESS_ATTEMPTS} attempts in a row made no progress. "
                "Mend the cause above, or allow more --time; the same command then continues."
            )

    def _count_fruitless(self) -> int:
        path = self.job.folder / f"{self.job_id}.attempts.json"
        attempts = read_manifest(path, JOB_FORMAT)["first_steps"] if path.exists() else {}
        attempts[os.environ.get("SLURM_RESTART_COUNT", "0")] = self.first_step
        write_json(path, {"format_version": JOB_FORMAT, "first_steps": attempts})
        return list(attempts.values()).count(self._saved_step())

    def _saved_step(self) -> int:
        return max(self.run.checkpoint_steps(), default=0) if self.run else 0


def supervise(attempt: JobStart, command: Sequence[str]) -> int:
    received: list[int] = []
    is_decided = False
    with handling(received.append):
        place = meeting_place(os.environ) if attempt.job.options.processes > 1 else {}
        step = subprocess.Popen(command, env=place | os.environ)
        while step.poll() is None:
            if received:
                number = received.pop()
                step.send_signal(signal.SIGUSR1)  # srun passes this on; at SIGTERM it would kill.
                if number == signal.SIGTERM and not is_decided and _is_ending(attempt.job_id):
                    # SIGKILL follows, perhaps before the save ends and we could ask.
                    _requeue_patiently(attempt)
                    is_decided = True
            time.sleep(_POLL_SECONDS)
        code, can_go_on = attempt.conclude(step.returncode)
        if can_go_on and not is_decided:
            _requeue_patiently(attempt)
    return code


def _is_ending(job_id: str) -> bool:
    try:
        return describe("job", job_id)["JobState"] != "RUNNING"
    except TreadleError:
        return False


def _requeue_patiently(attempt: JobStart) -> None:
    """A busy controller drops requests now and then, and this one must arrive."""
    for pause in (*_RETRY_SECONDS, 0):
        try:
            return attempt.requeue()
        except TreadleError as error:
            warn(f"the job was not requeued: {error}")
            time.sleep(pause)
    return None


def _own_id() -> str:
    # One task of an array has the array's plain id, which would name all of them.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


if __name__ == "__main__":
    this_job = Job.load(Path(os.environ[JOB_VARIABLE]))
    sys.exit(supervise(JobStart(this_job, _own_id()), sys.argv[1:]))
