"""Subclasses of Train and of Network, which need no edit of ours."""

import dataclasses
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    NO_RESNET,
    TINY,
    TOY,
    arrays_of,
    assert_same_run,
    events_of,
    keywords,
    settings_of,
    write_cifar_pickles,
)
from toy import Toy

import cifar10_input
import resnet
from cifar10_train import Train
from examples.adam import AdamTrain
from hyper_parameters import FLAGS, UserError
from trainkit.runs import tensor_files
from trainkit.runtime import tf


def fit(trainer, **flags):
    return trainer().train_with(**keywords(TINY | TOY | flags))


def first_loss(version):
    return events_of(f"logs_{version}")["train_loss"][0][1]


def first_filters(version):
    """Their histograms, from before the first update."""
    events = tf.train.summary_iterator(str(min(Path(f"logs_{version}").glob("events.*"))))
    values = [value for event in events if event.step == 0 for value in event.summary.value]
    return [value.histo for value in values if value.tag.startswith("weights/")]


class OwnLoss(Train):
    def loss(self, logits, labels):
        return tf.losses.sparse_softmax_cross_entropy(labels, logits)


class Doubled(Train):
    def loss(self, logits, labels):
        return 2 * super().loss(logits, labels)


class AsTheOriginal(Train):
    def generate_augment_train_batch(self, train_data, train_labels, train_batch_size):
        offset = np.random.choice(len(train_data) - train_batch_size, 1)[0]
        batch = train_data[offset : offset + train_batch_size, ...]
        batch = cifar10_input.random_crop_and_flip(batch, padding_size=FLAGS.padding_size)
        return cifar10_input.whitening_image(batch), train_labels[
            offset : offset + train_batch_size
        ]


@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_a_loss_is_used_and_smoothed_exactly_once(smoothing):
    for trainer in (Train, OwnLoss, Doubled):
        fit(trainer, version=trainer.__name__, label_smoothing=smoothing, weight_decay=0, init_lr=1)
    for tag in ("train_loss", "val_loss"):
        np.testing.assert_allclose(
            events_of("logs_OwnLoss")[tag], events_of("logs_Train")[tag], 1e-5
        )
    assert first_loss("Doubled") == pytest.approx(2 * first_loss("Train"))


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [(AdamTrain, {}), (AdamTrain, {"num_replicas": 2}), (AsTheOriginal, TINY | {"model": None})],
)
def test_an_override_runs_resumes_exactly_and_is_missed_if_left_out(trainer, flags):
    flags = flags | {"version": "a", "padding_size": 3, "train_steps": 3}
    fit(trainer, **flags)
    with pytest.raises(UserError, match=r"Train\.\w+ has changed"):
        fit(Train, **flags)
    fit(trainer, **flags | {"train_steps": 6})
    fit(trainer, **flags | {"train_steps": 6, "version": "whole"})
    assert_same_run("a", "whole")
    fit(Train, **flags | {"version": "usual"})
    assert first_filters("a") == first_filters("usual") != []
    assert first_loss("a") != first_loss("usual") or "only/conv/Adam" in arrays_of("logs_a")


def test_an_update_sees_the_step_and_a_rate_that_it_ignores_is_not_reported(capsys):
    class Counting(Train):
        def train_operation(self, global_step, total_loss, top1_error):
            return tf.Variable(0, dtype=tf.int64, name="total").assign_add(
                tf.train.get_or_create_global_step()
            )

    fit(Counting, train_steps=3)
    fit(Counting)
    assert arrays_of("logs_a")["total"] == sum(range(6)) and "learning_rate" not in events_of(
        "logs_a"
    )
    assert "ignores self.lr_placeholder" in capsys.readouterr().err


SCALE = 1


def scaled(value):
    return SCALE * value


def test_an_overrides_constants_and_helpers_are_remembered(monkeypatch):
    class Weighted(Train):
        def __init__(self, weight=1):
            self.weight, self.calls = weight, 0

        def loss(self, logits, labels):
            self.calls += 1
            return scaled(self.weight * super().loss(logits, labels))

    trainer = Weighted()
    assert fit(lambda: trainer).error == fit(lambda: trainer).error
    with pytest.raises(UserError, match="loss has changed"):
        fit(lambda: Weighted(2))
    monkeypatch.setitem(globals(), "SCALE", 2)
    with pytest.raises(UserError, match="loss has changed"):
        fit(Weighted)


