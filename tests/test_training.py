import csv
import fcntl
import gc
import os
import struct
import termios
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FAST,
    TINY,
    TOY,
    TWO_HEADS,
    arrays_of,
    assert_same_run,
    events_of,
    finished,
    keywords,
    settings_of,
    start,
    write_cifar_pickles,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cifar10_input
import cifar10_train
from cifar10_train import Train
from hyper_parameters import FLAGS, UserError
from trainkit import console, metrics, runtime, tables
from trainkit.data import shapes
from trainkit.runtime import tf
from trainkit.training import optimizers
from trainkit.training.objective import Objective


def curve(folder):
    with next(Path(folder).glob("*_error.csv")).open() as file:
        return list(csv.reader(file))


def test_a_short_run_learns_and_leaves_the_originals_outputs(trained):
    header, *rows = curve(trained)
    assert header == ["", "step", "train_error", "validation_error"]
    assert [row[:2] for row in rows] == [["0", "0"], ["1", "30"], ["2", "60"], ["3", "90"]]
    assert float(rows[0][3]) > 0.7 and float(rows[-1][3]) < 0.4
    assert tf.train.latest_checkpoint(str(trained)) == str(trained / "model.ckpt-89")
    assert Image.open(trained / "curves.png").width > 500


def test_tensorboard_finds_every_tag(trained):
    events = EventAccumulator(str(trained)).Reload()
    four = ["train_loss", "train_top1_error", "val_loss", "val_top1_error"]
    layers = ["conv0/Relu", "conv1_0/add", "conv2_0/add", "conv3_0/add"]
    scopes = ["conv0", *(f"conv{stage}_0/conv{i}_in_block" for stage in (1, 2, 3) for i in (1, 2))]
    assert set(events.Tags()["histograms"]) == {
        *(f"{name}/activations" for name in layers),
        *(f"weights/{scope}/conv" for scope in scopes),
        "weights/fc/fc_weights",
    }
    assert events.Images("training_batch")[0].width == 8 * 32
    assert set(events.Tags()["scalars"]) == {
        *four,
        *(f"{name}_avg" for name in four),
        *(f"{name}/sparsity" for name in layers),
        *(f"gradient_norm/{scope}" for scope in [*scopes, "fc"]),
        *("train_loss_mean", "train_top1_error_mean", "val_top1_error_steady"),
        "learning_rate",
        "full_validation_error",
    }
    assert events.Graph().node
    rates = [event.value for event in events.Scalars("learning_rate")]
    assert rates == pytest.approx([0.1, 0.1, 0.1, 0.01])


def test_it_says_what_it_trains_and_how_it_ended(train):
    result = train(num_residual_blocks=5, width=16, train_steps=1, validation_size=10)
    assert "ResNet-32, 464,154 parameters" in result.err and "synthetic" in result.err
    assert "\r" not in result.err
    assert "validation error" in result.out and "logs_a/model.ckpt-0" in result.out
    assert "tensorboard --logdir logs_a" in result.out


def test_the_seed_alone_decides_a_run(toy):
    toy(version="a")
    toy(version="b")
    assert_same_run("a", "b")
    toy(version="reports", report_freq=1, is_full_validation=True)
    toy(version="other", seed=1)
    weights = {name: arrays_of(f"logs_{name}")["only/conv"] for name in ("a", "reports", "other")}
    assert (weights["a"] == weights["reports"]).all() and (weights["a"] != weights["other"]).all()


def test_averages_decay_by_train_ema_decay(toy):
    toy(report_freq=1, train_ema_decay=0.1, train_steps=3)
    events = events_of("logs_a")
    a, b, c = (value for _, value in events["train_loss"][:3])
    assert events["train_loss_avg"][2][1] == pytest.approx(0.01 * a + 0.09 * b + 0.9 * c)


def test_extreme_sizes_are_legal(train):
    train(padding_size=0, train_batch_size=1, validation_batch_size=10000)
    assert [row[1] for row in curve("logs_a")[1:]] == ["0", "4", "6"]


def test_full_validation_scores_each_image_once(toy, command):
    toy(is_full_validation=True, validation_batch_size=333)
    events, scores = events_of("logs_a"), command("eval", "--json", version="a").json
    assert [step for step, _ in events["full_validation_error"]] == [0, 4, 6]
    assert events["val_loss"][-1][1] == pytest.approx(scores["loss"], rel=1e-5)


