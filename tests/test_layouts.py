"""How data is read, as the check command reports it. Training opens it through the same code."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trainkit.data import folder
from trainkit.data.dataset import Seen

SPLIT = {"train": [3, 4], "test": [1, 2]}
FLAT = {"train": [2, 3], "validation": [1, 1]}


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(list(str(name).encode()))
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(name)


def write_classes(pattern, counts):
    for name, count in zip(("cat", "dog"), counts, strict=True):
        write(*(f"data/{pattern.format(name)}/{index}.jpg" for index in range(count)))


def read(data_dir="data"):
    dataset = folder.load(data_dir, 16, Seen())
    return dataset.class_names, dataset.counts()


def labels(data_dir="data"):
    dataset = folder.load(data_dir, 16, Seen())
    pairs = (
        pair
        for part in dataset.parts.values()
        for pair in zip(part.paths, part.labels, strict=True)
    )
    return {Path(str(path)).stem: dataset.class_names[label] for path, label in pairs}


@pytest.fixture
def refusal(command):
    return lambda data_dir="data": command("check", data_dir=data_dir, status=1).err


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("Training/{}", "Testing/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/pets/TrainData/{}", "archive/pets/testset/{}"),
        ("train/images/{}", "test/images/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_names_and_wrappers(train, test):
    write_classes(train, SPLIT["train"])
    write_classes(test, SPLIT["test"])
    assert read() == (("cat", "dog"), SPLIT)


@pytest.mark.parametrize("unlabelled", ["test/1.jpg", "seg_pred/seg_pred/1.jpg", "test/test/1.jpg"])
def test_an_unlabelled_folder_is_left_and_named(unlabelled, capsys):
    write_classes("seg_train/{}", (3, 4))
    write(f"data/{unlabelled}")
    assert read() == (("cat", "dog"), FLAT)
    assert f"Not used: data/{unlabelled.split('/')[0]}" in capsys.readouterr().err


def test_classes_may_have_the_names_of_other_things():
    names = ("logs_oak", "mask", "test_tube", "train", "train_station")
    write(*(f"data/{name}/{index}.jpg" for name in names for index in range(2)))
    assert read()[0] == names


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("train/cat.0.jpg train/dog.0.jpg test/1.jpg", "nothing gives their images' classes"),
        (
            "uno/cat/0.jpg uno/dog/0.jpg dos/cat/0.jpg dos/dog/0.jpg",
            "unclear which are the classes",
        ),
        ("train/a/0.jpg train/b/0.jpg cars/0.jpg", "unclear whether"),
        ("images/0.jpg images/1.jpg masks/0.png masks/1.png", "one class only, images"),
        ("0.jpg 1.jpg", "no class folders"),
    ],
)
def test_what_could_be_misread_is_refused(files, message, refusal):
    write(*(f"data/{name}" for name in files.split()))
    assert message in refusal()


def test_masks_thumbnails_and_links_upward_are_no_photos(command):
    write_classes("{}", (3, 4))
    mask = np.zeros((16, 16), np.uint8)
    Image.fromarray(mask).save("data/cat/0.png")
    mask[4:9, 2:7] = 255
    for name in ("dog/0.png", "dog/1_mask.png"):
        Image.fromarray(mask).save(f"data/{name}")
    write("data/cat/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg", "beside/1.jpg")
    os.symlink("..", "data/cat/up")
    os.symlink("../..", "data/dog/further")
    assert read() == (("cat", "dog"), FLAT)
    report = command("check", data_dir="data").out
    assert "3 file(s) are masks" in report and "a link to a folder above it" in report
    write("data/cat/1.png")  # Another photo that shares a name.
    assert sum(counts[0] for counts in read()[1].values()) == 4


def test_a_zip_reads_like_its_folder(refusal):
    write_classes("pets/train/{}é", SPLIT["train"])
    write_classes("pets/test/{}é", SPLIT["test"])
    shutil.make_archive("pets", "zip", "data")
    with zipfile.ZipFile("pets.zip", "a") as archive:
        archive.writestr("__MACOSX/pets/train/caté/._0.jpg", "no image")
    zipped, unpacked = (folder.load(place, 16, Seen()) for place in ("pets.zip", "data"))
    assert (zipped.class_names, zipped.fingerprint) == (("caté", "dogé"), unpacked.fingerprint)
    np.testing.assert_equal(zipped.train.plain(range(7)), unpacked.train.plain(range(7)))
    os.truncate("pets.zip", 999)
    assert "truncated" in refusal("pets.zip")


TRUTH = {f"00{index}": "café" if index % 2 else "tea" for index in range(1, 7)}
CLEAN = "id,label\n" + "".join(f"{name},{label}\n" for name, label in TRUTH.items())


def write_table(content, name="train.csv"):
    write(*(f"data/train_images/{name}.jpg" for name in TRUTH), "data/test_images/001.jpg")
    Path("data/sample_submission.csv").write_text("id,label\n001,tea\n")
    Path("data/test.csv").write_text("id\n001\n")
    Path("data", name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=,\nMy photos,\n\n" + CLEAN.replace(",", ", ") + ",\n").encode("utf-8-sig"),
        CLEAN.replace("\n00", "\n"),
        CLEAN.replace(",c", ".JPG,c")
        .replace(",t", ".jpg,t")
        .replace("\n00", "\nC:\\me\\train_images\\00"),
        CLEAN.removeprefix("id,label\n"),
        ",Class,Image,note\n"
        + "".join(f"{6 - i},{c},{n},x\n" for i, (n, c) in enumerate(TRUTH.items())),
        "image,café,tea\n" + CLEAN[9:].replace("café", "1,0").replace("tea", "0,1"),
    ],
    ids=[
        "clean",
        "Excel",
        "UTF-16",
        "titles",
        "no zeros",
        "paths",
        "no header",
        "pandas",
        "one-hot",
    ],
)
def test_a_table_as_it_is_saved_reads_like_a_clean_one(content):
    write_table(content)
    assert labels() == labels("data/train.csv") == TRUTH


def test_a_tables_split_and_group_columns(capsys):
    rows = [
        f"{i}.jpg,{i % 2 * 8 + 2},{'train' if i < 30 else 'Test'},p{i // 4}\n" for i in range(40)
    ]
    write(*(f"data/images/{i}.jpg" for i in range(41)))
    Path("data/all.csv").write_text("".join(["file,y,split,group\n", *rows]))
    assert read() == (("2", "10"), {"train": [15, 15], "test": [4, 4]})
    message = capsys.readouterr().err
    assert "2 test image(s) are left out" in message and "no label: 1 images" in message

    Path("data/all.csv").write_text("".join(["file,y,note,group\n", *rows]))
    parts = folder.load("data", 16, Seen()).parts.values()
    train, held = ({int(path.stem) // 4 for path in part.paths} for part in parts)
    assert len(held) == 2 and len(train) == 8


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "999,tea\n", "'999' (line 8)"),
        (CLEAN + "001,tea\n", "line 8: 001 is tea in train, but another row makes it café"),
        (CLEAN.replace("002,tea", "002,Tea"), "'Tea' and 'tea'"),
        (CLEAN.replace("002,tea", '002,"tea'), "Is a quote open?"),
        (CLEAN.replace("label", "drink").replace("\n", ",x\n"), "Call that column label"),
        (CLEAN.replace("\n", ",split\n"), "must be train, val or test"),
    ],
    ids=range(6),
)
def test_a_doubtful_table_is_refused(content, message, refusal):
    write_table(content)
    assert message in refusal()


def test_a_table_that_contradicts_the_folders_is_refused_unless_it_is_named(refusal):
    write(*(f"data/{'ab'[i % 2]}/{i}.jpg" for i in range(8)))
    Path("data/said.csv").write_text("path,label,probability\n0.jpg,b,0.9\n1.jpg,b,0.9\n")
    assert read()[0] == ("a", "b")
    Path("data/labels.csv").write_text(
        "file,label\n" + "".join(f"{i},{i // 4}\n" for i in range(8))
    )
    assert "give the images different classes" in refusal()
    assert labels("data/labels.csv") == {str(i): str(i // 4) for i in range(8)}


PIXELS = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)
LABELS = np.array([0, 0, 0, 1, 1, 1, 1, 0, 1, 1])


@pytest.mark.parametrize(
    ("keys", "images", "stored_labels"),
    [
        ("x_train y_train x_test y_test", PIXELS, LABELS),
        ("train_images train_labels test_images test_labels", PIXELS[..., 0], LABELS[:, None]),
        ("X_train Y_train X_test Y_test", PIXELS.transpose(0, 3, 1, 2) / 255, np.eye(2)[LABELS]),
        ("x_train y_train x_test y_test", np.int64(PIXELS[..., :1]), LABELS.astype(str)),
    ],
)
def test_arrays(keys, images, stored_labels):
    arrays = images[:7], stored_labels[:7], images[7:], stored_labels[7:]
    np.savez("set.npz", **dict(zip(keys.split(), arrays, strict=True)))
    assert read("set.npz") == read(".") == (("0", "1"), SPLIT)
    expected = PIXELS[7:] if 3 in images.shape else PIXELS[7:, ..., :1].repeat(3, 3)
    np.testing.assert_equal(
        folder.load("set.npz", 16, Seen()).parts["test"].plain(range(3)), expected
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "needs arrays called x_train"),
        ({"x": PIXELS, "y": LABELS[1:]}, "10 images, but 9 labels"),
        ({"x": PIXELS.reshape(10, -1), "y": LABELS}, "Reshape"),
        ({"x": PIXELS, "y": np.ones((10, 3))}, "takes one label"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "could run code"),
        ({"x": PIXELS / 128 - 1, "y": LABELS}, "black and white are unknown"),
    ],
)
def test_doubtful_arrays_are_refused(arrays, message, refusal):
    np.savez("set.npz", **arrays)
    assert message in refusal("set.npz")


def test_arrays_train_and_evaluate(toy, command):
    np.savez(
        "set.npz", x_train=PIXELS[:7], y_train=LABELS[:7], x_test=PIXELS[7:], y_test=LABELS[7:]
    )
    summary, scores = (
        toy(dataset=None, data_dir="set.npz").out,
        command("eval", "--json", version="a").json,
    )
    assert f"Final test error: {scores['top1_error']:.2%} (3 images" in summary


def write_rows(header, rows):
    Path("data/labels.csv").write_text(
        "\n".join([header, *(",".join(map(str, row)) for row in rows)])
    )


@pytest.mark.parametrize(
    ("column", "train", "held", "part"),
    [("phase", "train", "test", "test"), ("is_valid", "False", "True", "validation")],
)
def test_a_split_is_found_under_other_names_and_beside_class_folders(column, train, held, part):
    write_classes("{}", (4, 6))
    files = sorted(Path("data").glob("*/*"))
    write_rows(f"file,{column}", [(f, held if f.stem == "0" else train) for f in files])
    assert read() == (("cat", "dog"), {"train": [3, 5], part: [1, 1]})


def test_patients_are_groups_and_spare_columns_are_named(command):
    write(*(f"data/images/a{i}.jpg" for i in range(8)))
    patients = ["3", "4", "NA", "NA", "3.0", "5", "NA", "6"]
    rows = [
        (f"a{i}", "xy"[i % 2], p, ("train", "test")[i // 4], 50) for i, p in enumerate(patients)
    ]
    write_rows("id,target,patient_id,split,age", rows)
    assert read()[1] == {"train": [2, 2], "test": [1, 2]}
    assert "Columns not used: 'age'" in command("check", data_dir="data").out


def test_a_count_of_the_rows_is_not_taken_for_the_files(refusal):
    write(*(f"data/images/{i}.png" for i in range(6)))
    write_rows("id,file,label", [(i, f"{5 - i}.jpg", "ab"[i // 3]) for i in range(6)])
    assert "'file' names images that are not there" in refusal()


def test_roboflows_copies_stay_on_one_side():
    write(
        *(
            f"data/{c}/p{i}_jpg.rf.{i}{k}{'a' * 30}.jpg"
            for c in "xy"
            for i in range(5)
            for k in range(3)
        )
    )
    held = folder.load("data", 16, Seen()).validation.paths
    assert len(held) == 6 and len({(path.parent, path.name[:2]) for path in held}) == 2


@pytest.mark.parametrize(
    "patterns", [["all/{}", "all/again/{}"], [f"b{i}/{p}/{{}}" for i in "12" for p in SPLIT]]
)
def test_a_folder_that_holds_the_classes_is_no_class(refusal, patterns):
    for pattern in patterns:
        write_classes(pattern, (2, 2))
    assert "cat, dog" in refusal()