class WithNoise(Train):
    def generate_augment_train_batch(self, *arguments):
        images, labels = super().generate_augment_train_batch(*arguments)
        return images + np.random.default_rng().normal(size=images.shape) + random.random(), labels

    def train_operation(self, global_step, total_loss, top1_error):
        noise = sum(tf.reduce_sum(v * tf.random.normal(v.shape)) for v in tf.trainable_variables())
        return super().train_operation(global_step, total_loss + 0.01 * noise, top1_error)


def test_noise_in_the_batch_and_in_the_update_resumes_exactly():
    for flags in ({"train_steps": 3}, {}, {"version": "whole"}):
        fit(WithNoise, **flags)
    assert_same_run("a", "whole")


def returning(images, labels):
    return {"generate_augment_train_batch": lambda *_: (images, labels)}


PIXELS, LABELS = np.ones((8, 32, 32, 3)), np.arange(8)


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        ({"full_validation": print}, {}, "never calls Mine.full_validation: use --is_full_val"),
        ({"generate_vali_batch": print}, {}, "override validate"),
        ({"validation_op": print}, {}, "override validate"),
        ({"placeholders": print}, {}, "build_train_validation_graph"),
        ({"loss": lambda self, logits, labels: logits[:, 0]}, {}, "one number"),
        (returning(PIXELS[:3], LABELS[:3]), {}, r"shapes are \[3, 32, 32, 3\]"),
        (returning(PIXELS, LABELS + 3), {}, "from 0 to 9"),
        (returning(PIXELS, LABELS / 2), {}, "whole labels"),
        (returning(PIXELS / 2, LABELS), {}, "look normalised"),
        ({"train_operation": AdamTrain.train_operation}, {"optimizer": "muon"}, "optimizer=muon"),
        ({"train_operation": AdamTrain.train_operation}, {"small_images": ".5:.5"}, "not share"),
    ],
)
def test_an_override_that_would_be_wrong_is_refused(methods, flags, message):
    with pytest.raises(UserError, match=message):
        fit(type("Mine", (Train,), methods), **flags)
    assert not tensor_files.in_folder(Path("logs_a"))


def test_a_batch_override_is_refused_where_no_batch_is_made(trained):
    with pytest.raises(UserError, match="would never run"):
        AsTheOriginal().train_with(recipe="finetune", init_from=trained, dataset="shapes")


def test_a_new_network_works_in_every_command_on_every_dataset(train, command, make_photos):
    own = {"model": "examples.my_net:MyNet"}
    write_cifar_pickles("cifar10_data")
    write_cifar_pickles("cifar10_data/cifar-100-python", ["train", "test"], "fine_labels", 100)
    photos = {"dataset": "folder", "data_dir": make_photos("photos"), "image_size": 21}
    for data in ({"dataset": "cifar10"}, {"dataset": "cifar100", "recipe": "fast"}, photos):
        version = data["dataset"]
        train(**own, **data, version=version, num_residual_blocks=None, calibrate=False)
        loss = command("eval", "--json", **own, version=version).json["loss"]
        assert loss == pytest.approx(events_of(f"logs_{version}")["val_loss"][-1][1], rel=1e-4)
    assert arrays_of("logs_folder")["stage2/conv"].shape == (3, 3, 8, 16)
    assert "num_residual_blocks" not in settings_of("cifar100")
    assert len(command("predict", "photos", **own, version="folder").rows) == 20
    assert "[batch, 21, 21, 3]" in command("export", **own, version="folder", output="model").out

    tuning = {"recipe": "finetune", "init_from": "logs_cifar10", "unfreeze_from": "stage2"}
    command(**own, **photos, **tuning, train_steps=2)
    before, after = arrays_of("logs_cifar10"), arrays_of("logs_test_110")
    same = [np.array_equal(before[f"stage{i}/conv"], after[f"stage{i}/conv"]) for i in range(3)]
    assert same == [True, True, False]


def test_a_checkpoint_alone_never_imports_a_module(train, command, monkeypatch):
    Path("planted.py").write_text("from toy import Toy\nopen('imported', 'w').close()")
    monkeypatch.setattr(sys, "path", list(sys.path))
    train(**NO_RESNET, model="planted:Toy")
    del sys.modules["planted"]
    Path("imported").unlink()
    for words in (
        "eval --version=a",
        "predict . --version=a",
        "export --version=a --output=model",
        "--version=a --is_use_ckpt",
        "--init_from=logs_a",
        "--is_use_ckpt --ckpt_path=logs_a",
    ):
        assert "add --model=planted:Toy" in command(*words.split(), status=1).err
    command("eval", version="a", model="toy:Toy")  # The same class, in another file.
    command("--is_use_ckpt", version="a", model="toy:Toy", train_steps=7)
    assert not Path("imported").exists()


