"""Makes a run's weights the package's pretrained:cifar10, without its momentum, history or paths.

python -m benchmarks.ship_weights logs_time_to_accuracy/logs_long_0
"""

import sys

from cifar10_app import restore
from trainkit import checkpoints


def main() -> None:
    run = restore.load(sys.argv[1])
    settings = {k: v for k, v in run.description["settings"].items() if k != "data_dir"}
    description = {"architecture": run.description["architecture"], "settings": settings}
    restore.PRETRAINED_CIFAR10.parent.mkdir(exist_ok=True)
    checkpoints.write(restore.PRETRAINED_CIFAR10, run.checked_weights(), description)


if __name__ == "__main__":
    main()
