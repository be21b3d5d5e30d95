"""Times our steps beside their peers'. Needs the `benchmark` extra, and an idle machine.

    python benchmarks/step_time.py --data_dir=cifar10_data [CASE...]

Each contender has a process of its own. They take turns, so that all meet the same noise.
torch.compile needs a C++ compiler.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

Contender = subprocess.Popen[str]

# Case: steps in a turn, and the contenders of contenders.py. The first is ours.
CASES = {
    "resnet_train": (6, ["resnet", "torch_resnet", "torch_compiled", "original_resnet"]),
    "resnet_bfloat16": (6, ["resnet_bfloat16", "torch_bfloat16", "torch_compiled_bfloat16"]),
    "resnet_input": (6, ["resnet", "resnet_without_input"]),
    "resnet_report": (1, ["resnet", "resnet_report"]),
    "postact": (6, ["postact", "torch_postact"]),
    "bottleneck": (3, ["bottleneck", "torch_bottleneck"]),
    "resnet_eval": (12, ["resnet_eval", "torch_resnet_eval"]),
    "inception_train": (1, ["inception", "torch_inception"]),
    "inception_eval": (2, ["inception_eval", "torch_inception_eval"]),
    "fast": (4, ["fast", "fast_bfloat16", "matmul_of_fast_step"]),
}


def start_contender(name: str, data_dir: str, prefix: Sequence[str] = ()) -> Contender:
    environment = {"TF_ENABLE_ONEDNN_OPTS": "0"} if name == "original_resnet" else {}
    here = Path(__file__).absolute().parent
    return subprocess.Popen(
        [*prefix, sys.executable, here / "contenders.py", name, data_dir],
        env=os.environ | environment | {"PYTHONPATH": str(here.parent)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def take_turn(team: Sequence[Contender], steps: int) -> float:
    """The team's processes step at the same time. Returns the slowest one's seconds a step."""
    for process in team:
        print(steps, file=process.stdin, flush=True)
    return max(float(process.stdout.readline()) for process in team if process.stdout)


def compare(teams: Mapping[str, Sequence[Contender]], steps: int, rounds: int) -> None:
    """Prints each team's time, and its ratio to the first team's."""
    for team in teams.values():
        take_turn(team, 2)
    turns = [[take_turn(team, steps) for team in teams.values()] for _ in range(rounds)]
    for index, (name, team) in enumerate(teams.items()):
        for process in team:
            process.communicate()
        milliseconds = 1000 * statistics.median(turn[index] for turn in turns)
        ratios = [turn[index] / turn[0] for turn in turns]
        print(
            f"  {name:23} {milliseconds:7.0f} ms, {statistics.median(ratios):.2f} times the first "
            f"({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data_dir", default="cifar10_data")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    for case in arguments.cases:
        print(case, flush=True)
        steps, names = CASES[case]
        data_dir = os.path.abspath(arguments.data_dir)
        teams = {name: [start_contender(name, data_dir)] for name in names}
        compare(teams, steps, arguments.rounds)


if __name__ == "__main__":
    main()
