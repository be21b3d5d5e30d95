"""Each test edits a copy of the project as a user would, and runs it in processes of their own."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from forking import Process
from helpers import (
    ROOT,
    TINY,
    TOY,
    arguments,
    arrays_of,
    assert_same_run,
    code_blocks,
    description_of,
    events_of,
    finished,
    keywords,
    run_python,
    settings_of,
    write_cifar_pickles,
)

SMALL = TINY | {"dataset": None}  # A hundred random images stand in for CIFAR-10.
RETURN = "    return residual + shortcut\n"


class Project:
    def edit(self, file, old, new):
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new, 1))

    def add_recipes(self, **recipes):
        entries = "".join(f"    {name!r}: {recipe},\n" for name, recipe in recipes.items())
        self.edit("hyper_parameters.py", '    "classic": {},\n', f'    "classic": {{}},\n{entries}')

    def run(self, *words, script="cifar10_train.py", status=0, **flags):
        return finished(Process(script, arguments(*words, **flags), "."), status)

    def train(self, *words, **flags):
        return self.run(*words, **SMALL | flags)

    def loss(self, **flags):
        return self.run("eval", "--json", **{"version": "a"} | flags).json["loss"]

    def assert_resumes_exactly(self, **flags):
        self.train(**flags, train_steps=3)
        self.train(**flags)
        self.train(**flags, version="whole")
        assert_same_run("a", "whole")


@pytest.fixture
def project(tmp_path):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    for folder in ("trainkit", "examples"):
        shutil.copytree(ROOT / folder, folder)
    write_cifar_pickles("cifar10_data")
    return Project()


def test_a_recipe_cannot_ask_for_what_does_not_exist(project):
    refusals = {
        '{"schedule": "wave"}': "one of steps, linear, hold_linear, cosine, but it is 'wave'",
        '{"augmentation": "none"}': "augmentation must be one of random, alternating",
        '{"learning_rate": 1}': "no flag --learning_rate, but the recipe r2 sets it",
        '{"init_lr": -1}': "In the recipe r3, init_lr must be above 0",
        '{"epochs": 1, "train_steps": 1}': "give one of the two",
        '{"tta": True}': "tta is for eval",
        '{"on_photos": {"width": "wide"}}': "width cannot be 'wide'",
    }
    project.add_recipes(**{f"r{index}": recipe for index, recipe in enumerate(refusals)})
    for index, message in enumerate(refusals.values()):
        assert message in project.run(recipe=f"r{index}", status=1).err
    project.edit("hyper_parameters.py", "flag(0.1, ", "flag(-1, ")
    assert "the default init_lr must be above 0" in project.run(status=1).err
    assert not list(Path().glob("logs_*"))


def test_a_new_schedule_is_one_function_and_its_needs_are_found(project):
    wave = '"wave": lambda s, step: s.init_lr * math.cos(step / s.train_steps), '
    project.edit("trainkit/training/schedules.py", '"steps": ', wave + '"steps": ')
    project.train(**TOY, schedule="wave")
    assert events_of("logs_a")["learning_rate"][1] == (4, pytest.approx(0.1 * np.cos(4 / 6)))
    assert "decay_step0" not in settings_of("a")
    assert "cannot change" in project.train(**TOY, schedule="wave", train_steps=9, status=1).err


def test_a_renamed_finetune_freezes_the_body_and_runs_its_own_epochs_on_photos(
    project, trained, make_photos
):
    project.edit("hyper_parameters.py", '"finetune": {', '"tune": {')
    project.edit("hyper_parameters.py", '"epochs": 20', '"epochs": 6')
    project.run(recipe="tune", init_from=trained, dataset="folder", data_dir=make_photos("photos"))
    before, after = arrays_of(trained), arrays_of("logs_test_110")
    body = description_of(trained)["weights"].keys() & after.keys()
    assert body and all(np.array_equal(before[name], after[name]) for name in body)
    assert after["Variable"] == 6 * 16 / 32


def test_decay_steps_that_are_set_with_the_epochs_stay_where_they_are(project):
    project.add_recipes(mine={"epochs": 0.8, "decay_step0": 2, "decay_step1": 3})
    for old, new in [
        ("epochs: float = flag(0,", 0.8),
        ("flag(40000,", 4),
        ("flag(60000,", 8),
        ("flag(128,", 8),
    ]:
        project.edit("hyper_parameters.py", old, re.sub(r"\d+,", f"{new},", old))
    for version, flags, drops in [
        ("defaults", {}, [5, 9]),
        ("recipe", {"recipe": "mine"}, [3, 4]),
        ("halved", {"epochs": 0.4}, [3, 5]),
    ]:
        project.train(**TOY, **flags, version=version, train_steps=None, report_freq=1)
        rates = [rate for _, rate in events_of(f"logs_{version}")["learning_rate"]]
        assert list(np.flatnonzero(np.diff(rates)) + 1) == drops


def test_a_flag_of_one_line_is_a_setting_like_the_others(project):
    project.train(version="older")
    project.edit(
        "hyper_parameters.py", "    seed:", '    gain: float = flag(1, "Scales.")\n    seed:'
    )
    project.edit("resnet.py", RETURN, "    return FLAGS.gain * residual + shortcut\n")
    assert "--gain=1" in project.run("--help").out
    run_python(f"import cifar10_train as c; c.train(**{keywords(SMALL)}, gain=3)", root=".")
    assert settings_of("a")["gain"] == description_of("logs_a")["settings"]["gain"] == 3
    assert events_of("logs_a")["train_loss"][0] != events_of("logs_older")["train_loss"][0]
    assert project.loss() == pytest.approx(events_of("logs_a")["val_loss"][-1][1], rel=1e-5)
    assert "with --gain=3.0" in project.train(version="b", init_from="logs_a", status=1).err
    assert "gain was 3.0 and is now 1.0" in project.train(status=1).err
    assert "gain was 1 and is now 2.0" in project.train(version="older", gain=2, status=1).err


def test_plain_variables_and_scalars_start_learn_resume_and_evaluate(project):
    more = """
    mix = tf.get_variable("mix", [1, 1, output_channel, output_channel])
    gain = tf.get_variable("gain", [], initializer=tf.ones_initializer())
    bias = tf.Variable(tf.truncated_normal([output_channel]))
    scale = tf.Variable(np.random.rand() + 1)
    residual = gain * scale * tf.nn.conv2d(residual, mix, 1, "SAME") + bias
    """
    project.edit("resnet.py", RETURN, more + RETURN.lstrip())
    project.edit("resnet.py", "import dataclasses", "import dataclasses, numpy as np")
    project.assert_resumes_exactly()
    first, last = arrays_of("logs_a/model.ckpt-0"), arrays_of("logs_a")
    assert 0.8 < abs(first["conv3_0/mix"]).max() / np.sqrt(6 / 32) < 1.1
    assert first["conv3_0/Variable"].std() > 0.3
    for name in ("mix", "gain", "Variable", "Variable_1"):
        assert (first[f"conv3_0/{name}"] != last[f"conv3_0/{name}"]).any()
    assert project.loss() == pytest.approx(events_of("logs_a")["val_loss"][-1][1], rel=1e-5)
    assert "--precision=float32" in project.train(version="b", precision="bfloat16", status=1).err


def test_dropout_and_noise_are_reproducible_and_stay_out_of_evaluation(project):
    project.train(version="before")
    noisy = """
    residual = tf.nn.dropout(residual, rate=0.5)
    if current_mode().training:
        residual += tf.random.normal(tf.shape(residual), stddev=0.1)
    """
    project.edit("resnet.py", RETURN, noisy + RETURN.lstrip())
    project.assert_resumes_exactly()
    before = events_of("logs_before")
    assert events_of("logs_a")["train_loss"][0] != before["train_loss"][0]
    assert project.loss(version="before") == pytest.approx(before["val_loss"][-1][1], rel=1e-5)


def test_an_added_layer_inherits_the_mode_and_needs_a_scope_of_its_own(project):
    layer = "residual = bn_relu_conv_layer(residual, [3, 3, output_channel, output_channel], 1)\n"
    project.edit("resnet.py", layer, f"{layer}        {layer}")
    assert "conv1_0/conv2_in_block/beta is taken" in project.train(status=1).err
    project.edit("resnet.py", f"{layer}    ", f'{layer}    with tf.variable_scope("third"):\n    ')
    project.train()
    assert project.loss(test_batch_size=2) == pytest.approx(project.loss(), rel=1e-5)
    assert arrays_of("logs_a")["conv1_0/third/moving_mean"].any()


def test_a_network_without_batch_norm_is_not_taken_for_the_originals(project):
    project.edit("resnet.py", "batch_normalization_layer(x, x.shape[-1])", "x")
    shutil.rmtree("cifar10_data")
    flags = {"dataset": "shapes", "validation_size": 10, "data_dir": None}
    project.train(**flags, train_steps=3)
    assert "statistics" not in project.train(**flags).err + project.run("eval", version="a").err
    assert not Path("cifar10_data").exists()


def test_a_changed_network_is_refused_by_every_command(project):
    project.train()
    project.edit("resnet.py", RETURN, "    return residual\n")
    for refused in (
        project.train(status=1),
        project.train("--is_use_ckpt", train_steps=9, status=1),
        project.train(version="b", init_from="logs_a", status=1),
        project.run("eval", "--batch_statistics", version="a", status=1),
        project.run("export", version="a", output="model", status=1),
        project.run("predict", ".", test_ckpt_path="pretrained:cifar10", status=1),
    ):
        assert "network has changed" in refused.err and "undo the edit" in refused.err
        assert not refused.out
    assert "Final test error" in project.train(version="plain").out


SHOW_BATCHES = """
import numpy as np
from cifar10_train import Train
class Showing(Train):
    def step(self, step, batch):
        np.save(self.settings.version, batch.inputs)
        return super().step(step, batch)