@pytest.mark.parametrize("augment", ["crop,flip", "cutout,mixup"])
def test_every_checkpoint_has_its_weights_statistics_on_the_images_as_trained_but_unblended(
    train, monkeypatch, augment
):
    fed, update = [], Train.step

    def recorded(self, step, batch):
        own, neighbours = batch.share, batch.inputs[np.arange(30) ^ 1]
        assert (own < 1) == ("mixup" in augment)
        fed.append((own * batch.inputs - (1 - own) * neighbours) / (2 * own - 1))
        return update(self, step, batch)

    monkeypatch.setattr(Train, "step", recorded)
    write_cifar_pickles("cifar10_data")  # 100 images.
    flags = {"dataset": "cifar10", "train_steps": 4, "checkpoint_secs": 0, "init_lr": 1}
    train(**TOY, **flags, train_batch_size=30, augment=augment)
    patches = (np.concatenate(fed)[:100] / 127.5 - 1).reshape(-1, 8, 4, 8, 4, 3)
    for step in (0, 2, 3):
        stored = arrays_of(f"logs_a/model.ckpt-{step}")
        responses = np.einsum("nyixjc,ijco->nyxo", patches, stored["only/conv"]).reshape(-1, 6)
        np.testing.assert_allclose(stored["only/moving_mean"], responses.mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(stored["only/moving_variance"], responses.var(axis=0), rtol=2e-3)


def test_a_short_run_at_a_high_rate_scores_as_with_batch_statistics(train, command):
    train(width=8, train_steps=60, train_batch_size=32, report_freq=59, is_full_validation=True)
    by_batch = command("eval", "--json", "--batch_statistics", version="a").json["top1_error"]
    assert by_batch < 0.7
    assert events_of("logs_a")["val_top1_error"][-1][1] == pytest.approx(by_batch, abs=0.025)


def test_held_out_images_are_called_validation_and_eval_keeps_the_test_set(toy, command):
    result = toy(validation_size=500)
    assert "5,500 training and 500 validation" in result.err and "validation error" in result.out
    scores = command("eval", "--json", version="a").json
    assert (scores["split"], scores["images"]) == ("test", 1000)


def test_divergence_stops_the_run_and_keeps_good_checkpoints(train):
    assert "diverged" in train(init_lr=1e6, train_steps=50, checkpoint_secs=0, status=1).err
    assert all(np.isfinite(array).all() for array in arrays_of("logs_a").values())


def test_ties_and_nans_are_never_correct():
    nan = np.nan
    scores = np.float32([[3, 1, 2], [1, 1, 0], [nan, 0, 0], [5, nan, 0], [2, 3, 1], [0, 0, 0]])
    labels = np.zeros(6, int)
    for k, wrong in [(1, [0, 1, 1, 1, 1, 1]), (2, [0, 0, 1, 1, 0, 1])]:
        assert list(metrics.verdicts(scores, labels)["rank"] > k) == wrong
        assert float(Train().top_k_error(scores, labels, k)) == pytest.approx(np.mean(wrong))


def test_loss_is_the_mean_cross_entropy():
    logits = np.log(np.float32([[0.5, 0.5], [0.9, 0.1]]))
    assert float(Train().loss(logits, [0, 1])) == pytest.approx(-np.log(0.05) / 2)
    smoothed = -(np.log(0.5) + 0.9 * np.log(0.1) + 0.1 * np.log(0.9)) / 2
    trainer = Train()
    trainer.objective = Objective(smoothing=0.2)
    assert float(trainer.loss(logits, [0, 1])) == pytest.approx(smoothed)


def test_train_test_takes_any_number_of_whitened_images(trained):
    FLAGS.test_ckpt_path = str(trained)
    images, labels = shapes.generate(130, seed=5)
    whitened = cifar10_input.whitening_image(images)
    probabilities = Train().test(whitened)
    assert (probabilities.argmax(axis=1) == labels).mean() > 0.6
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(Train().test(images[:1]), probabilities[:1], atol=1e-4)
    assert Train().test(whitened[:0]).shape == (0, 10)


def test_train_test_takes_pixels_in_any_form_and_refuses_other_scales(trained):
    FLAGS.test_ckpt_path, FLAGS.model, FLAGS.image_size = str(trained), "inception_v3", 139
    images = shapes.generate(20, seed=5)[0]
    expected = Train().test(images)
    for same in (
        images.astype(np.float32),
        images.astype(int),
        images.tolist(),
        list(images * 1.0),
    ):
        np.testing.assert_allclose(Train().test(same), expected, atol=1e-5)
    standardised = (images - images.mean()) / images.std()
    for unclear in (
        images / 255,
        images / 240,
        [images[0], *images / 255],
        images / 127.5 - 1,
        standardised,
        images * 257.0,
        images * np.nan,
    ):
        with pytest.raises(UserError, match="neither pixels"):
            Train().test(unclear)


def test_the_fast_network_leaves_no_graph_behind(train):
    def graphs():
        gc.collect()
        return sum(type(thing) is tf.Graph for thing in gc.get_objects())

    train(**FAST, train_steps=1, small_images="")
    before, FLAGS.version = graphs(), "a"
    Train().test(np.zeros((1, 32, 32, 3), np.uint8))
    train(**FAST, train_steps=1, small_images="", version="b")
    assert graphs() == before


def test_deterministic_ops_can_be_asked_for():
    how = {"env": {"TF_DETERMINISTIC_OPS": "1"}}
    finished(start(how=how, **TINY | TWO_HEADS))
    finished(start("eval", how=how, version="a", model="toy:TwoHeads"))


def test_muon_follows_the_gradients_singular_vectors():
    random = np.random.default_rng(0)
    start, gradient = random.normal(size=(2, 3, 3, 4, 5)).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        weights = tf.get_variable("w", initializer=start)
        update = optimizers.apply("muon", [weights], [tf.constant(gradient)], tf.constant(0.1), 0.9)
        session.run(tf.global_variables_initializer())
        session.run(update)
        step = (start * np.sqrt(5) / np.linalg.norm(start) - session.run(weights)) / 0.1
    u, s, v = np.linalg.svd(gradient.reshape(36, 5) / np.linalg.norm(gradient), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    np.testing.assert_allclose(step.reshape(36, 5), u * s @ v, atol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_the_fast_recipe_learns(train, command, precision):
    flags = FAST | {"precision": precision, "width": 16, "train_batch_size": 32, "report_freq": 500}
    assert "optimizer=muon" in train(**flags, train_steps=None, epochs=0.6).err
    assert {array.dtype.name for array in arrays_of("logs_a").values() if array.ndim > 2} == {
        "float32"
    }
    assert command("eval", "--json", version="a").json["top1_error"] < 0.3
    FLAGS.version = "a"
    with pytest.raises(UserError, match="not trained on whitened"):
        Train().test(cifar10_input.whitening_image(shapes.generate(2, 0)[0]))


@pytest.mark.parametrize(
    ("features", "gpus", "chosen"),
    [("avx2", 0, "float32"), ("avx512_bf16", 0, "bfloat16"), ("amx_bf16", 1, "float32")],
)
def test_auto_is_bfloat16_only_on_a_cpu_that_has_it(train, monkeypatch, features, gpus, chosen):
    Path("cpuinfo").write_text(f"flags : sse {features} fma")
    monkeypatch.setattr(runtime, "CPU_INFO", Path("cpuinfo"))
    monkeypatch.setattr(runtime, "gpu_count", lambda: gpus)
    assert f"in {chosen}," in train(**TOY, precision="auto").err
    train(**TOY, version="named", precision=chosen)
    assert_same_run("a", "named")
    Path("cpuinfo").write_text("flags : sse")
    message = train(**TOY, precision="auto", train_steps=7).err
    assert ("chooses float32 here, but the run so far was in bf" in message) == (
        chosen != "float32"
    )


def test_train_returns_its_result_and_leaves_flags_alone(capsys, command):
    FLAGS.init_lr, FLAGS.version = 5.0, "other"
    before = FLAGS.flag_values_dict()
    results = [
        cifar10_train.train(**keywords(TINY | TOY) | {"version": f"v{seed}", "seed": seed})
        for seed in (*np.arange(2), 1)
    ]
    assert FLAGS.flag_values_dict() == before and not capsys.readouterr().out
    assert settings_of("v0")["init_lr"] == 0.1 and results[0].history != results[1].history
    for result in results[1:]:  # The last one found its run finished.
        scores = command("eval", "--json", model="toy:Toy", test_ckpt_path=result.checkpoint).json
        assert (result.checkpoint, result.error) == ("logs_v1/model.ckpt-5", scores["top1_error"])
        np.testing.assert_allclose(result.history, np.float64(curve("logs_v1")[1:])[:, 1:])
    with pytest.raises(UserError, match="more steps"):
        cifar10_train.train(**keywords(TINY | TOY) | {"version": "v0", "train_steps": 2})
    with pytest.raises(UserError, match="Did you mean --init_lr"):
        cifar10_train.train(initlr=1)


def test_bfloat16_stays_close_to_float32(toy):
    toy(version="full", train_steps=1)
    toy(version="half", train_steps=1, precision="bfloat16")
    full, half = (events_of(f"logs_{name}")["train_loss"][0][1] for name in ("full", "half"))
    assert full != half and half == pytest.approx(full, rel=0.02)


def test_another_programs_run_is_never_touched(train):
    os.mkdir("logs_a")
    Path("logs_a/a_error.csv").write_text("theirs")
    assert "--version=a_2" in train(status=1).err
    assert os.listdir("logs_a") == ["a_error.csv"]


def test_a_terminal_gets_lines_that_fit_it(monkeypatch):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))
    with open(theirs, "w") as terminal, open(ours) as screen, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        console.note("validation " * 5 + "--a-flag")
        lines = [screen.readline().split() for _ in range(2)]
    assert lines == [["validation"] * 3, ["validation"] * 2 + ["--a-flag"]]


def test_on_a_terminal_sentences_are_wrapped_and_rows_are_not(monkeypatch):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))
    with open(theirs, "w") as terminal, open(ours) as screen, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", terminal)
        console.show(["validation " * 4 + "ends.", "a long name " * 4 + ".jpg,cat,0.5"])
        assert [len(screen.readline().split()) for _ in range(3)] == [3, 2, 13]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (80, ["group      error  remark", "a network  8.00%  needs --train-more"]),
        (30, ["  error", "a network: needs --train-more", "  8.00%"]),
        (24, ["  error", "a network: needs", "    --train-more", "  8.00%"]),
    ],
)
def test_a_table_too_wide_for_the_terminal_puts_text_above_numbers(monkeypatch, columns, expected):
    monkeypatch.setattr(tables, "terminal_width", lambda stream: columns)
    row = ["a network", "8.00%", "needs --train-more"]
    assert list(tables.aligned(["group", "error", "remark"], [row])) == expected
