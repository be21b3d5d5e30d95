import dataclasses
import functools
import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import write_cifar_pickles

import cifar10_input
from cifar10_train import Train
from hyper_parameters import FLAGS, UserError
from trainkit.data import batches, cifar
from trainkit.data.dataset import InMemory
from trainkit.runtime import tf

FOLDER = "data/cifar-10-batches-py"


def batch_at(step, images, batch_size, padding=0, seed=0, alternate_flips=False):
    FLAGS.padding_size, data = padding, cifar10_input.TrainData(images, padding)
    with batches.Step(seed, step, alternate_flips=alternate_flips).drawing():
        return batches.Batch(*Train().generate_augment_train_batch(data, images.labels, batch_size))


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, Path(folder).name)


def test_whitening_follows_the_formula_in_numpy_and_in_the_graph():
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    images[1:] = 7
    images[2, 0, 0, 0] = 8  # Its deviation is just below the floor.
    expected = [(x - x.mean()) / max(x.std(), 1 / np.sqrt(3072)) for x in images.astype(float)]
    np.testing.assert_allclose(cifar10_input.whitening_image(images), expected, atol=1e-3)
    np.testing.assert_allclose(
        cifar10_input.whiten_in_graph(tf.constant(images)), expected, atol=1e-3
    )


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_every_offset_and_flip_occurs_and_the_argument_is_unchanged(padding):
    np.random.seed(0)
    side = 32 + 2 * padding
    image = np.arange(side * side * 3, dtype=np.float32).reshape(side, side, 3)
    batch = np.repeat(image[None], 800, axis=0)
    batch.flags.writeable = False
    windows = [
        image[y : y + 32, x : x + 32] for y, x in np.ndindex(2 * padding + 1, 2 * padding + 1)
    ]
    expected = {w.tobytes() for w in windows} | {w[:, ::-1].tobytes() for w in windows}
    assert {
        crop.tobytes() for crop in cifar10_input.random_crop_and_flip(batch, padding)
    } == expected
    cifar10_input.whitening_image(batch)


def test_horizontal_flip_mirrors_half_of_the_time():
    np.random.seed(0)
    image = np.arange(12).reshape(2, 2, 3)
    results = [cifar10_input.horizontal_flip(image, 1) for _ in range(400)]
    flipped = sum(np.array_equal(result, image[:, ::-1]) for result in results)
    assert 160 < flipped < 240
    assert flipped + sum(np.array_equal(result, image) for result in results) == 400


@pytest.mark.parametrize(("size", "batch_size"), [(10, 4), (3, 8), (7, 1), (12, 12)])
def test_each_epoch_is_a_fresh_permutation(size, batch_size):
    images = InMemory(np.zeros((size, 32, 32, 3), np.uint8), np.arange(size))
    labels = [batch_at(step, images, batch_size, seed=3).labels for step in range(4 * size)]
    epochs = np.concatenate(labels).reshape(-1, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert len({tuple(epoch) for epoch in epochs}) > 1


def test_training_batches_are_zero_padded_crops():
    crops = batch_at(0, InMemory(np.ones((1, 32, 32, 3), np.uint8), np.zeros(1)), 600, 2).inputs
    assert len({crop.tobytes() for crop in crops}) == 25
    assert set(crops[..., 0].sum((1, 2))) == {h * w for h in (30, 31, 32) for w in (30, 31, 32)}


def test_alternating_flips_mirror_each_image_in_every_other_epoch():
    pixels = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)
    both = [
        batch_at(step, InMemory(pixels, np.arange(9)), 9, alternate_flips=True) for step in (4, 5)
    ]
    first, second = (batch.inputs[np.argsort(batch.labels)] for batch in both)
    assert first.shape == pixels.shape
    np.testing.assert_equal(first, second[:, :, ::-1])


@pytest.mark.parametrize(
    "key", [3, np.s_[1:3], np.s_[1:3, ...], np.s_[2, ..., 0], [4, 0], np.s_[:, 2:]]
)
def test_train_data_is_indexed_like_the_padded_array(key):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), dtype=np.uint8)
    data = cifar10_input.TrainData(InMemory(pixels, np.arange(5)), 2)
    padded = np.pad(pixels, [(0, 0), (2, 2), (2, 2), (0, 0)]).astype(np.float32)
    np.testing.assert_array_equal(data[key], padded[key], strict=True)
    assert data.shape == padded.shape


@pytest.mark.parametrize("data_dir", ["data", FOLDER, "packed", "packed/cifar-10-python.tar.gz"])
def test_each_place_for_the_data_gives_the_same_arrays(data_dir):
    written = write_cifar_pickles(FOLDER)
    os.mkdir("packed")
    pack(FOLDER, "packed/cifar-10-python.tar.gz")
    FLAGS.data_dir = data_dir
    images, labels = cifar10_input.read_validation_data()
    np.testing.assert_equal(images, cifar10_input.whitening_image(written["test_batch"][0]))
    np.testing.assert_equal(labels, written["test_batch"][1])
    padded, labels = cifar10_input.prepare_train_data(3)
    assert padded.shape == (100, 38, 38, 3) and not padded[:, :3].any()
    pairs = {
        (x.tobytes(), y) for name in list(written)[:5] for x, y in zip(*written[name], strict=True)
    }
    assert {(x[3:-3, 3:-3].tobytes(), y) for x, y in zip(padded, labels, strict=True)} == pairs
    assert os.listdir("packed") == ["cifar-10-python.tar.gz"]


