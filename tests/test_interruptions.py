"""Whatever goes wrong around a run, its work is kept."""

import itertools
import os
import shutil
import signal
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    TINY,
    TOY,
    arguments,
    arrays_of,
    assert_same_run,
    contents_of,
    newest_step,
    run_python,
    write_cifar_pickles,
)
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from cifar10_train import Train
from trainkit import plots
from trainkit.commands import export
from trainkit.runs import run
from trainkit.runtime import tf


def kept():
    return sorted(int(path.stem.split("-")[1]) for path in Path("logs_a").glob("*.index"))


def test_each_signal_saves_even_if_it_comes_twice_and_those_saves_are_pruned(
    toy, during, real_curves
):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    for step, number in enumerate(
        [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], 1
    ):
        during(step, lambda number=number: [signal.raise_signal(number) for _ in range(2)])
        assert f"Saved after step {step}." in toy(status=128 + number).err
        assert Image.open("logs_a/curves.png").width > 500
    assert kept() == [0, 3, 4]
    toy()
    toy(version="whole")
    assert_same_run("a", "whole")


def test_under_nohup_and_with_a_closed_output_it_runs_to_its_end():
    code = """
import os, signal, sys, cifar10_train
signal.signal(signal.SIGHUP, signal.SIG_IGN)
step = cifar10_train.Train.step
def disturbed(self, number, batch):
    signal.raise_signal(signal.SIGHUP)
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    return step(self, number, batch)
cifar10_train.Train.step = disturbed
sys.exit(cifar10_train.main())
"""
    write_cifar_pickles("cifar10_data")
    assert "Final test error" in run_python(code, *arguments(**TINY | TOY | {"dataset": None})).out


@pytest.mark.parametrize(
    ("step", "saved"), [(2, 3), (5, 5)], ids=["midway", "before_the_last_score"]
)
def test_deleted_photos_cost_no_step(toy, during, make_photos, step, saved):
    flags = {"dataset": "folder", "data_dir": make_photos("photos")}
    toy(**flags, version="whole")
    during(step, lambda: os.rename("photos", "away"))
    message = toy(**flags, status=1).err
    # The next batch may have been read already.
    assert "No such file" in message and newest_step("logs_a") in (step, saved)
    os.rename("away", "photos")
    assert "Final validation error" in toy(**flags).out
    assert_same_run("a", "whole")


def test_a_failure_inside_a_step_leaves_the_weights_of_the_step_before(toy, monkeypatch):
    toy(version="whole")
    loss = Train.loss

    def failing(self, logits, labels):
        with tf.control_dependencies([tf.assert_less(self.step_placeholder, tf.cast(3, tf.int64))]):
            return tf.identity(loss(self, logits, labels))

    with monkeypatch.context() as patch, pytest.raises(tf.errors.InvalidArgumentError):
        patch.setattr(Train, "loss", failing)
        toy()
    assert kept() == [0, 2]
    toy()
    assert_same_run("a", "whole")


