"""Trains a network, and runs the other commands. See `python cifar10_train.py --help`."""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import hyper_parameters
from cifar10_app import command_line, messages, restore
from cifar10_app.classifier import classify_array
from cifar10_app.evaluate import evaluate
from cifar10_app.export import export
from cifar10_app.feed import Feed
from cifar10_app.journal import Journal
from cifar10_app.models import Mode
from cifar10_app.plan import Plan, agree_on_plan
from cifar10_app.predict import predict
from hyper_parameters import UserError, resolve
from trainkit import distribute, layers, optimizers, variables
from trainkit.console import note
from trainkit.data.batches import Batch, prefetched
from trainkit.run import Run
from trainkit.runtime import compute_dtype, tf
from trainkit.signals import Stopped

AUX_LOSS_WEIGHT = 0.4


class Train:
    """Trains and tests with the values that FLAGS has at the time of each call."""

    def train(self) -> None:
        """Trains into logs_<version>/, or continues the run that is there."""
        settings = resolve()
        with distribute.Cluster(settings) as cluster, contextlib.ExitStack() as stack:
            with cluster.together():
                run = stack.enter_context(Run(settings.version)) if cluster.is_chief else None
            plan = agree_on_plan(cluster, run)
            if not plan.steps:
                messages.already_finished(plan)
                return
            self.build_train_validation_graph(plan, cluster)
            messages.announce(plan, cluster)
            feed = Feed(plan, cluster, self.vali_images, self.vali_outputs)
            with Journal(plan, cluster, run) as journal:
                self._loop(feed, journal)

    def _loop(self, feed: Feed, journal: Journal) -> None:
        """Steps, validates, reports and saves."""
        settings, steps = self.plan.settings, self.plan.steps
        for step, batch in zip(steps, prefetched(feed.batches.at, steps), strict=True):
            is_report_step = step % settings.report_freq == 0
            if is_report_step:  # Before the update, as in the original.
                score = feed.validate(step, full=settings.is_full_validation)
                activations = self.summarize(step, batch)

            loss, error = self.step(step, batch)

            journal.add_step(step, loss, error)
            if is_report_step:
                journal.report(step, score, activations)
            if step != steps[-1]:  # The last checkpoint waits for the last validation.
                journal.save_if_due(step)
        journal.finish(feed.validate(steps.stop, full=True))

    def step(self, step: int, batch: Batch) -> tuple[float, float]:
        """Runs one update. Returns the batch's loss and error from before it."""
        train_op = self.train_ops[self.plan.schedule.image_size(step)]
        loss, error = self.cluster.run(train_op, self._feeds(step, batch))[0]
        return float(loss), float(error)

    def summarize(self, step: int, batch: Batch) -> bytes:
        if self.summary_op is None:
            return b""
        return bytes(self.cluster.session.run(self.summary_op, self._feeds(step, batch)))

    def _feeds(self, step: int, batch: Batch) -> dict[tf.Tensor, Any]:
        rate = self.plan.schedule.learning_rate(step)
        feeds: dict[tf.Tensor, Any] = {self.step_placeholder: step, self.lr_placeholder: rate}
        shares = (np.split(values, len(self.inputs)) for values in batch)
        for replica, inputs, labels in zip(self.inputs, *shares, strict=True):
            feeds |= {self.inputs[replica]: inputs, self.labels[replica]: labels}
        return feeds

    def build_train_validation_graph(self, plan: Plan, cluster: distribute.Cluster) -> None:
        """Builds the step for each image size and each replica, and the network for validation."""
        self.plan, self.cluster = plan, cluster
        net, settings, strategy = plan.architecture, plan.settings, cluster.strategy
        rows = settings.train_batch_size // cluster.num_replicas
        self.step_placeholder = tf.placeholder(tf.int64, [], "step")
        self.lr_placeholder = tf.placeholder(tf.float32, [], "learning_rate")
        self.inputs = {replica: net.placeholder(rows) for replica in cluster.local_replicas}
        self.labels = {r: tf.placeholder(tf.int32, [rows], "labels") for r in self.inputs}
        self.train_ops, self.summary_op = {}, None
        freeze = variables.train_only(plan.trained_names)
        with strategy.scope(), tf.variable_scope("", custom_getter=freeze, reuse=tf.AUTO_REUSE):
            for size in plan.schedule.image_sizes():
                results = strategy.run(functools.partial(self._replica_step, size))
                self.train_ops[size] = strategy.experimental_local_results(results)
                if size == net.image_size and cluster.is_chief and not settings.trains_head_only:
                    self.summary_op = tf.summary.merge_all()
            with tf.name_scope("validation"):
                self.vali_images = net.placeholder()
                self.vali_outputs = net.build(net.prepare(self.vali_images), Mode(reuse=True))
            variables.assign_all(cluster.session, plan.state)

    def _replica_step(self, image_size: int) -> tf.Tensor:
        """One replica's part of a step. Returns the whole batch's loss and error."""
        net, settings = self.plan.architecture, self.plan.settings
        replica, replicas = distribute.replica_index(), self.cluster.num_replicas
        images, labels = self.inputs[replica], self.labels[replica]
        moving: list[tuple[tf.Variable, tf.Tensor]] = []  # Batch norm's statistics, and changes.
        mode = Mode(
            layers.Statistics("update", deferred=moving),
            training=True,
            weight_decay=settings.weight_decay,
            dtype=compute_dtype(settings.precision),
            dropout_seed=tf.stack([settings.seed * replicas + replica, self.step_placeholder]),
        )
        logits, features, aux_logits = net.build(net.prepare(images, image_size), mode)

        loss = self.loss(logits, labels, settings.label_smoothing)
        if settings.trains_head_only:
            self.inputs[replica] = features  # Feed stores these, so the body never runs.
        elif aux_logits is not None:
            loss += AUX_LOSS_WEIGHT * self.loss(aux_logits, labels, settings.label_smoothing)
        # Replicas' losses and gradients are summed, so just one of them adds the weight decay.
        loss /= replicas
        if replica == 0 and settings.weight_decay:
            loss += tf.losses.get_regularization_loss()
        error = self.top_k_error(logits, labels, 1) / replicas

        weights = tf.trainable_variables()
        gradients, changes, totals = distribute.sum_over_replicas(
            tf.gradients(loss, weights), [change / replicas for _, change in moving], [loss, error]
        )
        updates = optimizers.apply(settings.optimizer, weights, gradients, self.lr_placeholder)
        updates += map(distribute.add_to_own_copy, (statistic for statistic, _ in moving), changes)
        with tf.control_dependencies(updates):
            return tf.stack(totals)

    def test(self, test_image_array: np.ndarray) -> np.ndarray:
        """Returns the softmax probabilities of --test_ckpt_path, or of the run's newest checkpoint.

        Takes any number of whitened NHWC images. Every model also takes them raw, as uint8.
        """
        settings = resolve()
        return classify_array(restore.load_for_use(settings), test_image_array, settings)

    def loss(self, logits: tf.Tensor, labels: tf.Tensor, label_smoothing: float = 0) -> tf.Tensor:
        """The mean cross-entropy."""
        classes = logits.shape[-1]
        targets = tf.one_hot(tf.cast(labels, tf.int32), classes)
        targets = targets * (1 - label_smoothing) + label_smoothing / classes
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(targets, logits)
        return tf.reduce_mean(losses, name="cross_entropy")

    def top_k_error(self, predictions: tf.Tensor, labels: tf.Tensor, k: int) -> tf.Tensor:
        """The share of labels outside the top k. A tie or a NaN counts as wrong."""
        own = tf.gather(predictions, tf.cast(labels, tf.int32), batch_dims=1)[:, None]
        rank = tf.reduce_sum(tf.cast(~(predictions < own), tf.int32), axis=1)
        wrong = (rank > k) | tf.reduce_any(tf.is_nan(predictions), axis=1)
        return tf.reduce_mean(tf.cast(wrong, tf.float32))


def _run_command(arguments: Sequence[str]) -> None:
    command, paths = command_line.parse(arguments)
    if command == "train":
        Train().train()
    elif command == "eval":
        evaluate(resolve())
    elif command == "predict":
        predict(resolve(), paths or [hyper_parameters.test_dir])
    elif command == "export":
        export(resolve())
    else:
        print(command_line.help_text())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit status. FLAGS is left as it was."""
    try:
        with command_line.flags_restored():
            _run_command(sys.argv[1:] if arguments is None else arguments)
    except distribute.WorkerLost as error:
        note(str(error))
        os._exit(1)
    except BrokenPipeError:  # As after `predict | head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError, MemoryError, tf.errors.ResourceExhaustedError) as error:
        note(command_line.error_text(error))
        return 1
    except KeyboardInterrupt as interrupt:
        return interrupt.exit_status if isinstance(interrupt, Stopped) else 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
