"""Test error against time, for the fast recipe. Needs an idle machine, and an hour.

    python benchmarks/time_to_accuracy.py --data_dir=cifar10_data

Twice a minute the run is paused, and steps of the classic recipe are timed, so that both meet the
same noise. Runs and results stay in --output, and a second call does only what is missing.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import product
from matplotlib.figure import Figure
from step_time import start_contender, take_turn

CLASSIC_STEPS = 80_000
CLASSIC_RUN = Path(__file__).absolute().parents[1] / "results/resnet32/history.json"


class Row(NamedTuple):
    flags: str
    precision: str
    seeds: int


ROWS = {
    "short": Row("--epochs=2", "auto", 1),
    "default": Row("", "auto", 3),
    "long": Row("--epochs=16 --padding_size=3", "auto", 1),
    "default_float32": Row("", "float32", 1),
}


def measure(version: str, row: Row, seed: int, data_dir: str) -> dict[str, float]:
    if os.path.exists(f"logs_{version}"):
        sys.exit(f"Remove logs_{version} from --output: a run that continues cannot be timed.")
    classic = start_contender("resnet", data_dir)
    take_turn([classic], 3)
    flags = ["--recipe=fast", *row.flags.split(), f"--precision={row.precision}", f"--seed={seed}"]
    command = [*product.COMMAND, *flags, f"--data_dir={data_dir}", f"--version={version}"]
    seconds, step_times = 0.0, []
    with subprocess.Popen(command, stdout=sys.stderr) as run:
        while run.returncode is None:
            started = time.perf_counter()
            run.send_signal(signal.SIGCONT)
            try:
                run.wait(30)
            except subprocess.TimeoutExpired:
                run.send_signal(signal.SIGSTOP)
            seconds += time.perf_counter() - started
            take_turn([classic], 1)  # Warms the caches.
            step_times.append(take_turn([classic], 4))
    classic.communicate()
    if run.returncode:
        sys.exit(run.returncode)

    def error(*more: str) -> float:
        scores = product.run("eval", "--json", f"--version={version}", *more).output
        return float(json.loads(scores)["top1_error"])

    return {
        "seconds": seconds,
        "classic_seconds": CLASSIC_STEPS * statistics.mean(step_times),
        "error": error(),
        "tta_error": error("--tta"),
    }


def mean_of(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.mean(run[key] for run in runs) for key in runs[0]}


def print_table(results: dict[str, Any]) -> None:
    print("| Flags | Seeds | Test error | With `--tta` | Time | Classic takes |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        row, mean = ROWS[name], mean_of(runs)
        flags = f"--recipe=fast {row.flags} --precision={row.precision}".split()
        each = f" ({', '.join(format(run['error'], '.2%') for run in runs)})" * (len(runs) > 1)
        print(
            f"| `{' '.join(flags).removesuffix(' --precision=auto')}` | {len(runs)} "
            f"| {mean['error']:.2%}{each} | {mean['tta_error']:.2%} | {mean['seconds']:,.0f} s "
            f"| {mean['classic_seconds'] / mean['seconds']:.0f} times as long |"
        )


def draw(results: dict[str, Any], path: str) -> None:
    figure = Figure((7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    means = [mean_of(runs) for name, runs in results.items() if ROWS[name].precision == "auto"]
    means.sort(key=lambda mean: mean["seconds"])
    minutes = [mean["seconds"] / 60 for mean in means]
    for key, style, label in (("error", "o-", "fast"), ("tta_error", ".:", "fast, eval --tta")):
        axes.plot(minutes, [100 * mean[key] for mean in means], style, color="C0", label=label)
    classic = json.loads(CLASSIC_RUN.read_text())
    axes.plot(classic["seconds"] / 60, 100 * classic["error"], "ks", label="classic")
    axes.set(xscale="log", xlabel="minutes for the whole command", ylabel="CIFAR-10 test error (%)")
    axes.set_xticks([1, 3, 10, 30, 100, 300], ["1", "3", "10", "30", "100", "300"])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--data_dir", default="cifar10_data")
    parser.add_argument("--output", default="logs_time_to_accuracy")
    arguments = parser.parse_args()
    data_dir = os.path.abspath(arguments.data_dir)
    os.makedirs(arguments.output, exist_ok=True)
    os.chdir(arguments.output)
    stored = Path("results.json")
    results = json.loads(stored.read_text()) if stored.exists() else {}
    for name in arguments.rows:
        runs = results.setdefault(name, [])
        for seed in range(len(runs), ROWS[name].seeds):
            runs.append(measure(f"{name}_{seed}", ROWS[name], seed, data_dir))
            stored.write_text(json.dumps(results, indent=2))
    print_table(results)
    draw(results, "time_to_accuracy.png")


if __name__ == "__main__":
    main()
