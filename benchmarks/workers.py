"""Two workers on one core each, against one process on one core. Needs root, on Linux.

    python benchmarks/workers.py --data_dir=cifar10_data

The workers are in separate network namespaces, joined by a virtual cable and to nothing else.
Two processes that do not talk, with half of the batch each, show what the machine allows.
"""

import argparse
import contextlib
import json
import os
import subprocess
from collections.abc import Iterator

from step_time import Contender, compare, start_contender

ADDRESSES = ["10.200.0.1", "10.200.0.2"]


@contextlib.contextmanager
def two_namespaces() -> Iterator[list[str]]:
    def ip(arguments: str) -> None:
        subprocess.run(["ip", *arguments.split()], check=True)

    names = [f"cifar10-train-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def on_core(index: int) -> list[str]:
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[index])]


def start_worker(index: int, namespace: str, data_dir: str) -> Contender:
    cluster = {"worker": [f"{address}:2222" for address in ADDRESSES]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    prefix = ["ip", "netns", "exec", namespace, *on_core(index), "env", f"TF_CONFIG={config}"]
    return start_contender("resnet", data_dir, prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="cifar10_data")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    data_dir = os.path.abspath(arguments.data_dir)
    with two_namespaces() as names:
        teams = {
            "two workers": [start_worker(i, name, data_dir) for i, name in enumerate(names)],
            "one process": [start_contender("resnet", data_dir, on_core(0))],
            "two that do not talk": [
                start_contender("resnet_half_batch", data_dir, on_core(i)) for i in range(2)
            ],
        }
        compare(teams, steps=4, rounds=arguments.rounds)


if __name__ == "__main__":
    main()
