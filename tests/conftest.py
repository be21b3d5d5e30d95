import gc
import os
import subprocess
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest
from absl.testing import flagsaver
from helpers import INCEPTION, NO_RESNET, TINY, Result, arguments, working_in
from huggingface_hub.constants import HF_HOME
from PIL import Image

import cifar10_train
from hyper_parameters import FLAGS
from trainkit import plots
from trainkit.data import cifar, shapes

CURVES = plots.curves


@pytest.fixture(scope="session", autouse=True)
def steady():
    gc.freeze()  # Or each collection would walk through all of TensorFlow.
    with mock.patch(
        "trainkit.runs.run.SECONDS_NOT_WORTH_A_SAVE", 1000
    ):  # However slow the machine.
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder and flags, and cannot start a real download of CIFAR."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.setenv("HF_HOME", HF_HOME)  # It would follow the next one.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(cifar, "MIRROR_URL", "unreachable://")
    monkeypatch.setattr(plots, "curves", lambda *arguments: b"")  # A third of a tiny run's time.
    saved = flagsaver.save_flag_values(FLAGS)
    yield
    flagsaver.restore_flag_values(saved, FLAGS)


@pytest.fixture(scope="session")
def reference():
    if "REFERENCE_DIR" not in os.environ:
        pytest.skip("REFERENCE_DIR is not set")
    path = Path(os.environ["REFERENCE_DIR"])
    assert path.is_absolute() and path.is_dir(), f"REFERENCE_DIR={path} must be an absolute folder"
    return path


@pytest.fixture
def command(capsys):
    """Runs a command line through main(), and checks its exit status."""

    def run(*words, status=0, **flags):
        capsys.readouterr()
        actual = cifar10_train.main(arguments(*words, **flags))
        result = Result(*capsys.readouterr())
        assert actual == status, result.err
        return result

    return run


@pytest.fixture
def train(command):
    """Trains a tiny ResNet on shapes, unless the flags say otherwise."""
    return lambda *words, **flags: command(*words, **TINY | flags)


@pytest.fixture
def edit_default(monkeypatch):
    """Does in this process what an edit of hyper_parameters.py does."""

    def edit(name, value):
        monkeypatch.setitem(FLAGS.declared, name, FLAGS.declared[name]._replace(default=value))
        FLAGS.set_default(name, value)

    return edit


@pytest.fixture
def toy(train, edit_default):
    """Like train, on a toy network, which every command of the test then knows."""
    edit_default("model", "toy:Toy")
    return lambda *words, **flags: train(*words, **NO_RESNET | flags)


@pytest.fixture
def real_curves(monkeypatch):
    monkeypatch.setattr(plots, "curves", CURVES)


@pytest.fixture
def during(monkeypatch):
    """Does something, once, just before the update of a step."""

    def arrange(target, action):
        step = cifar10_train.Train.step

        def disturbed(self, number, batch):
            if number == target:
                monkeypatch.setattr(cifar10_train.Train, "step", step)
                action()
            return step(self, number, batch)

        monkeypatch.setattr(cifar10_train.Train, "step", disturbed)

    return arrange


def trained_once(factory, name, flags):
    """Pytest's processes share the run. Tests must not change it."""
    base = factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"trained_{name}"
    folder.mkdir(exist_ok=True)
    drawing = mock.patch.object(plots, "curves", CURVES)
    with filelock.FileLock(folder / "lock"), working_in(folder), drawing:
        if not (folder / "done").exists():
            assert cifar10_train.main(arguments(**TINY | flags)) == 0
            (folder / "done").touch()
    return folder / "logs_a"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a run that has learnt something."""
    flags = {"train_steps": 90, "train_batch_size": 32, "report_freq": 30, "width": 16}
    return trained_once(tmp_path_factory, "resnet", flags | {"decay_step0": 72})


@pytest.fixture(scope="session")
def inception(tmp_path_factory):
    """Its training graph takes ten seconds to build, so one run serves several tests."""
    flags = {"validation_size": 10, "train_steps": 40, "init_lr": 1e-5, "weight_decay": 0}
    return trained_once(tmp_path_factory, "inception", INCEPTION | flags)


@pytest.fixture
def new_namespace():
    """Makes a network namespace, and returns the number of the process that holds it."""
    holders = []

    def make():
        script = "exec unshare -n sh -c 'ip link set lo up && echo ready && exec cat'"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        holders.append(subprocess.Popen(script, shell=True, text=True, **pipes))
        if (reply := holders[-1].stdout.readline().strip()) != "ready":
            (pytest.fail if os.environ.get("REQUIRE_NAMESPACES") else pytest.skip)(reply)
        return holders[-1].pid

    yield make
    for holder in holders:
        holder.kill()
        holder.wait()


@pytest.fixture
def namespace(new_namespace):
    return new_namespace()


@pytest.fixture
def make_photos():
    """Writes shapes of mixed sizes into one folder a class."""

    def make(root, names=("disc", "rows"), count=10, seed=0):
        images, labels = shapes.generate(10 * count, seed)
        for label, name in zip((0, 7, 5), names, strict=False):
            folder = Path(root) / name
            folder.mkdir(parents=True, exist_ok=True)
            for index, image in enumerate(images[np.flatnonzero(labels == label)]):
                Image.fromarray(image).resize((40 + index, 44)).save(folder / f"{seed}_{index}.png")
        return Path(root)

    return make