Showing().train()
"""


def test_what_cifar10_input_shows_is_what_every_recipe_trains_on(project, make_photos):
    project.train(**TOY, version="before")
    subprocess.run(["git", "apply", "examples/brightness.diff"], check=True)
    project.edit("cifar10_input.py", "[i] += np.random", "[i, 0, 0] = 300 + 0 * np.random")
    project.edit("cifar10_input.py", "np.flip(image, axis) if", "image - 1000 if")
    Path("show.py").write_text(SHOW_BATCHES)
    project.assert_resumes_exactly(**TOY, script="show.py")
    project.train(script="show.py", version="fast", recipe="fast", small_images="")
    project.train(
        **TOY, script="show.py", version="own", augment="flip", data_dir=make_photos("photos")
    )
    for name in ("a", "fast", "own"):
        images = np.load(f"{name}.npy").reshape(8, -1)
        assert (images == 300).any(axis=1).all() and 0 < (images < 0).any(axis=1).sum() < 8
    assert (
        "augmentation in cifar10_input.py has"
        in project.train(**TOY, version="before", status=1).err
    )


def test_a_generator_of_ones_own_is_refused_and_a_path_flag_stays_private(project):
    project.edit(
        "hyper_parameters.py", "    seed:", '    teacher: str = flag("", "A run.")\n    seed:'
    )
    project.train(**TOY, teacher="/home/anna/run")
    assert "anna" not in str(description_of("logs_a")) and settings_of("a")["teacher"]
    project.edit(
        "cifar10_input.py", "IMG_WIDTH = 32", "IMG_WIDTH, OWN = 32, np.random.default_rng(0)"
    )
    project.edit("cifar10_input.py", "batches.coin(axis)", "OWN.integers(2)")
    assert "two results for one step" in project.train(version="b", status=1).err


def test_edited_whitening_reaches_training_arrays_and_exports(project):
    project.edit("cifar10_input.py", "    return centred / tf", "    return images / 99 # tf")
    project.train()
    project.run("export", version="a", output="model")
    run_python(
        """
