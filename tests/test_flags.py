import os
import shutil

import pytest
from helpers import ROOT, run_python

from hyper_parameters import FLAGS, USAGE, UserError, resolve
from trainkit.schedule import Schedule


def test_defaults_are_the_originals():
    expected = {
        "version": "test_110", "report_freq": 391, "train_ema_decay": 0.95, "train_steps": 80000,
        "is_full_validation": False, "train_batch_size": 128, "validation_batch_size": 250,
        "test_batch_size": 125, "init_lr": 0.1, "lr_decay_factor": 0.1, "decay_step0": 40000,
        "decay_step1": 60000, "num_residual_blocks": 5, "weight_decay": 0.0002, "padding_size": 2,
        "is_use_ckpt": False, "ckpt_path": "", "test_ckpt_path": "",
    }  # fmt: skip
    assert {name: getattr(resolve(), name) for name in expected} == expected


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
        ("--model=inception_v3 --recipe=fast", "trains the ResNet"),
        ("--dataset=folder --image_size=30", "multiple of 4"),
        ("--recipe=fast --decay_step0=5", "linearly"),
        ("--unfreeze_from=Mixed_7b", "--recipe=finetune"),
        ("--init_from=pretrained:mnist", "pretrained:imagenet"),
        ("--dataset=shapes --validation_size=6000", "leaves none"),
    ],
)
def test_bad_command_lines_are_refused_by_name_and_leave_nothing(command, arguments, message):
    result = command(*arguments.split(), status=1)
    assert message in result.err
    assert not result.out and not os.listdir()


def test_help_lists_our_flags_only(command):
    text = command("--help").out
    assert all(f"--{name}=" in text for name in USAGE)
    assert "predict [PATH...]" in text and "Examples" in text and "logtostderr" not in text


def test_flags_beat_the_recipe_even_when_they_equal_the_default():
    FLAGS.recipe = "fast"
    assert resolve().num_residual_blocks == resolve().overrides["num_residual_blocks"] == 1
    FLAGS.num_residual_blocks = 5
    assert resolve().num_residual_blocks == 5
    assert "num_residual_blocks" not in resolve().overrides


def test_a_value_assigned_in_a_script_is_checked():
    FLAGS.train_steps = "many"
    with pytest.raises(UserError, match="--train_steps cannot be 'many'"):
        resolve()


def test_an_edited_default_takes_effect(tmp_path):
    edited = shutil.copy(ROOT / "hyper_parameters.py", tmp_path)
    text = (tmp_path / edited).read_text()
    (tmp_path / edited).write_text(text.replace('"init_lr", 0.1,', '"init_lr", 1,'))
    code = "import hyper_parameters as h; print(h.resolve().init_lr)"
    assert run_python(code, tmp_path).out == "1.0\n"


def test_the_rate_drops_after_each_decay_step():
    FLAGS.lr_decay_factor = 0.5
    schedule = Schedule(resolve(), 50000)
    rates = [schedule.learning_rate(step) for step in (0, 40000, 40001, 60000, 60001)]
    assert rates == [0.1, 0.1, 0.05, 0.05, 0.025]


def test_epochs_scale_the_schedule():
    FLAGS.epochs, FLAGS.train_batch_size = 2, 100
    schedule = Schedule(resolve(), 50000)
    assert schedule.steps == 1000
    rates = [schedule.learning_rate(step) for step in (500, 501, 750, 751)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001])


def test_the_fast_schedule_falls_linearly_and_starts_on_small_images():
    FLAGS.recipe, FLAGS.train_steps, FLAGS.init_lr = "fast", 100, 0.2
    schedule = Schedule(resolve(), 50000)
    assert [schedule.learning_rate(step) for step in (0, 75, 100)] == [0.2, 0.05, 0]
    sizes = [schedule.image_size(step) for step in range(100)]
    assert sizes == sorted(sizes) and sizes[0] < 32 == sizes[-1]
    assert schedule.work_from(10) == pytest.approx(sum((size / 32) ** 2 for size in sizes[10:]))