def test_it_saves_even_if_the_statistics_can_no_longer_be_measured(toy, during, monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    during(2, lambda: monkeypatch.setattr("trainkit.training.statistics.measure", out_of_memory))
    assert "Out of memory" in toy(status=1).err and kept() == [0, 3]


def test_a_run_of_minutes_saves_before_a_tenth_is_at_stake(toy, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_NOT_WORTH_A_SAVE", 5)
    seconds, saves, save = itertools.count(), [], run.Run.save
    monkeypatch.setattr(run, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(
        run.Run, "save", lambda self, now: saves.append(now.next_step) or save(self, now)
    )
    toy(train_steps=120, report_freq=100)
    assert saves[-1] == 120 and max(b - a for a, b in itertools.pairwise(saves)) == 10
    assert kept() == [0, 100, 110, 119]


def test_reports_that_cannot_be_written_do_not_end_the_run(toy, during, monkeypatch):
    toy(version="whole", report_freq=1)
    csv = Path("logs_a/a_error.csv")
    during(1, lambda: (csv.unlink(), csv.mkdir(), during(4, csv.rmdir)))
    monkeypatch.setattr(plots, "curves", lambda *arguments: 1 / 0)
    message = toy(report_freq=1).err
    assert message.count("Could not write a_error.csv") == message.count("write curves.png") == 1
    assert_same_run("a", "whole")


def test_the_users_own_matplotlib_settings_do_not_stop_our_pictures():
    Path("matplotlibrc").write_text("text.usetex: True")
    code = """
import os, sys, cifar10_train
for name in [name for name in sys.modules if name.startswith(("matplotlib", "mpl_toolkits"))]:
    del sys.modules[name]
os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
sys.exit(cifar10_train.main())
"""
    assert "Could not" not in run_python(code, *arguments(**TINY | TOY), root=ROOT).err
    assert Image.open("logs_a/curves.png").width > 500


@pytest.mark.parametrize(
    ("moved_to", "name_is_taken", "goes_on_in"),
    [("logs_b", False, "b"), ("logs_b", True, "b"), ("x/y", False, "a"), ("x/y", True, "a_2")],
)
def test_a_run_whose_folder_moves_loses_nothing_and_overwrites_nothing(
    toy, during, moved_to, name_is_taken, goes_on_in
):
    def move():
        os.renames("logs_a", moved_to)
        if name_is_taken:
            shutil.copytree("logs_other", "logs_a")

    toy(version="whole")
    toy(version="other", seed=1)
    during(2, move)
    assert f"goes on in logs_{goes_on_in}." in toy().err
    np.testing.assert_equal(arrays_of(f"logs_{goes_on_in}"), arrays_of("logs_whole"))
    csv = Path(f"logs_{goes_on_in}/a_error.csv")
    assert csv.read_text() == Path("logs_whole/whole_error.csv").read_text()
    if name_is_taken:
        assert sorted(contents_of("logs_a").values()) == sorted(contents_of("logs_other").values())


def test_history_is_kept_when_checkpoints_are_moved_away(toy):
    toy()
    before, csv = contents_of("logs_a"), Path("logs_a/a_error.csv").read_bytes()
    os.mkdir("away")
    for file in [*Path("logs_a").glob("model.ckpt-*"), "logs_a/checkpoint"]:
        shutil.move(file, "away")
    assert "--version=a_2" in toy(init_lr=0.5, status=1).err
    assert contents_of("logs_a").items() < before.items()

    for file in [*Path("away").glob("model.ckpt-0.*"), "away/checkpoint"]:
        shutil.move(file, "logs_a")
    assert "earlier_reports_1.zip" in toy("--is_use_ckpt", init_lr=0.5).err
    assert zipfile.ZipFile("logs_a/earlier_reports_1.zip").read("a_error.csv") == csv


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("words", [[], ["--is_use_ckpt", "--ckpt_path=logs_a/model.ckpt-4"]])
def test_a_damaged_newest_checkpoint_is_kept_and_passed_over(toy, suffix, words):
    toy(checkpoint_secs=0)
    shutil.copytree("logs_a", "logs_whole")
    os.rename("logs_whole/a_error.csv", "logs_whole/whole_error.csv")
    Path(f"logs_a/model.ckpt-5.{suffix}").write_text("damaged")
    assert (
        "before it: logs_a/model.ckpt-4"
        in toy("eval", **dict.fromkeys(TINY), test_ckpt_path="logs_a", status=1).err
    )
    message = toy(*words).err
    assert "model.ckpt-5 is damaged" in message and "from logs_a/model.ckpt-4" in message
    assert Path(f"logs_a/model.ckpt-5.{suffix}.damaged").read_text() == "damaged"
    assert_same_run("a", "whole")


def test_a_tensorboard_that_stays_open_shows_each_step_once(toy):
    toy(train_steps=6, report_freq=3)
    board = EventAccumulator("logs_a").Reload()
    toy(train_steps=9, report_freq=3)
    assert [event.step for event in board.Reload().Tensors("val_loss")] == [0, 3, 6, 9]


@pytest.mark.parametrize("kind", ["saved_model", "tflite"])
def test_an_export_neither_leaves_litter_nor_overwrites_another_writer(
    trained, command, monkeypatch, kind
):
    def writing(then):
        def write(classifier, path, quantize):
            path.mkdir() if kind == "saved_model" else path.touch()
            then()

        monkeypatch.setitem(export.FORMATS, kind, export.FORMATS[kind]._replace(write=write))
        monkeypatch.setattr(export, "_agreement", lambda *arguments: (1, 0))
        return {"test_ckpt_path": trained, "format": kind, "output": "model"}

    monkeypatch.setattr("tempfile.tempdir", ".")
    command("export", **writing(lambda: signal.raise_signal(signal.SIGTERM)), status=143)
    assert not os.listdir()
    theirs = writing(lambda: Path("model").write_text("theirs"))
    assert "exists" in command("export", **theirs, status=1).err
    assert os.listdir() == ["model"] and Path("model").read_text() == "theirs"
