"""All-reduce, gossip and DiLoCo with four workers: loss, bytes sent, and time over a slow link.

    python benchmarks/slow_link.py losses    tunes each method, and trains three seeds
    python benchmarks/slow_link.py links     counts bytes and times steps; needs root and iproute2

The losses come from workers that are packed into this process. For `links`, each worker is a
process in a network namespace, whose link is throttled in every other window of steps. Both
add to `figures.json` and print the table. A repeated `losses` reuses the runs in that file.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import treadle
from treadle.cli.demo_run import prepare_demo
from treadle.data.train_tokenizer import train_tokenizer
from treadle.files import read_json, write_json
from treadle.planning.plan import plan

HOSTS = 4
SEEDS = (1, 2, 3)
STEPS = 600
VOCAB_SIZE = 1024
SETTINGS = {
    "model": {"width": 96, "layers": 2, "heads": 3, "init": {"name": "gpt2"}},
    "train": {"steps": STEPS, "batch_size": 16, "device": "cpu", "precision": "fp32"},
    "optimizer": {
        "name": "muon",
        "momentum": 0.9,
        "beta1": 0.9,
        "beta2": 0.95,
        "weight_decay": 0.1,
        "clip": 1.0,
        "groups": {k: {"lr_factor": 1} for k in ("matrices", "embedding", "norms")},
    },
    "schedule": {"name": "wsd", "warmup_steps": 40, "decay_fraction": 0.4, "decay_shape": "linear"},
    "eval": {"every": 10_000, "max_rows": 512},
    "checkpoint": {"every": 10_000},
    "logging": {"every": 60, "samples": 0, "report": False},
}
METHODS = {
    "All-reduce": {},
    "Gossip": {"gossip": {"workers": HOSTS, "topology": "one_peer_exponential", "scheme": "awc"}},
    "DiLoCo": {"diloco": {"workers": HOSTS, "every": 30, "bits": 4, "outer_momentum": 0.6}},
}
GRIDS = {
    "optimizer.lr": (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128),
    "diloco.outer_lr": (0.35, 0.5, 0.7, 1.0, 1.4, 2.0),
}
STARTS = {
    "All-reduce": {"optimizer.lr": 0.008},
    "Gossip": {"optimizer.lr": 0.016},
    "DiLoCo": {"diloco.outer_lr": 0.7, "optimizer.lr": 0.008},
}
WINDOW = 60
"""Steps. Each window holds whole exchanges, and one line of metrics."""
WARM_UP = 5
LAST_STEP = {"All-reduce": WARM_UP + 2 * WINDOW, "Gossip": WARM_UP + 2 * WINDOW, "DiLoCo": STEPS}


def base_recipe(out):
    data = prepare_demo(out).recipe.data
    sources = {name: source.path for name, source in data.sources.items()}
    tokenizer = out / f"tokenizer-{VOCAB_SIZE}"
    train_tokenizer(list(sources.values()), VOCAB_SIZE, tokenizer)
    text = {"seq_len": 128, "sources": sources, "validation": data.validation.path}
    return treadle.Recipe.from_dict(SETTINGS | {"tokenizer": str(tokenizer), "data": text})


def with_rates(base, method, rates, seed=SEEDS[0]):
    return base.with_overrides(METHODS[method]).with_overrides(rates | {"seed": seed})


def tuned(loss_at, rates):
    """Walk the grids, until no step along one of them lowers the loss."""
    least = loss_at(rates)
    for key, value in rates.items():
        place = GRIDS[key].index(value)
        assert 0 < place < len(GRIDS[key]) - 1, f"the best {key} may lie outside its grid"
        for neighbour in (GRIDS[key][place - 1], GRIDS[key][place + 1]):
            if loss_at(rates | {key: neighbour}) < least:
                return tuned(loss_at, rates | {key: neighbour})
    return rates


def measure_losses(base, method, own, save):
    def loss_at(rates, seed=SEEDS[0]):
        name = " ".join(f"{key}={value}" for key, value in (rates | {"seed": seed}).items())
        if name not in own.setdefault("runs", {}):
            with tempfile.TemporaryDirectory() as scratch:
                result = treadle.train(with_rates(base, method, rates, seed), scratch)
            assert result.status == "finished", result.reason
            own["runs"][name] = result.val_loss
            save()
        return own["runs"][name]

    rates = tuned(loss_at, STARTS[method])
    own |= {"rates": rates, "losses": [loss_at(rates, seed) for seed in SEEDS]}
    save()


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


@contextmanager
def network(count):
    """Namespaces on one switch, none of which reaches anything else."""
    switch, *hosts = (f"treadle-{os.getpid()}-{number}" for number in range(count + 1))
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
            # One frame to a packet, so that the interface counts every header.
            run(f"ip -n {host} link set wire gso_max_segs 1 up")
        yield hosts


class Windows(treadle.Hook):
    """Within a namespace: throttles its link in every other window, and measures each."""

    def __init__(self, megabits):
        self.megabits, self.measured, self.began = megabits, [], None

    def on_step(self, report):
        if report.step % WINDOW != WARM_UP:
            return
        if self.began:
            seconds, sent = (now - then for now, then in zip(self.read(), self.began, strict=True))
            self.measured.append({"seconds": seconds / WINDOW, "bytes": sent / WINDOW})
        # Out of reach rather than gone: to remove the queue would drop what waits in it.
        rate = 100_000 if len(self.measured) % 2 else self.megabits
        burst = max(16, rate // 100)
        run(f"tc qdisc replace dev wire root tbf rate {rate}mbit burst {burst}kb limit 16mb")
        self.began = self.read()

    def read(self):
        sent = Path("/sys/class/net/wire/statistics/tx_bytes").read_text()
        return time.perf_counter(), int(sent)


def serve_as_rank(folder, megabits):
    for method in METHODS:
        windows = Windows(megabits)
        result = treadle.train(
            folder / f"{method}.yaml", folder / method, stop_at=LAST_STEP[method], hooks=[windows]
        )
        found = {"windows": windows.measured, "loss": result.val_loss}
        write_json(folder / f"{method}-{os.environ['RANK']}.json", found)


def run_ranks(folder, megabits):
    command = [sys.executable, __file__, "rank", f"--out={folder}", f"--megabits={megabits}"]
    shared = {"WORLD_SIZE": str(HOSTS), "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
    shared |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    # Ranks that took themselves for one node would share Muon's work, over the links.
    shared |= {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    with network(HOSTS) as hosts, ExitStack() as cleanup:
        ranks = []
        for rank, host in enumerate(hosts):
            variables = os.environ | shared | {"RANK": str(rank)}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", host, *command], env=variables))
            cleanup.callback(ranks[-1].kill)
        assert not any(rank.wait() for rank in ranks)


def measure_links(base, figures, megabits):
    recipes = {m: with_rates(base, m, figures[m].get("rates", STARTS[m])) for m in METHODS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for method, recipe in recipes.items():
            (folder / f"{method}.yaml").write_text(recipe.to_yaml())
        run_ranks(folder, megabits)
        for method, recipe in recipes.items():
            ranks = [read_json(folder / f"{method}-{rank}.json") for rank in range(HOSTS)]
            windows = [
                {key: statistics.mean(host[key] for host in hosts) for key in hosts[0]}
                for hosts in zip(*(rank["windows"] for rank in ranks), strict=True)
            ]
            figures[method]["link"] = {
                "megabits": megabits,
                "bytes": statistics.mean(window["bytes"] for window in windows[::2]),
                "planned_bytes": plan(recipe, HOSTS).traffic.bytes_per_step,
                "throttled": [window["seconds"] for window in windows[::2]],
                "unthrottled": [window["seconds"] for window in windows[1::2]],
                "spread_loss": ranks[0]["loss"],
            }


def print_table(figures):
    print(
        "| Method | Tuned rate | Validation loss by seed | Mean | kB a step, planned | Counted "
        "| Seconds a step, unthrottled | Throttled |\n" + "|---" * 8 + "|"
    )
    for method, own in figures.items():
        cells = [method, *[""] * 7]
        if losses := own.get("losses"):
            cells[1] = f"{own['rates']['optimizer.lr']:g}"
            if outer := own["rates"].get("diloco.outer_lr"):
                cells[1] += f", outer {outer:g}"
            cells[2:4] = ", ".join(f"{x:.3f}" for x in losses), f"{statistics.mean(losses):.3f}"
        if link := own.get("link"):
            cells[4:6] = (f"{link[key] / 1e3:,.1f}" for key in ("planned_bytes", "bytes"))
            cells[6:] = (f"{statistics.median(link[k]):.3f}" for k in ("unthrottled", "throttled"))
        print(f"| {' | '.join(cells)} |")


def print_comparison(ours, plain):
    link = ours["link"]
    speed = statistics.median(link["unthrottled"]) / statistics.median(link["throttled"])
    gap = statistics.mean(ours["losses"]) / statistics.mean(plain["losses"]) - 1
    print(
        f"DiLoCo sends 1/{plain['link']['bytes'] / link['bytes']:.0f} of all-reduce's bytes, its "
        f"loss is {gap:+.1%}, and it keeps {speed:.0%} of its speed at {link['megabits']} Mbit/s.\n"
        f"Its first seed ends at {link['spread_loss']:.5f} over the links, "
        f"and at {ours['losses'][0]:.5f} packed."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("losses", "links", "rank"), help="`links` starts `rank`")
    parser.add_argument("--out", type=Path, default=Path("runs/slow-link"))
    parser.add_argument("--megabits", type=int, default=100, help="each host's rate of sending")
    options = parser.parse_args()
    out = options.out.absolute()
    if options.part == "rank":
        serve_as_rank(out, options.megabits)
        return
    base, file = base_recipe(out), out / "figures.json"
    figures = json.loads(file.read_text()) if file.exists() else {method: {} for method in METHODS}
    if options.part == "losses":
        for method in METHODS:
            measure_losses(base, method, figures[method], lambda: write_json(file, figures))
    else:
        measure_links(base, figures, options.megabits)
        write_json(file, figures)
    print_table(figures)
    if all({"losses", "link"} <= own.keys() for own in figures.values()):
        print_comparison(figures["DiLoCo"], figures["All-reduce"])
    for method, own in figures.items():
        if link := own.get("link"):
            assert 1 < link["bytes"] / link["planned_bytes"] < 1.15, f"{method} is not as planned"


if __name__ == "__main__":
    main()
