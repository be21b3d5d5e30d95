"""Times our steps beside their peers'. Needs the `benchmark` extra, and an idle machine.

    python benchmarks/step_time.py --data_dir=cifar10_data [CASE...]

Each contender has a process of its own. They take turns, so that all meet the same noise.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

# Case: steps in a turn, and the contenders of contenders.py. The first is ours.
CASES = {
    "resnet_train": (6, ["resnet", "resnet_without_input", "torch_resnet", "original_resnet"]),
    "resnet_report": (1, ["resnet", "resnet_report"]),
    "resnet_eval": (12, ["resnet_eval", "torch_resnet_eval"]),
    "inception_train": (1, ["inception", "torch_inception"]),
    "inception_eval": (2, ["inception_eval", "torch_inception_eval"]),
    "fast": (4, ["fast", "fast_bfloat16", "matmul_of_fast_step"]),
}


def start_contender(name: str, data_dir: str) -> "subprocess.Popen[str]":
    environment = {"TF_ENABLE_ONEDNN_OPTS": "0"} if name == "original_resnet" else {}
    here = Path(__file__).absolute().parent
    return subprocess.Popen(
        [sys.executable, here / "contenders.py", name, data_dir],
        env=os.environ | environment | {"PYTHONPATH": str(here.parent)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def take_turn(process: "subprocess.Popen[str]", steps: int) -> float:
    assert process.stdin and process.stdout
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(case: str, data_dir: str, rounds: int) -> None:
    steps, names = CASES[case]
    processes = {name: start_contender(name, data_dir) for name in names}
    for process in processes.values():
        take_turn(process, 2)
    turns = [{name: take_turn(processes[name], steps) for name in names} for _ in range(rounds)]
    print(case)
    for name in names:
        processes[name].communicate()
        milliseconds = 1000 * statistics.median(turn[name] for turn in turns)
        ratios = [turn[name] / turn[names[0]] for turn in turns]
        print(
            f"  {name:22} {milliseconds:7.0f} ms, {statistics.median(ratios):.2f} times ours "
            f"({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data_dir", default="cifar10_data")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for case in arguments.cases:
        compare(case, os.path.abspath(arguments.data_dir), arguments.rounds)


if __name__ == "__main__":
    main()
