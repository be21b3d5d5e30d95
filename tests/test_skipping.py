"""--skip_learnt. test_resume.py shows that the fast recipe, which uses it, resumes exactly."""

import numpy as np
import pytest
from helpers import TINY, arrays_of

from cifar10_train import Train
from hyper_parameters import UserError
from trainkit.data import batches
from trainkit.data.skipping import Skipping
from trainkit.runtime import tf
from trainkit.training import cluster

SHAPES = TINY | {"dataset": "shapes", "train_size": 48, "train_batch_size": 8, "skip_learnt": 0.5}


def rows_of(step, skipping, size=40, count=4, worker=0, workers=1):
    with batches.Step(0, step, worker, workers, skipping).drawing():
        return batches.rows(size, count)


def test_hard_images_come_more_often_and_learnt_ones_still_come():
    skipping, turns = Skipping(0.5, 40, {}), np.zeros(40, int)
    for step in range(200):  # Each image is offered 40 times.
        with (chance := batches.Step(0, step, skipping=skipping)).drawing():
            rows = batches.rows(40, 4)
        turns[rows] += 1
        skipping.learn(chance.choice, np.where(rows < 10, 0.1, 0.9))
    assert turns[:10].min() >= 36
    assert turns[10:].min() >= 8 and turns[10:].max() <= 20


def test_workers_share_the_images_that_one_would_take():
    skipping = Skipping(0.5, 40, {})
    skipping.confidence[:] = np.random.default_rng(0).random(40)
    halves = [rows_of(3, skipping, 40, 2, worker, 2) for worker in (0, 1)]
    assert np.concatenate(halves).tolist() == rows_of(3, skipping).tolist()


def test_a_small_set_is_not_offered_twice_in_a_step():
    assert len(set(rows_of(0, Skipping(0.9, 6, {}), size=6))) == 4


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_image_keeps_the_probability_that_its_label_got(replicas):
    class Watched(Train):
        def generate_augment_train_batch(self, *arguments):
            batch = super().generate_augment_train_batch(*arguments)
            self.rows = batches.rows(48, 8)
            return batch

        def _replica_step(self, image_size):
            result = super()._replica_step(image_size)
            labels = self.labels[cluster.replica_index()]
            return result._replace(probabilities=(tf.cast(labels, tf.float32) + 1) / 100)

    trainer = Watched()
    trainer.train_with(**SHAPES | {"train_steps": 1, "num_replicas": replicas})
    expected = np.zeros(48)
    expected[trainer.rows] = (trainer.dataset.train.labels[trainer.rows] + 1) / 100
    np.testing.assert_allclose(arrays_of("logs_a")["skip_learnt/confidence"], expected, rtol=1e-6)


def test_the_probabilities_are_those_of_the_loss():
    trainer = Train()
    with trainer.prepared(SHAPES | {"weight_decay": 0}):
        loss, _ = trainer.step(0, trainer.batch(0))
        confidence = trainer.variables.skipping.confidence
    assert -np.log(confidence[confidence > 0]).mean() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("pick", [lambda: np.arange(8), lambda: np.sort(batches.rows(48, 8))])
def test_a_subclass_that_picks_or_reorders_its_images_is_refused(pick):
    class Own(Train):
        def generate_augment_train_batch(self, data, labels, count):
            return data[rows := pick()][:, 2:-2, 2:-2], labels[rows]

    with pytest.raises(UserError, match="Add --skip_learnt=0"):
        Own().train_with(**SHAPES)


def test_what_was_learnt_of_other_images_is_forgotten(command):
    command(**SHAPES | {"train_steps": 5, "validation_size": 300})
    command("--is_use_ckpt", version="a", validation_size=0, train_steps=6)
    assert np.count_nonzero(arrays_of("logs_a")["skip_learnt/confidence"]) == 8


def test_it_is_refused_if_one_batch_holds_every_image(command):
    assert "one batch holds all" in command(**SHAPES | {"train_size": 8}, status=1).err


@pytest.mark.parametrize("flags", [{"augment": "mixup"}, {"random_labels": 0.5}])
def test_it_is_refused_where_a_low_probability_means_something_else(train, flags):
    assert "does not mean a hard image" in train(**flags, skip_learnt=0.5, status=1).err
