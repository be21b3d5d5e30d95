"""Makes a run's weights the package's pretrained:cifar10, without its momentum and history.

python -m benchmarks.ship_weights logs_time_to_accuracy/logs_long_0
"""

import dataclasses
import sys

from trainkit.model import loading
from trainkit.model.classifier import Classifier
from trainkit.nn import behaviour
from trainkit.runs.checkpoint import Checkpoint


def main() -> None:
    run = loading.load(sys.argv[1])
    with Classifier(run) as classifier:
        answers = behaviour.observe(classifier.logits, run.description.input_size)
    fields = vars(run.description.network())  # All of them, so that no edited default matters.
    description = dataclasses.replace(
        run.description, fields=fields, behaviour=answers, kept=[], run_id=""
    )
    Checkpoint("", description, run.weights).write(loading.PRETRAINED_CIFAR10)


if __name__ == "__main__":
    main()
