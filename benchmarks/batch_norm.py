"""A model's CIFAR-10 test error, with batch norm's statistics measured on different samples."""

import argparse
import dataclasses

import numpy as np

from cifar10_train import Train
from hyper_parameters import FLAGS, Settings
from trainkit.data import sources
from trainkit.data.batches import Step, index_batches
from trainkit.data.dataset import Dataset, InMemory, Seen
from trainkit.model import loading
from trainkit.model.classifier import Classifier, with_statistics
from trainkit.runs.checkpoint import Checkpoint
from trainkit.settings import of_run

COUNTS = 5000, 256


def error(checkpoint: Checkpoint, data: Dataset, sample: np.ndarray) -> float:
    images = InMemory(sample, np.zeros(len(sample), np.int32))
    measured = with_statistics(checkpoint, dataclasses.replace(data, parts={"train": images}))
    test = data.parts["test"]
    with Classifier(measured) as classifier:
        parts = index_batches(np.arange(len(test.labels)), 125)
        logits = np.concatenate([classifier.logits(test.plain(part)) for part in parts])
    return float(np.mean(logits.argmax(axis=1) != test.labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="What --test_ckpt_path takes.")
    parser.add_argument("--data_dir", default="cifar10_data")
    arguments = parser.parse_args()
    checkpoint = loading.load(arguments.model)
    settings = of_run(checkpoint.settings) if checkpoint.settings else Settings()  # The original.
    with FLAGS.showing(checkpoint.settings):
        data = sources.load(dataclasses.replace(settings, data_dir=arguments.data_dir), Seen())
        numbers = range(max(COUNTS) // settings.train_batch_size + 1)
        steps = [Step(settings.seed, number, for_statistics=True) for number in numbers]
        batches = [Train().make_batch(settings, data.train, step).inputs for step in steps]
        plain = data.train.plain(np.arange(max(COUNTS)))
        for kind, images in {"augmented": np.concatenate(batches), "unaugmented": plain}.items():
            for count in COUNTS:
                print(f"{count:,} {kind} images: {error(checkpoint, data, images[:count]):.2%}")


if __name__ == "__main__":
    main()
