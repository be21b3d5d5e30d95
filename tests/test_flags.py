import os
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

import resnet
from cifar10_train import Train
from hyper_parameters import FLAGS, RECIPES, UserError
from trainkit.settings import in_steps, resolve
from trainkit.training import memory, schedules


def test_defaults_are_the_originals():
    expected = {
        "version": "test_110", "report_freq": 391, "train_ema_decay": 0.95, "train_steps": 80000,
        "is_full_validation": False, "train_batch_size": 128, "validation_batch_size": 250,
        "test_batch_size": 125, "init_lr": 0.1, "lr_decay_factor": 0.1, "decay_step0": 40000,
        "decay_step1": 60000, "num_residual_blocks": 5, "weight_decay": 0.0002, "padding_size": 2,
        "is_use_ckpt": False, "ckpt_path": "", "test_ckpt_path": "",
    }  # fmt: skip
    assert {name: getattr(resolve({}), name) for name in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train_batch_size=0", "--train_batch_size must be"),
        ("--init_lr=nan", "--init_lr must be"),
        ("--padding_size=-1", "--padding_size must be"),
        ("--report_freq=1.5", "--report_freq"),
        ("--version=../x", "--version must be"),
        ("--dataset=mnist", "--dataset"),
        ("--train_step=5", "Did you mean --train_steps?"),
        ("--is_use_ckpt False", "--is_use_ckpt=False"),
        ("--is_use_ckpt", "finds no checkpoint"),
        ("--ckpt_path=x", "--is_use_ckpt"),
        ("--test_ckpt_path=x", "--test_ckpt_path is for eval, predict, export"),
        ("eval --ckpt_path=x", "use --test_ckpt_path"),
        ("eval --num_residual_blocks=3", "is for train"),
        ("eval", "logs_test_110 holds no checkpoint"),
        ("evaluate", "no command evaluate"),
        ("train cat.jpg", "Unexpected argument cat.jpg"),
        ("--epochs=2 --train_steps=5", "give one of the two"),
        ("--depth_multiplier=0.5", "Inception's"),
        ("--model=inception_v3 --num_residual_blocks=3", "ResNet's"),
        ("--model=inception_v3 --image_size=64", "107 to 330"),
        ("--model=inception_v3 --recipe=fast", "has the variants slim, torchvision"),
        ("--dataset=folder --image_size=30", "multiple of 4"),
        ("--small_images=0.5:0.25", "images of 8 px. The least is 16"),
        ("--recipe=fast --decay_step0=5", "no decay steps"),
        ("--width=16384", "Lower --width"),
        ("--width=2147483646", "--width must be"),
        ("--train_batch_size=2147483647", "Lower --train_batch_size"),
        ("--dataset=folder --image_size=8192", "Lower --image_size"),
        ("--num_residual_blocks=1000000", "Lower --num_residual_blocks"),
        ("--model=inception_v3 --depth_multiplier=999", "Lower --depth_multiplier"),
        ("--model=inception_v3 --depth_multiplier=1e300", "--depth_multiplier must be"),
        ("--epochs=1e308", "--epochs must be"),
        ("--dataset=shapes --num_residual_blocks=1 --epochs=1e20", "The most is"),
        ("--weight_decay=1e300", "--weight_decay must be"),
        ("--freeze_body", "Give --init_from"),
        ("--block=dense", "must be one of preact, postact"),
        ("--recipe=fast --block=postact", "LeanResNet has its own"),
        ("--model=inception_v3 --block=wide", "ResNet's"),
        ("--optimizer=muon --momentum=0.5", "Muon has its own"),
        ("--augment=crop,rotate", "a list from crop, flip"),
        ("--augment=flip --padding_size=4", "no crop"),
        ("--dataset=shapes --train_size=6001", "--train_size must be between 10"),
        ("compare", "needs runs"),
        ("compare logs_none", "no checkpoint at logs_none"),
        ("inspect cat.jpg", "into --output"),
        ("inspect --test_ckpt_path=pretrained:cifar10 --width=8", "for an untrained network"),
        ("--width=7", "--width even"),
        ("--small_images=24", "pairs of fractions"),
        ("--model=vgg", "module:Class"),
        ("--model=my_net.py:MyNet", "write my_net:MyNet"),
        ("--model=absent:Net", "No module named 'absent'"),
        ("--model=os:path", "no subclass of Network"),
        ("--unfreeze_from=Mixed_7b", "--recipe=finetune"),
        ("--init_from=pretrained:mnist", "pretrained:imagenet"),
        ("--dataset=shapes --validation_size=6000", "leaves none"),
    ],
)
def test_bad_command_lines_are_refused_by_name_and_leave_nothing(command, arguments, message):
    result = command(*arguments.split(), status=1)
    assert message in result.err
    assert not result.out and not os.listdir()


