"""Gossip against all-reduce on the demo's text: loss, bytes sent, and step time over a slow link.

The losses come from whole runs in this process. For bytes and time, four processes take a few
steps, each in a network namespace whose link is throttled. That needs root and iproute2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import treadle
from treadle.cli.demo_run import prepare_demo
from treadle.run_folder import RunFolder

HOSTS = 4
SETTINGS = {
    "train.steps": 400,
    "train.batch_size": 16,
    "optimizer": {"name": "adamw", "lr": 4e-3},
    "eval.every": 1000,
    "logging": {"every": 1, "samples": 0, "report": False},
}
METHODS = {
    "all-reduce": {},
    "gossip, awc": {"gossip": {"workers": HOSTS, "scheme": "awc"}},
    "gossip, atc": {"gossip": {"workers": HOSTS, "scheme": "atc"}},
}
TIMED_STEPS = 20


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


@contextmanager
def network(megabits):
    """Namespaces on one switch, none of which reaches anything else."""
    switch, *hosts = (f"treadle-{os.getpid()}-{number}" for number in range(HOSTS + 1))
    with ExitStack() as cleanup:
        for name in (switch, *hosts):
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
            run(f"ip -n {name} link set lo up")
        run(f"ip -n {switch} link add switch up type bridge")
        for number, host in enumerate(hosts, 1):
            run(f"ip -n {host} link add wire type veth peer name port{number} netns {switch}")
            run(f"ip -n {switch} link set port{number} master switch up")
            run(f"ip -n {host} address add 192.0.2.{number}/24 dev wire")
            run(f"ip -n {host} link set wire up")
            run(
                f"tc -n {host} qdisc add dev wire root tbf rate {megabits}mbit "
                "burst 64kb latency 2s"
            )
        yield hosts


def bytes_sent(hosts):
    links = (json.loads(run(f"ip -n {host} -json -stats link show wire"))[0] for host in hosts)
    return statistics.mean(link["stats64"]["tx"]["bytes"] for link in links)


def over_the_link(recipe, megabits):
    """The median seconds of a step, and the bytes that a host sends in one."""
    with network(megabits) as hosts, tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch) / "recipe.yaml", Path(scratch) / "run"
        file.write_text(recipe.to_yaml())
        train = [
            sys.executable,
            "-m",
            "treadle",
            "train",
            file,
            "--out",
            out,
            f"--stop-at={TIMED_STEPS}",
        ]
        shared = {"WORLD_SIZE": str(HOSTS), "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
        shared |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, *train],
                env=os.environ | shared | {"RANK": str(rank)},
                stdout=sys.stderr,
            )
            for rank, host in enumerate(hosts)
        ]
        assert [rank.wait() for rank in ranks] == [75] + [0] * (HOSTS - 1)
        tokens = recipe.train.batch_size * recipe.data.seq_len
        rates = [line["tokens_per_second"] for line in RunFolder(out).read_metrics()[2:]]
        return tokens / statistics.median(rates), bytes_sent(hosts) / TIMED_STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/slow-link"))
    parser.add_argument("--megabits", type=int, default=100, help="each host's rate of sending")
    options = parser.parse_args()
    out = options.out.absolute()
    base = prepare_demo(out, SETTINGS).recipe
    print(
        "| Method | Validation loss | MB sent by a host in a step | Seconds a step |\n"
        "|---|---|---|---|"
    )
    for name, changes in METHODS.items():
        recipe = base.with_overrides(changes)
        loss = treadle.train(recipe, out / name).val_loss
        seconds, sent = over_the_link(recipe, options.megabits)
        print(f"| {name} | {loss:.4f} | {sent / 1e6:.2f} | {seconds:.3f} |", flush=True)


if __name__ == "__main__":
    main()
