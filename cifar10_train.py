"""Trains a network, and runs the other commands. See `python cifar10_train.py --help`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainkit.commands import command_line

if __name__ == "__main__":  # --help and a mistyped flag need not wait for the imports below.
    command_line.exit_unless_there_is_work(sys.argv[1:])

import numpy as np

import cifar10_input
from cifar10_input import *  # noqa: F403  As in the original, `import *` passes these names on.
from hyper_parameters import FLAGS, Settings, UserError
from resnet import *  # noqa: F403
from trainkit import console
from trainkit.data import batches
from trainkit.data.batches import Batch
from trainkit.data.dataset import Images
from trainkit.metrics import Score
from trainkit.model import arrays
from trainkit.model.loaded import Model
from trainkit.nn import layers, randomness
from trainkit.nn.network import Mode, Outputs
from trainkit.runs import summaries
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.run import Run
from trainkit.runs.signals import Stopped, StopRequest
from trainkit.runtime import arithmetic, tf
from trainkit.settings import for_use, trains_head_only
from trainkit.training import cluster, edits, optimizers, outcome, schedules, start
from trainkit.training.objective import Objective, Targets
from trainkit.training.outcome import Result
from trainkit.training.variables import Variables


class StepResult(NamedTuple):
    loss: Any
    error: Any
    squares: Any  # Of the norm of each weight's gradient.
    probabilities: Any  # That each of this replica's images gave to its label.


class Train:
    """A subclass may replace generate_augment_train_batch, loss and train_operation."""

    objective = Objective()  # A run puts its own here.
    _updated: list[str]  # The weights whose gradients a step reports.

    def train(self) -> Result:
        """Trains into logs_<version>/ with the values in FLAGS, or continues the run there."""
        FLAGS.read_arguments()
        result = self.train_with(**FLAGS.assigned("train"))
        console.show(result.lines)
        return result

    def train_with(self, **flags: Any) -> Result:
        """Like train, but with flags as keywords. It leaves FLAGS and standard output alone."""
        with self.prepared(flags) as run:
            last, score = self.start.first, None
            if not self.start.is_finished:
                with StopRequest() as stop, run.saved_if_cut_short(self.variables.last_resort):
                    last, score = self._loop(run, stop)
            return outcome.result(self.start, last, score, self.cluster)

    def _loop(self, run: Run, stop: StopRequest) -> tuple[Checkpoint, Score]:
        """Steps, validates, reports and saves."""
        steps = range(self.start.first.next_step, self.settings.train_steps)
        for step, batch in zip(steps, self.batches_of(steps), strict=True):
            is_report_step = step % self.settings.report_freq == 0
            if is_report_step:  # Before the update, as in the original.
                score = self.validate(step, full=self.settings.is_full_validation)
                summary = self.summarize(step, batch)

            run.add_step(step, *self.step(step, batch))

            if is_report_step:
                norms = summaries.gradient_norms(self._squares)
                run.report(step, score, self._rate(step) | norms, summary)
            if step == steps[-1]:  # The last checkpoint waits for the last validation.
                break
            if signal := max(self.cluster.gather_numbers(stop.received)):
                raise Stopped(signal)
            if run.is_save_due():
                run.save(self.variables.checkpoint())
        score = self.validate(steps.stop, full=True)
        run.report(steps.stop, score, self._rate(steps.stop), b"")
        return run.save(self.variables.calibrated()), score

    def test(self, test_image_array: Any) -> np.ndarray:
        """Returns the softmax probabilities of --test_ckpt_path, or of the run's newest checkpoint.

        Takes any number of NHWC images, from 0 to 255. The classic ResNet also takes them whitened.
        """
        FLAGS.read_arguments()
        return arrays.classify(test_image_array, for_use("eval", {}, FLAGS.assigned("eval")))

    # The original's three helpers, which the loop calls. ------------------------------------------

    def generate_augment_train_batch(
        self, train_data: Any, train_labels: np.ndarray, train_batch_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns this step's images, from 0 to 255, and labels. The network whitens them."""
        rows = batches.rows(len(train_labels), train_batch_size)
        batch_data = cifar10_input.random_crop_and_flip(train_data[rows], FLAGS.padding_size)
        return batch_data, train_labels[rows]

    def loss(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The mean cross-entropy. Weight decay is added to it afterwards."""
        targets = self.objective.smoothed(tf.one_hot(tf.cast(labels, tf.int32), logits.shape[-1]))
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(targets, logits)
        return tf.reduce_mean(losses, name="cross_entropy")

    def train_operation(
        self, global_step: tf.Variable, total_loss: tf.Tensor, top1_error: tf.Tensor
    ) -> tuple[tf.Operation, tf.Operation]:
        """Returns the update. The original's second op averaged the curves; the run does that."""
        weights = tf.trainable_variables()
        gradients = cluster.sum_over_replicas(optimizers.gradients(total_loss, weights))
        gradients = tf.tuple(gradients, control_inputs=[total_loss])  # A failure changes nothing.
        rule, momentum = self.settings.optimizer, self.settings.momentum
        updates = optimizers.apply(rule, weights, gradients, self.lr_placeholder, momentum)
        return tf.group(updates), tf.no_op()

    def top_k_error(self, predictions: tf.Tensor, labels: tf.Tensor, k: int) -> tf.Tensor:
        """The share of labels outside the top k. A tie or a NaN counts as wrong."""
        own = tf.gather(predictions, tf.cast(labels, tf.int32), batch_dims=1)[:, None]
        rank = tf.reduce_sum(tf.cast(~(predictions < own), tf.int32), axis=1)
        wrong = (rank > k) | tf.reduce_any(tf.is_nan(predictions), axis=1)
        return tf.reduce_mean(tf.cast(wrong, tf.float32))

    # The graph. -----------------------------------------------------------------------------------

    def build_train_validation_graph(self) -> None:
        """Builds the step for each image size and each replica, and the network for validation."""
        strategy, rows = self.cluster.strategy, self.settings.train_batch_size
        rows //= self.cluster.num_replicas
        weights = self.dataset.class_weights().astype(np.float32)
        self.objective = Objective(
            self.settings.label_smoothing, weights if self.settings.balance_classes else None
        )
        with strategy.scope():
            self.variables = Variables(self.start, self.cluster)
            self.step_placeholder = tf.placeholder(tf.int64, [], "step")
            self.lr_placeholder = tf.placeholder(tf.float32, [], "learning_rate")
            self.inputs = {r: self.variables.placeholder(rows) for r in self.cluster.local_replicas}
            self.labels = {r: tf.placeholder(tf.int32, [rows], "labels") for r in self.inputs}
            self._partners = {r: tf.placeholder(tf.int32, [rows], "partners") for r in self.inputs}
            self._share = tf.placeholder(tf.float32, [], "share")
            self.train_ops, self.summary_op = {}, None
            for size in schedules.image_sizes(self.settings):
                made = len(tf.global_variables())
                results = strategy.run(functools.partial(self._replica_step, size))
                self.train_ops[size] = strategy.experimental_local_results(results)
                if size == self.settings.image_size:
                    self.summary_op = tf.summary.merge_all()
                elif len(tf.global_variables()) > made:
                    raise UserError(
                        "Your train_operation makes variables, which steps of different image "
                        "sizes would not share. Add --small_images=, with nothing after it."
                    )
            self.variables.build_validation(self._checked_batch)

    def _replica_step(self, image_size: int) -> StepResult:
        """One replica's part of a step: the network, the loss and the update."""
        graph, replicas = self.cluster.graph, self.cluster.num_replicas
        replica, first_op = cluster.replica_index(), len(graph.get_operations())
        seed = tf.stack([self.settings.seed * replicas + replica, self.step_placeholder])

        outputs = self._outputs(replica, image_size, seed)
        loss = self._total_loss(replica, outputs)
        predictions = tf.nn.softmax(outputs.logits)
        error = self.top_k_error(predictions, self.labels[replica], 1) / replicas
        randomness.make_stateless(graph.get_operations()[first_op:], seed)  # Before the gradients.

        totals = cluster.sum_over_replicas([loss, error])
        updates, squares = self._updates(loss, error)
        randomness.make_stateless(graph.get_operations()[first_op:], seed)

        with tf.control_dependencies(updates):
            counted = cluster.set_own_copy(self.variables.global_step, self.step_placeholder + 1)
        with tf.control_dependencies([counted]):
            own = tf.gather(predictions, self.labels[replica], batch_dims=1)
            return StepResult(*map(tf.identity, [*totals, squares, own]))

    def _outputs(self, replica: int, image_size: int, seed: tf.Tensor) -> Outputs:
        settings = self.settings
        for collection in ("losses", "regularization_losses", "update_ops"):
            self.cluster.graph.clear_collection(collection)  # Each copy fills them anew.
        statistics = layers.Statistics("update", measured=[])  # Nothing is averaged as it trains.
        if self.variables.keeps_statistics:
            statistics = layers.Statistics("moving")
        mode = Mode(True, statistics, settings.weight_decay, arithmetic(settings.precision), seed)
        with edits.explaining(settings, image_size, mode.dtype):
            outputs = self.variables.build(self.inputs[replica], mode, image_size)
        if not trains_head_only(settings):
            return outputs
        self.inputs[replica] = outputs.features  # These are stored, so the body never runs.
        self.cluster.graph.clear_collection("update_ops")
        return outputs._replace(auxiliary_logits=None)

    def _total_loss(self, replica: int, outputs: Outputs) -> tf.Tensor:
        mixes = cifar10_input.is_on("mixup") and not trains_head_only(self.settings)
        partners = self._partners[replica] if mixes else None
        targets = Targets(self.labels[replica], partners, self._share)
        # Replicas' losses and gradients are summed, so just one of them adds the weight decay.
        loss = self.objective.of(outputs, targets, self.loss) / self.cluster.num_replicas
        if replica == 0 and tf.losses.get_regularization_losses():
            loss += tf.losses.get_regularization_loss()
        return loss

    def _updates(self, loss: tf.Tensor, error: tf.Tensor) -> tuple[list[Any], Any]:
        """The ops that change variables, and the squared norms of the gradients, if known."""
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        applied = len(tf.get_collection(optimizers.APPLIED))
        updates += tf.nest.flatten(self.train_operation(self.variables.global_step, loss, error))
        self._updated, squares = (tf.get_collection(optimizers.APPLIED)[applied:] or [([], [])])[-1]
        return [update for update in updates if update is not None], squares

    # The parts of the loop. -----------------------------------------------------------------------

    @contextlib.contextmanager
    def prepared(self, flags: dict[str, Any]) -> Iterator[Run]:
        """Opens the run, and makes all ready for the steps that are left."""
        digests = functools.partial(edits.digests, self, edits.overridden(self, Train))
        with start.opened(flags, digests) as (self.start, self.cluster, run):
            self.settings, self.dataset, _, first, features = self.start
            if not self.start.is_finished:
                self.build_train_validation_graph()
                edits.check_graph(self.settings, self.lr_placeholder, self.cluster)
                self.variables.initialize(self.step_placeholder)
                outcome.announce(self.start, self.cluster, self.variables.skipping)
                if features:
                    self.dataset, self.summary_op = features, None
                work = functools.partial(schedules.work_from, self.settings)
                run.begin(first, self.dataset, work, self.cluster.graph)
            yield run

    def batches_of(self, steps: Iterable[int]) -> Iterator[Batch]:
        """Each is made during the step before it, unless it depends on that step's result."""
        return (map if self.variables.skipping else batches.prefetched)(self.batch, steps)

    def batch(self, step: int) -> Batch:
        """This worker's share of a step's batch."""
        worker, workers = self.cluster.worker, self.cluster.num_workers
        chance = batches.Step(self.settings.seed, step, worker, workers, self.variables.skipping)
        batch = self._checked_batch(chance)
        if chance.skipping:
            edits.check_choice(chance, self.dataset.train.labels, batch.labels)
        return batch._replace(choice=chance.choice)

    def _checked_batch(self, step: batches.Step) -> Batch:
        size = self.dataset.input_size
        check = functools.partial(
            edits.checked,
            shape=[self.settings.train_batch_size // step.workers, size, size, 3],
            network=self.variables.network,
            thoroughly=step.number == 0,
        )
        return self.make_batch(self.settings, self.dataset.train, step, check)

    def make_batch(
        self,
        settings: Settings,
        images: Images,
        step: batches.Step,
        check: Callable[[Any], Any] = tuple,
    ) -> Batch:
        count = settings.train_batch_size // step.workers
        step.alternate_flips = settings.augmentation == "alternating"
        with step.drawing():
            if trains_head_only(settings):
                rows = batches.rows(len(images.labels), count)
                return Batch(images.plain(rows), images.labels[rows])
            data = cifar10_input.TrainData(images, settings.padding_size, step.alternate_flips)
            batch = self.generate_augment_train_batch(data, images.labels.copy(), count)
            return cifar10_input.after_cropping(*check(batch))

    def step(self, step: int, batch: Batch) -> tuple[float, float]:
        """Runs one update. Returns the batch's loss and error from before it."""
        train_op = self.train_ops[schedules.image_size(self.settings, step)]
        results = self.cluster.run(train_op, self._feeds(step, batch))
        if self.variables.skipping and batch.choice:
            mine = np.concatenate([result.probabilities for result in results])
            self.variables.skipping.learn(batch.choice, self.cluster.concatenate(mine))
        self._squares = dict(zip(self._updated, results[0].squares.tolist(), strict=True))
        return float(results[0].loss), float(results[0].error)

    def validate(self, step: int, *, full: bool) -> Score:
        return self.variables.validate(self.dataset.validation, step, full=full)

    def summarize(self, step: int, batch: Batch) -> bytes:
        if not self.cluster.is_chief:
            return b""
        parts = [summaries.of_weights(self.variables.kernels())]
        if not trains_head_only(self.settings):
            parts.append(summaries.of_batch(batch.inputs))
        if self.summary_op is not None:
            with self.variables.unchanged():
                parts.append(self.cluster.session.run(self.summary_op, self._feeds(step, batch)))
        return b"".join(parts)

    def _rate(self, step: int) -> dict[str, float]:
        is_used = self.lr_placeholder.consumers()
        return {"learning_rate": schedules.learning_rate(self.settings, step)} if is_used else {}

    def _feeds(self, step: int, batch: Batch) -> dict[tf.Tensor, Any]:
        rate = schedules.learning_rate(self.settings, step)
        feeds: dict[tf.Tensor, Any] = {self.step_placeholder: step, self.lr_placeholder: rate}
        feeds[self._share] = batch.share
        partners = batch.labels if batch.partners is None else batch.partners
        for placeholders, values in (
            (self.inputs, batch.inputs),
            (self.labels, batch.labels),
            (self._partners, partners),
        ):
            feeds |= zip(placeholders.values(), np.split(values, len(self.inputs)), strict=True)
        return feeds


def train(**flags: Any) -> Result:
    """Trains with these flags, whatever FLAGS holds. See Result for what it returns."""
    trainer = Train()
    result = trainer.train_with(**flags)
    if trainer.start.first.next_step > trainer.settings.train_steps:
        raise UserError(f"{result.checkpoint} has had more steps than that. Give a new version.")
    if trainer.start.is_finished:
        console.note(result.lines[0])
    return result


def load(location: str | os.PathLike[str], **flags: Any) -> Model:
    """Takes what --test_ckpt_path takes, and predict's flags, such as model="my_net:MyNet"."""
    return Model(for_use("predict", {"test_ckpt_path": location, **flags}, {}))


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit status. FLAGS is left as it was."""
    return command_line.run(sys.argv[1:] if arguments is None else arguments, Train())


if __name__ == "__main__":
    sys.exit(main())