def test_help_lists_our_flags_only_and_a_commands_help_only_its_own(command):
    text = command("--help").out
    assert all(f"--{name}=" in text for name in FLAGS)
    assert "predict [PATH...]" in text and "Examples" in text and "logtostderr" not in text
    flags = {line.split("=")[0] for line in command("eval", "--help").out.split("\n  --")[1:]}
    assert flags == {
        *(
            "version",
            "dataset",
            "data_dir",
            "model",
            "image_size",
            "test_ckpt_path",
            "test_batch_size",
        ),
        *("json", "batch_statistics", "tta", "output", "split"),
    }


@pytest.mark.parametrize("words", ["--help", "eval --help", "--train_step=5", "--init_lr=-1"])
def test_help_and_mistakes_are_answered_without_the_slow_imports(words):
    command = [sys.executable, "-X", "importtime", ROOT / "cifar10_train.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == ("help" not in words) and "absl" in imported
    assert not imported & {"tensorflow", "matplotlib", "huggingface_hub", "requests"}


def test_resnet_1202_fits_in_16_gb_and_ulimit_counts():
    settings = resolve({"num_residual_blocks": 200})
    assert 10e9 < memory.needed(settings, resnet.ResNet(200), 1) < 16e9
    code = """
import resource, sys, psutil, cifar10_train
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 4 * 10**9,) * 2)
sys.exit(cifar10_train.main())
"""
    message = run_python(code, "--dataset=shapes", "--train_batch_size=2000", status=1).err
    assert "Lower --train_batch_size" in message


def test_flags_beat_the_recipe_even_when_they_equal_the_default():
    recipes = resolve({"recipe": "fast"})
    assert recipes.num_residual_blocks == 1 and "num_residual_blocks" in recipes.from_tables
    given = resolve({"recipe": "fast", "num_residual_blocks": 5})
    assert given.num_residual_blocks == 5 and "num_residual_blocks" not in given.from_tables


def test_a_value_assigned_in_a_script_is_checked():
    FLAGS.train_steps = "many"
    with pytest.raises(UserError, match="--train_steps cannot be 'many'"):
        Train().train()


def test_the_rate_drops_after_each_decay_step():
    settings = resolve({"lr_decay_factor": 0.5})
    rates = [schedules.learning_rate(settings, step) for step in (0, 40000, 40001, 60000, 60001)]
    assert rates == [0.1, 0.1, 0.05, 0.05, 0.025]


PAPER = {"epochs": 164, "decay_step0": 32000, "decay_step1": 48000}


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ({}, {"epochs": 2, "train_batch_size": 100}, (1000, 500, 750)),
        ({}, {"epochs": 2, "train_batch_size": 100, "decay_step0": 7}, (1000, 7, 750)),
        ({}, {"train_steps": 1000}, (1000, 40000, 60000)),
        ({}, PAPER, (64063, 32000, 48000)),
        ({"epochs": 128}, {}, (50000, 25000, 37500)),
        ({"epochs": 128}, {"epochs": 64}, (25000, 12500, 18750)),
        ({"epochs": 128}, {"decay_step0": 40000}, (50000, 40000, 37500)),
        (PAPER, {}, (64063, 32000, 48000)),
        (PAPER, {"epochs": 82}, (32032, 16000, 24000)),
        (PAPER, {"epochs": 82, "train_batch_size": 64}, (64063, 32000, 48000)),
        (PAPER, {"train_steps": 70000}, (70000, 32000, 48000)),
        ({"train_steps": 50000}, {"epochs": 64}, (25000, 20000, 30000)),
        ({"train_steps": 50000}, {"dataset": "folder"}, (50000, 40000, 60000)),
    ],
)
def test_decay_steps_move_only_with_epochs_that_are_set_later(monkeypatch, recipe, flags, expected):
    monkeypatch.setitem(RECIPES, "mine", recipe)
    settings = resolve({"recipe": "mine", **flags})
    settings = in_steps(settings, 50000, settings.train_batch_size)
    assert (settings.train_steps, settings.decay_step0, settings.decay_step1) == expected


def test_the_fast_schedule_holds_then_falls_and_starts_on_small_images():
    settings = resolve({"recipe": "fast", "train_steps": 100, "init_lr": 0.2})
    rates = [schedules.learning_rate(settings, step) for step in (0, 30, 65, 100)]
    assert rates == pytest.approx([0.2, 0.2, 0.1, 0])
    sizes = [schedules.image_size(settings, step) for step in range(100)]
    assert sizes == [24] * 75 + [32] * 25
    work = sum((size / 32) ** 2 for size in sizes[10:])
    assert schedules.work_from(settings, 10) == pytest.approx(work)


def test_a_frozen_body_has_no_small_images():
    settings = resolve({"recipe": "fast", "init_from": "logs_a", "freeze_body": True})
    assert schedules.image_sizes(settings) == [32]