@dataclasses.dataclass(frozen=True)
class Wider(Toy):
    width: int = 6
    sizes: tuple = (1, 2)


def test_a_fields_default_beats_the_flags_and_cannot_change_in_a_run(train, monkeypatch):
    flags = NO_RESNET | {"model": "test_subclasses:Wider"}
    assert "width=6" in train(**flags).err and settings_of("a")["width"] == 6
    assert "finished" in train(**flags).out
    monkeypatch.setattr(Wider.__init__, "__defaults__", (6, (1, 3)))
    assert "sizes=[1, 2]" in train(**flags, status=1).err


class ByBatch(Toy):
    def normalize(self, pixels):
        return pixels - tf.reduce_mean(pixels, 0)


class Noisy(Toy):
    def normalize(self, pixels):
        return tf.random.normal(tf.shape(pixels), pixels, 50)


class NineClasses(Toy):
    def head(self, features, mode):
        return resnet.output_layer(tf.reduce_mean(features, [1, 2]), 9)


class Probabilities(Toy):
    def head(self, features, mode):
        return tf.nn.softmax(super().head(features, mode))


class Forgetful(Toy):
    def body(self, images, mode):
        return super().body(images, mode) | {"last": images}


class WithKeras(Toy):
    def body(self, images, mode):
        return {"last": tf.keras.layers.BatchNormalization()(images, training=mode.training)}


class RandomInCond(Toy):
    def head(self, features, mode):
        training = tf.constant(mode.training)
        return super().head(
            tf.cond(training, lambda: tf.nn.dropout(features, 0.5), lambda: features), mode
        )


@dataclasses.dataclass(frozen=True)
class WithPath(Toy):
    table: str = "/home/anna/table.npy"


class Flat(Toy):
    def body(self, images, mode):
        return {"flat": tf.reshape(images, [-1, images.shape[1:].num_elements()])}

    def head(self, features, mode):
        tf.get_variable("w", [features.shape[1], self.num_classes])
        with tf.variable_scope(tf.get_variable_scope(), reuse=True):
            return features @ tf.get_variable("w")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("ByBatch", {}, "rest of the batch"),
        ("Noisy", {}, "depends on chance"),
        ("WithKeras", {}, "Keras layer"),
        ("RandomInCond", {}, "inside tf.cond"),
        ("WithPath", {}, "table of WithPath is a path"),
        ("NineClasses", {}, "num_classes=10"),
        ("Probabilities", {}, "without a softmax"),
        ("Forgetful", {}, "cannot learn"),
        ("Flat", {"weight_decay": 0.1}, "no weight has a regularizer"),
        ("Flat", {"precision": "bfloat16"}, "would have no effect"),
        ("Flat", {"small_images": "0.5:0.5"}, "images of 16 px"),
        ("Flat", {"width": 8}, "no such field"),
    ],
)
def test_a_network_that_would_be_wrong_is_refused(train, name, flags, message):
    assert message in train(**NO_RESNET | flags, model=f"test_subclasses:{name}", status=1).err
    assert not Path("logs_a").exists()


class Counter(Flat):
    def body(self, images, mode):
        steps = tf.Variable(0.0, trainable=False, name="steps")
        passes = tf.get_variable("moving_mean", initializer=0.0, trainable=False)
        if mode.training:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, steps.assign_add(1))
            tf.losses.add_loss(tf.constant(1000.0))
            with tf.control_dependencies([passes.assign_add(1)]):
                images = tf.identity(images)
        resnet.activation_summary(images)
        return super().body(images, mode)


def test_own_update_ops_run_and_what_a_network_ignores_is_not_claimed(train):
    message = train(**NO_RESNET, model="test_subclasses:Counter", precision="auto").err
    assert (
        arrays_of("logs_a")["steps"] == arrays_of("logs_a")["moving_mean"] == 6
        and first_loss("a") > 1000
    )
    assert "in float32" in message and "no weight decay" in message
    assert "weight_decay" not in settings_of("a")