def test_read_in_all_images_shuffles_and_randomises_on_request():
    np.random.seed(0)
    images, labels = write_cifar_pickles(FOLDER)["test_batch"]
    read = functools.partial(cifar10_input.read_in_all_images, [f"{FOLDER}/test_batch"])
    np.testing.assert_equal(read(shuffle=False), (images, labels))
    assert list(read()[1]) != list(labels) and sorted(read()[1]) == sorted(labels)
    assert list(read(False, True)[1]) != list(labels)


def test_cifar100_has_fine_labels_in_both_layouts(train, command):
    written = write_cifar_pickles("py/cifar-100-python", ["train", "test"], "fine_labels", 100)
    os.mkdir("cifar-100-binary")
    for name, (images, labels) in written.items():
        planes = images.transpose(0, 3, 1, 2).reshape(20, -1)
        np.column_stack([labels // 5, labels, planes]).astype(np.uint8).tofile(
            f"cifar-100-binary/{name}.bin"
        )
    small = dataclasses.replace(cifar.CIFAR100, binary_file_images=(20, 20))
    for data_dir in ("py", "."):
        np.testing.assert_equal(cifar.read(small, data_dir), tuple(written.values()))
    train(dataset="cifar100", data_dir="py", recipe="fast")
    scored = command("eval", "--json", version="a").json["per_class_error"]
    assert set(scored) == {cifar.CIFAR100.class_names[label] for label in written["test"][1]}
    assert len(set(cifar.CIFAR100.class_names)) == 100


def test_a_missing_or_truncated_file_is_named(command):
    write_cifar_pickles(FOLDER)
    os.truncate(f"{FOLDER}/data_batch_4", 5000)
    assert "data_batch_4 is truncated" in command(data_dir="data", status=1).err
    os.remove(f"{FOLDER}/data_batch_2")
    assert "data_batch_2 is missing" in command(data_dir="data", status=1).err
    Path("data_batch_1.bin").write_bytes(bytes(3073 * 5))
    assert "data_batch_1.bin is truncated" in command(data_dir=".", status=1).err


@pytest.mark.parametrize("shape", [(32, 32, 3), (3, 32, 32)])
@pytest.mark.parametrize("relabel", [list, lambda labels: labels[:, None], np.float32])
def test_a_batch_that_was_pickled_again_keeps_its_images(shape, relabel):
    images, labels = write_cifar_pickles(".")["test_batch"]
    stored = images if shape[0] == 32 else images.transpose(0, 3, 1, 2)
    Path("batch").write_bytes(pickle.dumps({b"data": stored, b"labels": relabel(labels)}))
    np.testing.assert_equal(cifar10_input.read_in_all_images(["batch"], False), (images, labels))


def test_a_pickle_cannot_run_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Path("batch").write_bytes(pickle.dumps({"data": MakesAFolder(), "labels": [0]}))
    with pytest.raises(UserError, match="mkdir"):
        cifar10_input.read_in_all_images(["batch"])
    assert not os.path.exists("made")


@pytest.fixture
def mirror(monkeypatch):
    """A loopback server with a small archive. Each entry of the list spoils one reply."""
    write_cifar_pickles("source/cifar-10-batches-py")
    pack("source/cifar-10-batches-py", "source/archive")
    content, faults = Path("source/archive").read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = faults.pop(0)(content) if faults else content
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(body)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    small = dataclasses.replace(cifar.CIFAR10, sha256=hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(cifar, "CIFAR10", small)
    monkeypatch.setattr(cifar, "MIRROR_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    yield server, faults
    server.shutdown()


def test_an_interrupted_download_or_unpacking_is_made_good(mirror):
    mirror[1].append(lambda content: content[:1000])
    cifar10_input.maybe_download_and_extract()
    os.remove("cifar10_data/cifar-10-batches-py/test_batch")
    assert len(cifar10_input.read_validation_data()[1]) == 20
    cifar10_input.maybe_download_and_extract()
    assert len(os.listdir("cifar10_data/cifar-10-batches-py")) == 6
    Path("ordinary").touch()
    assert os.stat(f"cifar10_data/{cifar.CIFAR10.archive}").st_mode == os.stat("ordinary").st_mode


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    mirror[1].extend([lambda content: content[::-1]] * 3)
    with pytest.raises(UserError, match="checksum"):
        cifar10_input.maybe_download_and_extract()
    assert not os.listdir("cifar10_data")


def test_offline_the_message_gives_every_way_on(mirror, command):
    mirror[0].shutdown()
    mirror[0].server_close()
    message = command(status=1).err
    for part in (cifar.MIRROR_URL, "cs.toronto.edu", os.path.abspath("cifar10_data"), "=shapes"):
        assert part in message
    assert not os.path.exists("logs_test_110")


def test_python_2_pickles_equal_the_binary_files(reference):
    shutil.copytree(reference / "formats/cifar-10-batches-py", FOLDER)
    small_train, small_test = cifar.read(cifar.CIFAR10, "data")
    train, test = cifar.read(cifar.CIFAR10, str(reference / "cifar10"))
    assert len(train[0]) == cifar10_input.EPOCH_SIZE
    first_of_each = (np.arange(5)[:, None] * 10000 + np.arange(20)).ravel()
    np.testing.assert_equal(small_train, tuple(array[first_of_each] for array in train))
    np.testing.assert_equal(small_test, tuple(array[:20] for array in test))
