import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FAST,
    TINY,
    TOY,
    TWO_HEADS,
    arrays_of,
    as_the_original_saves,
    assert_same_run,
    contents_of,
    events_of,
    finished,
    newest_step,
    save_plainly,
    start,
    wait_for_checkpoint,
    write_cifar_pickles,
)


def test_an_extended_run_equals_an_uninterrupted_one(toy):
    toy(version="whole", train_steps=12, decay_step0=6)
    for steps in (5, 8, 12):
        result = toy(version="split", train_steps=steps, decay_step0=6)
    assert "Continuing from logs_split/model.ckpt-7" in result.err
    assert_same_run("whole", "split")


@pytest.mark.parametrize("flags", [FAST, TWO_HEADS], ids=["fast", "two_heads"])
def test_ctrl_c_saves_and_the_same_command_ends_bit_identical(train, during, flags):
    flags = flags | {"validation_size": 20}
    train(version="whole", **flags)
    during(2, lambda: signal.raise_signal(signal.SIGINT))
    train(version="split", **flags, status=130)
    assert newest_step("logs_split") == 2
    train(version="split", **flags)
    assert_same_run("whole", "split")


def test_signals_and_kills_lose_nothing_and_a_live_run_is_locked(train):
    write_cifar_pickles("cifar10_data")
    flags = TOY | {"dataset": None, "train_steps": 60, "checkpoint_secs": 0, "report_freq": 3}
    train(version="whole", **flags | {"checkpoint_secs": 600})
    moments = random.Random(0)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        process = start(**TINY | flags)
        wait_for_checkpoint(process, "logs_a", newest_step("logs_a") + 3)
        process.send_signal(signal.SIGSTOP)  # Or a quick machine could finish meanwhile.
        assert "Another process" in train(**flags, status=1).err
        process.send_signal(signal.SIGCONT)
        time.sleep(moments.uniform(0, 0.1))
        process.send_signal(number)
        finished(process, 143 if number == signal.SIGTERM else -9)
    train(**flags | {"checkpoint_secs": 600})
    assert_same_run("whole", "a")


def test_steps_after_the_last_checkpoint_are_not_shown_twice(toy):
    toy(version="whole", train_steps=10)
    toy(train_steps=10)
    os.remove("logs_a/model.ckpt-9.index")  # As after a kill between the two files of a save.
    events = next(Path("logs_a").glob("events.*"))
    os.truncate(events, events.stat().st_size - 7)
    assert "model.ckpt-0" in toy(train_steps=10).err
    assert_same_run("whole", "a")


def test_a_failed_write_keeps_the_last_checkpoint(toy):
    toy(version="whole", train_steps=8)
    toy(train_steps=6)
    process = start(how={"file_limit": 3000}, **TINY | TOY | {"train_steps": 8})
    assert "Could not write logs_a/model.ckpt-7" in finished(process, 1).err
    assert newest_step("logs_a") == 5
    toy(train_steps=8)
    assert_same_run("whole", "a")


def test_only_timed_checkpoints_are_pruned(toy, monkeypatch):
    monkeypatch.setattr("trainkit.runs.run.MILESTONE_STEPS", 4)
    toy(train_steps=3, checkpoint_secs=0)
    for file in Path("logs_a").glob("model.ckpt-1.*"):
        shutil.copy(file, file.with_name(file.name.replace("model", "mine")))
    toy(train_steps=11, checkpoint_secs=0)
    kept = {path.stem for path in Path("logs_a").glob("*.index")}
    assert kept == {"mine.ckpt-1", *(f"model.ckpt-{step}" for step in (0, 2, 4, 7, 8, 9, 10))}


