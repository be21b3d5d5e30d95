"""Each test gives its workers a network namespace of their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from forking import Process
from helpers import (
    FAST,
    ROOT,
    TINY,
    TOY,
    TWO_HEADS,
    arguments,
    arrays_of,
    assert_same_run,
    code_blocks,
    description_of,
    events_of,
    finished,
    in_file_order,
    newest_step,
    ops_without_a_gpu_kernel,
    wait_for_checkpoint,
    write_cifar_pickles,
)

from cifar10_train import Train
from trainkit.runtime import tf

# Runs a worker, and then saves its own copy of the variables.
DUMPING = """
import sys, numpy, cifar10_train as c
loop = c.Train._loop
def dumping(self, *arguments):
    last, score = loop(self, *arguments)
    numpy.savez("variables.npz", **last.weights, **last.state)
    return last, score
c.Train._loop = dumping
sys.exit(c.main())
"""


@pytest.fixture
def worker(namespace):
    processes = []
    for folder in (
        "cifar10_data",
        "other/cifar10_data",
    ):  # Far quicker to read than shapes to draw.
        write_cifar_pickles(folder)

    def launch(index, script=ROOT / "cifar10_train.py", **flags):
        cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        folder = Path("other" if index else ".")  # Workers share no disk.
        words = arguments(**TINY | TOY | {"dataset": None} | flags)
        processes.append(Process(script, words, ROOT, folder, {"TF_CONFIG": config}, namespace))
        return processes[-1]

    yield launch
    for process in processes:
        process.wait(0)


def finish(*processes, status=0):
    return [finished(process, status).err for process in processes]


def assert_close(first, second):
    first, second = arrays_of(first), arrays_of(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-5, err_msg=name)


def test_two_replicas_on_equal_halves_match_one_on_a_half(train, monkeypatch):
    # They come round every four steps, so both runs measure their statistics on the same images.
    four = in_file_order(lambda step, count: np.resize(np.arange(4) + 4 * (step % 4), count))
    monkeypatch.setattr(Train, "generate_augment_train_batch", four)
    for version, replicas in (("one", 1), ("two", 2)):
        train(
            **TOY,
            version=version,
            train_batch_size=4 * replicas,
            weight_decay=0.1,
            num_replicas=replicas,
        )
    assert_close("logs_one", "logs_two")
    assert events_of("logs_one").keys() == events_of("logs_two").keys()


@pytest.mark.parametrize("flags", [{}, FAST, TWO_HEADS], ids=["classic", "fast", "two_heads"])
def test_local_replicas_stay_equal_and_every_op_has_a_gpu_kernel(train, monkeypatch, flags):
    loop, trainers, copies = Train._loop, [], []

    def recording(self, *arguments):
        last = loop(self, *arguments)
        trainers.append(self)
        everything = self.cluster.graph.get_collection("variables")
        copies.extend(self.cluster.session.run([variable.values for variable in everything]))
        return last

    monkeypatch.setattr(Train, "_loop", recording)
    train(**flags, num_replicas=2, train_steps=2, validation_size=10)
    assert copies and all(np.array_equal(first, second) for first, second in copies)
    if not tf.test.is_built_with_cuda():
        pytest.skip("the replicas are equal, but this build lists no GPU kernels")
    [trainer] = trainers
    steps = tf.nest.flatten(trainer.train_ops)
    assert ops_without_a_gpu_kernel([*steps, trainer.variables.outputs.logits]) == set()
    if flags is not TWO_HEADS:  # Summaries are not part of a step, and do run on the CPU.
        assert "HistogramSummary" in ops_without_a_gpu_kernel([trainer.summary_op])


def test_replicas_finetune_a_head(trained, command, make_photos):
    flags = {"recipe": "finetune", "init_from": trained, "dataset": "folder", "train_steps": 5}
    for replicas in (1, 2):
        command(**flags, data_dir=make_photos("photos"), version=replicas, num_replicas=replicas)
    assert_close("logs_1", "logs_2")


def test_workers_share_the_features_and_the_temperature(worker, toy, make_photos):
    toy(version="body")
    flags = {"recipe": "finetune", "init_from": Path("logs_body").absolute(), "dataset": "folder"}
    flags |= {"data_dir": make_photos("photos").absolute(), "train_steps": 5, "cache_gb": 0}
    toy(**flags, version="alone")
    finish(*(worker(index, **flags) for index in (0, 1)))
    assert_close("logs_a", "logs_alone")
    ours, alone = (description_of(run)["temperature"] for run in ("logs_a", "logs_alone"))
    assert 1 != ours == pytest.approx(alone, rel=1e-4)


def test_bad_topologies_are_refused(train, monkeypatch):
    assert "--train_batch_size=8" in train(num_replicas=3, status=1).err
    assert "between 1 and 1024" in train(num_replicas=10**9, status=1).err
    for config in ("{", '{"cluster": {"worker": ["a:1", "b:1"]}}', "[1]"):
        monkeypatch.setenv("TF_CONFIG", config)
        assert "TF_CONFIG" in train(status=1).err


def test_two_workers_match_two_replicas_and_runs_move_between_them(worker, train):
    flags = TOY | {"dataset": None, "skip_learnt": 0.5}  # So workers must share what is learnt.
    train(**flags, version="local", num_replicas=2, train_steps=10)
    train(**flags, num_replicas=2, train_steps=2)
    Path("dumping.py").write_text(DUMPING)
    finish(*(worker(index, "dumping.py", **flags, train_steps=10) for index in (0, 1)))
    assert_close("logs_a", "logs_local")
    np.testing.assert_equal(dict(np.load("variables.npz")), dict(np.load("other/variables.npz")))
    assert sorted(os.listdir("other")) == ["cifar10_data", "variables.npz"]
    assert "not be bit-identical" in train(**flags, train_steps=12).err


def test_the_documented_example_trains(namespace):
    [script] = code_blocks("distributed.md", "sh")
    os.symlink(ROOT / "cifar10_train.py", "cifar10_train.py")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    words = ["nsenter", "-n", "-t", str(namespace), "sh", "-c", script]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.stderr.count("on 2 workers") == 2, done.stderr
    assert done.stdout.count("Final test error") == 1 and newest_step("logs_two") == 19


def test_killing_or_stopping_a_worker_loses_nothing(worker):
    flags = {"train_steps": 60, "report_freq": 10, "worker_timeout_secs": 60}
    finish(*(worker(index, version="whole", **flags) for index in (0, 1)))
    for victim, number in [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)]:
        both = [worker(index, checkpoint_secs=0, **flags) for index in (0, 1)]
        wait_for_checkpoint(both[0], "logs_a", newest_step("logs_a") + 3)
        both[victim].send_signal(number)
        if number == signal.SIGKILL:
            assert "Start all workers again" in finish(both[1 - victim], status=1)[0]
        else:
            message = finish(*both, status=143)[0]
            assert f"Saved after step {newest_step('logs_a')}." in message
    finish(*(worker(index, **flags) for index in (0, 1)))
    assert_same_run("whole", "a")


def test_a_frozen_worker_times_out(worker):
    both = [worker(index, train_steps=9999, worker_timeout_secs=6) for index in (0, 1)]
    wait_for_checkpoint(both[0], "logs_a", 0)
    both[1].send_signal(signal.SIGSTOP)
    assert "--worker_timeout_secs=6" in finish(both[0], status=1)[0]


@pytest.mark.parametrize("present", [0, 1])
def test_an_absent_worker_times_out(worker, present):
    assert "did not answer" in finish(worker(present, worker_timeout_secs=2), status=1)[0]


def test_workers_that_differ_are_refused(worker, make_photos):
    assert all("init_lr" in m for m in finish(worker(0), worker(1, init_lr=0.3), status=1))
    make_photos("photos")
    make_photos("other/photos", seed=1)
    both = [worker(index, dataset="folder", data_dir="photos") for index in (0, 1)]
    assert all("differs from the chief's" in message for message in finish(*both, status=1))
    assert not os.path.exists("logs_a")
