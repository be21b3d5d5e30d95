"""Two workers on one core each, against one process on one core. Needs root, on Linux.

    python benchmarks/workers.py --data_dir=cifar10_data

The workers are in separate network namespaces, joined by a virtual cable and to nothing else.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import product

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


def run_worker(index: int, namespace: str, flags: list[str]) -> product.Finished:
    cluster = {"worker": [f"{address}:2222" for address in ADDRESSES]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    prefix = ("ip", "netns", "exec", namespace, "taskset", "-c", str(index))
    return product.run(*flags, prefix=(*prefix, "env", f"TF_CONFIG={config}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="cifar10_data")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    flags = [f"--data_dir={os.path.abspath(arguments.data_dir)}", "--validation_size=50"]
    flags += ["--train_steps=41", "--report_freq=40"]
    with tempfile.TemporaryDirectory() as scratch, two_namespaces() as names:
        os.chdir(scratch)
        for turn in range(arguments.rounds):
            alone = product.run(*flags, f"--version=one_{turn}", prefix=("taskset", "-c", "0"))
            with ThreadPoolExecutor(2) as pool:
                both = [[*flags, f"--version=two_{turn}"]] * 2
                chief, _ = pool.map(run_worker, range(2), names, both)
            one, two = alone.images_per_second, chief.images_per_second
            print(f"one: {one:.0f} images/s, two: {two:.0f}, {two / one:.2f} times", flush=True)


if __name__ == "__main__":
    main()