def test_a_finished_or_differing_run_is_left_alone(train, edit_default):
    train()
    before = contents_of("logs_a")
    assert "--train_steps" in train().out
    message = train(init_lr=0.2, train_steps=9, status=1).err
    assert "init_lr was 0.1 and is now 0.2" in message and "--version=a_2" in message
    for words in ([], ["--is_use_ckpt"]):
        assert "num_residual_blocks=1" in train(*words, num_residual_blocks=2, status=1).err
    edit_default("weight_decay", 0.1)
    assert "weight_decay was" in train(train_steps=9, status=1).err
    assert contents_of("logs_a") == before


def test_is_use_ckpt_repeats_the_first_flags_and_applies_changes(toy, command, edit_default):
    toy(version="whole", seed=7, train_steps=9)
    toy(seed=7)
    command("--is_use_ckpt", version="a", train_steps=9)
    assert_same_run("whole", "a")
    edit_default("weight_decay", 0.1)
    message = command("--is_use_ckpt", version="a", train_steps=13, init_lr=0.5).err
    assert "init_lr was 0.1 and is now 0.5" in message and "weight_decay was" in message
    assert events_of("logs_a")["learning_rate"][-1] == (13, 0.5)


def test_an_older_checkpoint_continues_only_under_a_new_version(toy, command):
    toy()
    before, older = contents_of("logs_a"), "logs_a/model.ckpt-0.index"
    assert "--version=a_2" in command("--is_use_ckpt", version="a", ckpt_path=older, status=1).err
    command("--is_use_ckpt", version="b", ckpt_path=older)
    np.testing.assert_equal(arrays_of("logs_a"), arrays_of("logs_b"))
    again = command("--is_use_ckpt", version="b", ckpt_path=older, train_steps=8)
    assert "Continuing from logs_b/model.ckpt-5" in again.err
    assert contents_of("logs_a") == before


@pytest.mark.parametrize(
    "flags",
    [{"schedule": "linear"}, {"small_images": ".5:.5"}, {"train_steps": None, "epochs": 0.005}],
)
def test_a_schedule_that_depends_on_the_length_cannot_be_extended(toy, flags):
    toy(**flags)
    assert "--init_from" in toy(**flags).out
    for longer in ({"train_steps": 9, "epochs": None}, {"train_steps": None, "epochs": 1}):
        for words in ([], ["--is_use_ckpt"]):
            assert "--init_from" in toy(*words, **flags | longer, status=1).err


@pytest.mark.parametrize("name", ["mon été 猫", "run[1]*"])
def test_a_moved_run_continues(toy, command, name):
    toy(version="whole", train_steps=9)
    toy()
    os.rename("logs_a", f"logs_{name}")
    toy(version=name, train_steps=9)
    scores = [command("eval", "--json", version=version).json for version in (name, "whole")]
    assert scores[0]["loss"] == scores[1]["loss"] and scores[0]["step"] == 8
    assert Path(f"logs_{name}/{name}_error.csv").read_text().count("\n") == 5


def test_the_originals_checkpoint_continues_with_its_momentum_and_step(train):
    write_cifar_pickles("cifar10_data")
    flags = {"dataset": None, "width": None, "train_steps": 8}
    train(version="whole", **flags)
    train(version="start", **flags | {"train_steps": 6})
    save_plainly(as_the_original_saves("logs_start"), "logs_old/model.ckpt-5")
    before = contents_of("logs_old")
    flags["num_residual_blocks"] = None
    assert "--version=old_2" in train("--is_use_ckpt", version="old", **flags, status=1).err
    train("--is_use_ckpt", ckpt_path="logs_old", **flags)
    np.testing.assert_equal(as_the_original_saves("logs_a"), as_the_original_saves("logs_whole"))
    assert contents_of("logs_old") == before


def test_a_real_v1_checkpoint_continues(reference, command):
    result = command(
        "--is_use_ckpt",
        ckpt_path=reference / "checkpoints/resnet8_v1_format",
        data_dir=reference / "cifar10",
        train_steps=202,
        report_freq=100,
    )
    assert "ResNet-8" in result.err and newest_step("logs_test_110") == 201
    step, error = events_of("logs_test_110")["val_top1_error"][0]
    assert step == 200 and error < 0.7
