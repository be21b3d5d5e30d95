"""What the training loop feeds its graph: images, or the features of a frozen body."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cifar10_app.models import Outputs
from cifar10_app.plan import Plan
from trainkit import metrics
from trainkit.console import note, progress
from trainkit.data.batches import Batches, prefetched, validation_sample
from trainkit.data.dataset import Images, index_batches
from trainkit.distribute import Cluster
from trainkit.runtime import tf


class Score(NamedTuple):
    loss: float
    error: float
    is_full: bool


@dataclasses.dataclass(frozen=True)
class _Features:
    """Stands in for images when only the head is trained."""

    values: np.ndarray
    labels: np.ndarray

    def plain(self, indices: np.ndarray) -> np.ndarray:
        return self.values[indices]

    def augmented(self, indices: np.ndarray, chance: np.ndarray, flips: np.ndarray) -> np.ndarray:
        return self.values[indices]


class Feed:
    """`images` and `outputs` are the two ends of the validation network."""

    def __init__(self, plan: Plan, cluster: Cluster, images: tf.Tensor, outputs: Outputs) -> None:
        self._settings, self._cluster = plan.settings, cluster
        self._input, self._logits = images, outputs.logits
        train, self._validation = plan.dataset.train, plan.dataset.validation
        if plan.settings.trains_head_only:
            note("Passing each image through the frozen body, once.")
            train, self._validation = (
                _Features(self._run(outputs.features, part), part.labels)
                for part in (train, self._validation)
            )
            self._input = outputs.features  # A session skips all that lies before a fed tensor.
        self.batches = Batches(
            train,
            plan.settings.train_batch_size,
            plan.settings.seed,
            alternate_flips=plan.settings.augmentation == "alternating",
            share=cluster.share_of(plan.settings.train_batch_size),
        )

    def validate(self, step: int, *, full: bool) -> Score:
        settings, labels = self._settings, self._validation.labels
        size = len(labels) if full else settings.validation_batch_size
        indices = np.sort(validation_sample(len(labels), size, settings.seed, step))
        logits, labels = self._run(self._logits, self._validation, indices), labels[indices]
        error = float(metrics.mistakes(logits, labels).mean())
        return Score(metrics.cross_entropy(logits, labels), error, full)

    def _run(
        self,
        output: tf.Tensor,
        images: Images,
        indices: np.ndarray | None = None,
    ) -> np.ndarray:
        """Computes `output` for the given images, or for all. Each worker takes its share."""
        cluster = self._cluster
        indices = np.arange(len(images.labels)) if indices is None else indices
        results = np.zeros([len(indices), *output.shape[1:]], np.float32)
        mine = np.arange(cluster.worker, len(indices), cluster.num_workers)
        batches = index_batches(mine, self._settings.validation_batch_size)
        loaded = prefetched(lambda rows: images.plain(indices[rows]), batches)
        for rows, batch in zip(progress(batches, delay=2, unit=" batches"), loaded, strict=True):
            results[rows] = cluster.session.run(output, {self._input: batch})
        return cluster.merge(results)
