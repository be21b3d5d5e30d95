"""Optimisers, schedules, augmentations and subsets, each against a computation of its own."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, TOY, arrays_of, assert_same_run, events_of, keywords, settings_of

import cifar10_input
from cifar10_train import Train
from hyper_parameters import FLAGS
from trainkit import metrics
from trainkit.data import batches, sources
from trainkit.data.batches import Step
from trainkit.data.dataset import InMemory, Seen
from trainkit.runtime import tf
from trainkit.settings import in_steps, resolve
from trainkit.training import optimizers, schedules

EVERYTHING = {
    "augment": "crop,flip,cutout,mixup",
    "schedule": "cosine",
    "warmup_steps": 2,
    "momentum": 0.8,
}
EVERYTHING |= {"label_smoothing": 0.1, "train_size": 30, "random_labels": 0.5}


@pytest.mark.parametrize("rule", ["momentum", "nesterov", "adam"])
def test_update_rules_follow_their_formulas(rule):
    expected, *gradients = np.random.default_rng(0).normal(size=(5, 7))
    with tf.Graph().as_default(), tf.Session() as session:
        weights, given = (
            tf.get_variable("w", initializer=np.float32(expected)),
            tf.placeholder(tf.float32, [7]),
        )
        update = optimizers.apply(rule, [weights], [given], tf.constant(0.1), 0.7)
        session.run(tf.global_variables_initializer())
        velocity = square = 0
        for count, gradient in enumerate(gradients, 1):
            session.run(update, {given: gradient})
            velocity, square = 0.7 * velocity + gradient, 0.999 * square + 0.001 * gradient**2
            adam = 0.3 * velocity / (1 - 0.7**count) / np.sqrt(square / (1 - 0.999**count))
            expected -= (
                0.1
                * {"momentum": velocity, "nesterov": gradient + 0.7 * velocity, "adam": adam}[rule]
            )
            np.testing.assert_allclose(session.run(weights), expected, atol=1e-4)


def rates(steps, **flags):
    settings = resolve(flags)
    settings = in_steps(settings, 50_000, settings.train_batch_size)
    return [schedules.learning_rate(settings, step) for step in steps]


def test_schedules_and_warm_up():
    assert rates([0, 20, 30, 60], schedule="cosine", train_steps=60) == pytest.approx(
        [0.1, 0.075, 0.05, 0]
    )
    assert rates([0, 9, 10], schedule="linear", train_steps=100, warmup_steps=10) == pytest.approx(
        [0.01, 0.0091, 0.09]
    )
    steps = [399, 400, 32000, 32001, 48001]
    assert rates(steps, recipe="he2015", warmup_steps=400) == pytest.approx(
        [0.01, 0.1, 0.1, 0.01, 0.001]
    )
    assert rates([3125, 3126, 4687, 4688], recipe="he2015", epochs=16) == pytest.approx(
        [0.1, 0.01, 0.01, 0.001]
    )
    assert rates([0], optimizer="adam") == rates([0], optimizer="adam", recipe="he2015") == [0.001]


def batch_of(augment, step=0, worker=0, workers=1):
    """Image i is the ramp 100 i + (0 to 63), and has the label i."""
    pixels = np.arange(8)[:, None, None, None] * 100 + np.arange(64).reshape(8, 8, 1).repeat(3, 2)
    settings = resolve({"augment": augment, "train_batch_size": 8})
    with FLAGS.showing(vars(settings)):
        batch = Train().make_batch(
            settings, InMemory(pixels, np.arange(8)), Step(0, step, worker, workers)
        )
    return batch, pixels[batch.labels]


def test_none_leaves_images_alone_and_flip_only_mirrors():
    np.testing.assert_equal(batch_of("none")[0].inputs, batch_of("none")[1])
    batch, plain = batch_of("flip")
    mirrored = (batch.inputs == plain[:, :, ::-1]).all(axis=(1, 2, 3))
    assert 0 < mirrored.sum() < 8 and (batch.inputs[~mirrored] == plain[~mirrored]).all()


def test_cutout_paints_a_square_around_any_pixel():
    squares = set()
    for step in range(60):
        batch, plain = batch_of("cutout", step)
        for image, before in zip(batch.inputs, plain, strict=True):
            rows, columns = np.nonzero((image != before)[..., 0])
            box = rows.min(), rows.max() + 1, columns.min(), columns.max() + 1
            assert (image[box[0] : box[1], box[2] : box[3]] == before.mean()).all()
            squares.add(box)
    spans = [(max(centre - 2, 0), min(centre + 2, 8)) for centre in range(8)]
    assert squares == {(*rows, *columns) for rows in spans for columns in spans}


def test_mixup_blends_images_by_the_share_that_it_reports():
    shares = []
    for step in range(200):
        batch, plain = batch_of("mixup", step)
        other = plain + 100 * (batch.partners - batch.labels)[:, None, None, None]
        np.testing.assert_allclose(
            batch.inputs, batch.share * plain + (1 - batch.share) * other, atol=1e-3
        )
        assert (batch.partners != batch.labels).all()
        shares.append(batch.share)
    np.testing.assert_allclose(np.quantile(shares, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.04)


def test_workers_share_out_the_same_batch():
    halves = [batch_of(EVERYTHING["augment"], 3, worker, 2)[0].inputs for worker in (0, 1)]
    np.testing.assert_equal(np.concatenate(halves), batch_of(EVERYTHING["augment"], 3)[0].inputs)


def test_the_loss_blends_the_labels_and_gradient_norms_are_the_updates():
    class Watched(Train):
        def loss(self, logits, labels):
            self.logits = logits
            return super().loss(logits, labels)

    trainer, flags = Watched(), keywords(TINY | TOY) | {"weight_decay": 0, "momentum": 0}
    flags |= {"augment": "mixup", "label_smoothing": 0.2, "train_steps": 1}
    with trainer.prepared(flags):
        batch, before = trainer.batch(0), trainer.start.first.weights
        logits = trainer.cluster.session.run(trainer.logits, trainer._feeds(0, batch))
    trainer.train_with(**flags | {"version": "b"})
    mixed = batch.share * np.eye(10)[batch.labels] + (1 - batch.share) * np.eye(10)[batch.partners]
    loss = -((0.8 * mixed + 0.02) * metrics.log_softmax(logits)).sum(axis=1).mean()
    events, after = events_of("logs_b"), arrays_of("logs_b")
    assert events["train_loss"][0][1] == pytest.approx(loss, rel=1e-5)
    change = np.concatenate(
        [(after[k] - before[k]).ravel() for k in ("head/weights", "head/biases")]
    )
    assert events["gradient_norm/head"] == [
        (0, pytest.approx(np.linalg.norm(change) / 0.1, rel=1e-3))
    ]


@pytest.mark.parametrize("optimizer", ["nesterov", "adam"])
def test_all_ingredients_are_recorded_checked_and_exact_across_a_resume(toy, during, optimizer):
    flags = EVERYTHING | {"optimizer": optimizer}
    toy(**flags, version="whole")
    assert settings_of("whole").items() >= flags.items()

    def interrupt():
        raise KeyboardInterrupt

    during(3, interrupt)
    toy(**flags, status=130)
    for name in flags:
        assert f"{name} was" in toy(**flags | {name: None}, status=1).err or name == "optimizer"
    toy(**flags)
    assert_same_run("whole", "a")


def training_part(**flags):
    return sources.load(resolve({"dataset": "shapes", **flags}), Seen()).train


def test_a_subset_is_stratified_nested_and_the_same_for_every_seed():
    small, other_seed, large = (
        training_part(train_size=n, seed=s) for n, s in [(50, 0), (50, 1), (205, 0)]
    )
    assert np.bincount(small.labels).tolist() == [5] * 10 and set(np.bincount(large.labels)) == {
        20,
        21,
    }
    np.testing.assert_equal(small.values, other_seed.values)
    assert {x.tobytes() for x in small.values} < {x.tobytes() for x in large.values}


def test_random_labels_touch_their_share_of_the_training_labels_alone():
    true, first, again = (
        training_part(),
        training_part(random_labels=0.4),
        training_part(random_labels=0.4),
    )
    assert np.mean(first.labels != true.labels) == pytest.approx(0.4 * 0.9, abs=0.01)
    np.testing.assert_equal(first.labels, again.labels)
    np.testing.assert_equal(true.labels, np.arange(6000) % 10)


def test_an_epoch_is_one_pass_over_the_subset(toy, make_photos):
    toy(dataset=None, data_dir=make_photos("photos"), train_size=8, train_steps=None, epochs=3)
    assert settings_of("a")["train_steps"] == 3


def test_curves_hold_the_means_since_the_last_report(toy, command):
    toy(
        version="every",
        report_freq=1,
        train_steps=11,
        train_batch_size=500,
        validation_batch_size=20,
    )
    toy(report_freq=4, train_steps=11, train_batch_size=500, validation_batch_size=20)
    curve = json.loads(Path("logs_a/history.json").read_text())["curve"]
    for tag, key in (("train_loss", "train_loss"), ("train_top1_error", "train_error")):
        each = [value for _, value in events_of("logs_every")[tag]]
        means = [np.mean(each[start:stop]) for start, stop in ((0, 1), (1, 5), (5, 9), (9, 11))]
        assert [point[key] for point in curve] == pytest.approx(means)
        assert [value for _, value in events_of("logs_a")[f"{tag}_mean"]] == pytest.approx(means)
    assert any(point["error"] * 20 % 1 > 1e-6 for point in curve[:3])  # It rests on 80 images.


def test_errors_come_with_their_count_and_interval(toy, command, make_photos):
    assert metrics.interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998.
    assert metrics.interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    summary = toy(dataset=None, data_dir=make_photos("photos")).out
    table, scores = command("eval", version="a").out, command("eval", "--json", version="a").json
    counted = f"{scores['top1_wrong']} of 4 wrong, 95% interval {scores['top1_interval'][0]:.2%} to"
    assert (
        counted in summary and counted in table and "top-5" not in table and "top5_error" in scores
    )
    assert command("eval", "--json", version="a", split="train").json["images"] == 16
    assert "no test part" in command("eval", version="a", split="test", status=1).err


def test_the_functions_work_on_their_own():
    images = np.float32(np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3)))
    before = images.copy()
    with batches.Step(0, 0).drawing():
        assert cifar10_input.mixup(images, np.arange(3)).partners.tolist() == [1, 0, 2]
    assert 64 * 3 <= (cifar10_input.cutout(images[0]) != images[0]).sum() <= 256 * 3
    np.testing.assert_equal(images, before)