from cifar10_train import *
FLAGS.version, pixels = "a", np.random.randint(256, size=(3, 32, 32, 3), dtype=np.uint8)
np.testing.assert_allclose(whitening_image(pixels), pixels / 99, rtol=1e-5)
serve = tf.saved_model.load_v2("model").signatures["serving_default"]
np.testing.assert_allclose(serve(images=pixels)["probabilities"], Train().test(pixels), atol=1e-5)
""",
        root=".",
    )


def test_a_script_takes_our_flags_on_first_use_and_leaves_its_own(project):
    Path("mine.py").write_text("""
import sys
from cifar10_train import *
from hyper_parameters import *
print("imported", file=sys.stderr)
FLAGS.seed = 5
print(FLAGS.version, train_dir, inference.__name__)
Train().train()
""")
    own = ["-f", "kernel.json", "--format=csv", "--top_k=all", "--initlr=3", "photo.jpg"]
    result = project.train(
        *own, "--seed=1", "--init_lr", "0.02", "--is_full_validation", script="mine.py"
    )
    assert result.out.startswith("a logs_a/ inference\n")
    assert result.err.startswith("imported\nFrom the command line: ")
    assert "--init_lr=0.02" in result.err and "--seed" not in result.err
    assert "kernel.json --initlr=3 photo.jpg. If you meant --init_lr" in result.err
    settings = settings_of("a")
    assert (settings["seed"], settings["init_lr"], settings["is_full_validation"]) == (
        5,
        0.02,
        True,
    )


def test_the_page_shows_the_examples_and_its_commands_run(project):
    files = [path.read_text() for path in (ROOT / "examples").glob("*.*")]
    examples = re.sub(r"^\+", "", "\n".join(files), flags=re.MULTILINE)
    assert all(block in examples for block in code_blocks("changing.md", "python"))
    for line in "".join(code_blocks("changing.md", "sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "git":
            subprocess.run([program, *words], check=True)
            continue
        script, *words = (
            [words[1].replace(".", "/") + ".py", *words[2:]] if "-m" in words else words
        )
        small = {"version": None, "num_residual_blocks": None if "my_net" in line else 1}
        result = project.run(*words, script=script, **SMALL | small if words[0][0] == "-" else {})
        assert re.search("Final test error|top-1 error|Wrote mine", result.out)
    assert "conv1_0/excite/fc_weights" in arrays_of("logs_se")
    assert "conv0/conv/Adam" in arrays_of("logs_adam") and settings_of("paper")["padding_size"] == 4
    assert settings_of("bright")["brightness"] == 30
