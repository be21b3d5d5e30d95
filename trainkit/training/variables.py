"""The weights as variables of the training graph, and the copy of the network that validates."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from trainkit import metrics
from trainkit.console import listing, note, progress
from trainkit.data.batches import index_batches, prefetched, validation_sample
from trainkit.data.dataset import Images
from trainkit.data.skipping import Skipping
from trainkit.errors import UserError
from trainkit.nn import anatomy, behaviour, layers, weights
from trainkit.nn.network import Mode, Outputs
from trainkit.runs.checkpoint import NEXT_STEP, Checkpoint
from trainkit.runtime import tf
from trainkit.settings import used
from trainkit.training import calibration
from trainkit.training.cluster import Cluster
from trainkit.training.first_weights import trained_names
from trainkit.training.start import Start
from trainkit.training.statistics import BatchOf, FreshStatistics, setter

_TRAINED_PER_SCORED = 25  # Images between two reports. So the steady error costs under 2% of a run.


class _OtherWeight(UserError, ValueError):
    """As a ValueError, it gets a better explanation if a smaller image is the cause."""


class Variables:
    """Create it in the strategy's scope, before anything else can take its names."""

    def __init__(self, start: Start, cluster: Cluster) -> None:
        self._start, self._cluster = start, cluster
        self.network = start.first.description.network()
        self._cost = anatomy.totals(anatomy.layers(self.network))
        trained = set(trained_names(start.settings, start.declared))
        # A fitted head suits the features of the statistics that it was fitted with.
        self.keeps_statistics = start.settings.freeze_body and bool(self.network.head_inputs)
        part, images = used(start.settings).get("skip_learnt"), start.dataset.train
        self.skipping = Skipping(part, len(images.labels), start.first.state) if part else None
        self.global_step = _variable(NEXT_STEP, (), tf.int64, trainable=False)
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, self.global_step)
        self._weights = {
            name: _variable(name, weight.shape, weight.dtype, name in trained)
            for name, weight in start.declared.items()
        }

    def placeholder(self, batch_size: int | None = None) -> tf.Tensor:
        size = self._start.dataset.input_size
        return tf.placeholder(tf.float32, [batch_size, size, size, 3], "images")

    def build(self, images: tf.Tensor, mode: Mode, size: int | None = None) -> Outputs:
        prepared = self.network.prepare(images, size)
        outputs = weights.build(self.network, prepared, mode, self._supply)
        if mode.training and "graph" not in self._cost:
            self._cost["graph"] = anatomy.digest(outputs.logits)
        return outputs

    def _supply(self, name: str, asked: weights.Weight) -> tf.Variable:
        if name not in self._weights or self._weights[name].shape != asked.shape:
            raise _OtherWeight(
                f"Only one copy of the network asks for {name} of shape {list(asked.shape)}.\n"
                "All must have the same weights. For batch norm, see docs/changing.md."
            )
        return self._weights[name]

    def build_validation(self, batch_of: BatchOf) -> None:
        with tf.name_scope("validation"):
            self._images = self.placeholder()
            self.outputs = self.build(self._images, Mode())
        # A session skips all that lies before a fed tensor.
        self._input = self.outputs.features if self._start.features else self._images
        measured: list[layers.Measured] = []
        learns = any(v.trainable for name, v in self._weights.items() if name.endswith("beta"))
        if learns and not self.keeps_statistics:
            with tf.name_scope("statistics"):
                self.build(
                    self._images, Mode(False, layers.Statistics("update", measured=measured))
                )
        self._statistics = FreshStatistics(self._start, self._images, measured, batch_of)

    def _others(self) -> dict[str, tf.Variable]:
        """The optimiser's state, and whatever else train_operation has made."""
        ours = {id(variable) for variable in self._weights.values()}
        return {v.op.name: v for v in tf.global_variables() if id(v) not in ours}

    def initialize(self, step: tf.Tensor) -> None:
        """Sets every variable, on every local replica. A random initialiser may need the `step`."""
        first, variables = self._start.first, self._weights | self._others()
        arrays = {k: v for k, v in (first.weights | first.state).items() if k in variables}
        self._setters = {name: setter(variables[name]) for name in arrays}
        self._assign(arrays)
        new = {
            name: variable.initializer for name, variable in variables.items() if name not in arrays
        }
        self._cluster.run(new, {step: 0})
        if new and first.source:
            note(f"The checkpoint lacks some of the optimiser's state: {listing(new, 3)}.")
        if behaviour.differs(self._observe()[:1], self._observe(count=1)):
            raise UserError(
                f"In evaluation, {self.network.title}'s answer for an image depends on chance, or "
                "on the rest of the batch. Normalise with resnet.batch_normalization_layer, and "
                "draw random numbers only if resnet.current_mode().training."
            )

    def _assign(self, arrays: weights.Arrays) -> None:
        feeds = {self._setters[name][0]: array for name, array in arrays.items()}
        self._cluster.session.run([self._setters[name][1] for name in arrays], feeds)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes what a network assigns to its own state whenever it runs in training mode."""
        own = [name for name, weight in self._start.declared.items() if weight.is_own_state]
        before = self._cluster.session.run({name: self._weights[name] for name in own})
        yield
        self._assign(before)

    def _observe(self, count: int = 3) -> list[list[float]]:
        def answer(images: np.ndarray) -> np.ndarray:
            return self._cluster.session.run(self.outputs.logits, {self._images: images})

        return behaviour.observe(answer, self._start.dataset.input_size, count)

    def checkpoint(self) -> Checkpoint:
        """The variables as they are now, with fresh statistics."""
        session = self._cluster.session
        self._statistics.refresh(session, int(session.run(self.global_step)), careful=True)
        return self._as_they_are(self._observe())

    def calibrated(self) -> Checkpoint:
        """Like checkpoint, with the temperature of a run that has ended."""
        checkpoint, (settings, dataset, _, first, features) = self.checkpoint(), self._start
        if not settings.calibrate:
            return checkpoint
        found = calibration.temperature(
            settings, features or dataset, self._logits, first.description
        )
        return checkpoint.described(temperature=found)

    def _logits(self, images: Images, indices: np.ndarray) -> np.ndarray:
        logits = np.zeros((len(indices), self.network.num_classes), np.float32)
        for rows, some in self._my_share(images, indices):
            logits[rows] = some
        return self._cluster.merge(logits)

    def last_resort(self) -> Checkpoint:
        """Like checkpoint. If the network no longer runs, the latest statistics must do."""
        try:
            return self.checkpoint()
        except (tf.errors.OpError, MemoryError):
            return self._as_they_are([])

    def _as_they_are(self, answers: list[list[float]]) -> Checkpoint:
        arrays, state = self._cluster.session.run([self._weights, self._others()])
        arrays, state = tf.nest.map_structure(np.asarray, (arrays, state))
        state |= self.skipping.arrays() if self.skipping else {}
        now = self._start.first.described(behaviour=answers, cost=self._cost)
        return dataclasses.replace(now, weights=arrays, state=state)

    def validate(self, images: Images, step: int, *, full: bool) -> metrics.Score:
        self._statistics.refresh(self._cluster.session, step, careful=full)
        settings, count = self._start.settings, len(images.labels)
        size = count if full else settings.validation_batch_size
        indices = np.sort(validation_sample(count, size, settings.seed, step))
        verdicts = self._verdicts(images, indices)
        wrong = steady = verdicts["rank"] > 1
        affordable = min(
            settings.report_freq * settings.train_batch_size // _TRAINED_PER_SCORED, count
        )
        if affordable > size:
            fixed = np.sort(validation_sample(count, affordable, 0, 0))
            steady = self._verdicts(images, fixed)["rank"] > 1
        balanced = metrics.balanced_error(wrong, images.labels[indices])
        loss, error = float(verdicts["loss"].mean()), float(wrong.mean())
        return metrics.Score(loss, error, balanced, float(steady.mean()), full)

    def _verdicts(self, images: Images, indices: np.ndarray) -> np.ndarray:
        verdicts = np.zeros(len(indices), metrics.VERDICT)
        for rows, logits in self._my_share(images, indices):
            verdicts[rows] = metrics.verdicts(logits, images.labels[indices[rows]])
        return self._cluster.merge(verdicts)

    def kernels(self) -> weights.Arrays:
        """The filters and matrices that learn."""
        learning = {k: v for k, v in self._weights.items() if v.trainable and len(v.shape) > 1}
        return dict(self._cluster.session.run(learning))

    def _my_share(
        self, images: Images, indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields places in `indices`, and the logits for them. Other workers take the rest."""
        cluster = self._cluster
        mine = np.arange(cluster.worker, len(indices), cluster.num_workers)
        batches = index_batches(mine, self._start.settings.validation_batch_size)
        loaded = prefetched(lambda rows: images.plain(indices[rows]), batches)
        for rows, batch in zip(progress(batches, delay=2, unit=" batches"), loaded, strict=True):
            yield rows, cluster.session.run(self.outputs.logits, {self._input: batch})


def _variable(name: str, shape: tuple[int, ...], dtype: tf.DType, trainable: bool) -> tf.Variable:
    # If replicas assign to it themselves, their copies stay equal.
    agreed = (
        tf.VariableAggregation.MEAN
        if dtype.is_floating
        else tf.VariableAggregation.ONLY_FIRST_REPLICA
    )
    zeros = tf.zeros_initializer()
    return tf.get_variable(name, shape, dtype, zeros, trainable=trainable, aggregation=agreed)
