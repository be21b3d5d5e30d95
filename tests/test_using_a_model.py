import csv
import io
import os
import tracemalloc
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import TOY, contents_of, probabilities_of, save_test_images
from PIL import Image

import cifar10_train
from cifar10_train import Train
from hyper_parameters import FLAGS
from trainkit import plots, tables
from trainkit.data import shapes, sources
from trainkit.data.dataset import Dataset, InMemory


def test_eval_agrees_with_predict_at_any_batch_size(trained, command):
    _, labels = save_test_images(1000)
    before = contents_of(trained)
    answers = probabilities_of(command("predict", test_ckpt_path=trained, top_k=99).rows)
    wrong = answers.argmax(axis=1) != labels
    outside_top5 = (np.argsort(-answers)[:, :5] != labels[:, None]).all(axis=1)
    for size in (1, 333):
        scores = command("eval", "--json", test_ckpt_path=trained, test_batch_size=size).json
        assert scores["top1_error"] == pytest.approx(wrong.mean(), abs=0.0011)
        assert scores["top5_error"] == pytest.approx(outside_top5.mean(), abs=0.0011)
        assert scores["loss"] == pytest.approx(
            -np.log(answers[range(1000), labels]).mean(), rel=1e-3
        )
        assert scores["per_class_error"]["ring"] == pytest.approx(wrong[1::10].mean(), abs=0.011)
        rings = scores["per_class"]["ring"]
        said = answers.argmax(axis=1) == 1
        expected = {"precision": np.mean(labels[said] == 1), "recall": said[1::10].mean()}
        assert rings == pytest.approx(expected | {"count": 100}, abs=0.011)
        sure, gaps = answers.max(axis=1), 0
        for low in np.arange(15) / 15:
            inside = (sure > low) & (sure <= low + 1 / 15)
            gaps += abs(sure[inside].sum() - np.sum(~wrong[inside]))
        assert scores["calibration_error"] == pytest.approx(gaps / 1000, abs=0.002)
        assert (scores["images"], scores["step"], scores["split"]) == (1000, 89, "test")
    assert contents_of(trained) == before


def test_tta_averages_flips_and_shifts(trained, command):
    FLAGS.test_ckpt_path = str(trained)
    images, labels = shapes.generate(1000, seed=1)
    up, down = [1, *range(31)], [*range(1, 32), 30]
    views = [images, *(images[:, y][:, :, x] for y in (up, down) for x in (up, down))]
    logs = np.mean([np.log(Train().test(x)) for v in views for x in (v, v[:, :, ::-1])], axis=0)
    loss = np.mean(np.log(np.exp(logs).sum(axis=1)) - logs[range(1000), labels])
    scores = command("eval", "--json", "--tta").json
    assert scores["loss"] == pytest.approx(loss, rel=1e-4) and scores["settings"]["tta"]


def test_eval_prints_a_table_and_draws_what_it_counted(trained, command, monkeypatch):
    figures, png = [], plots._png
    monkeypatch.setattr(plots, "_png", lambda figure: figures.append(figure) or png(figure))
    table = command("eval", test_ckpt_path=trained, output="a report").out
    assert "synthetic" in table and "top-5 error" in table and "triangle" in table

    FLAGS.test_ckpt_path = str(trained)
    images, labels = shapes.generate(1000, seed=1)
    answers = Train().test(images)
    said = answers.argmax(axis=1)
    counts = np.bincount(10 * labels + said, minlength=100).reshape(10, 10)
    assert (counts != counts.T).any()  # Or a transposed picture would pass.
    matrix = figures[0].axes[0]
    assert (matrix.get_ylabel(), matrix.get_xlabel()) == ("true class", "predicted class")
    for names in (matrix.get_xticklabels(), matrix.get_yticklabels()):
        assert tuple(name.get_text() for name in names) == shapes.CLASS_NAMES
    written = {text.get_position()[::-1]: int(text.get_text()) for text in matrix.texts}
    assert written == dict(np.ndenumerate(counts))
    picture = np.asarray(Image.open("a report/confusion_matrix.png").convert("RGB"))[::-1]
    for (true, predicted), count in np.ndenumerate(counts):  # Each class has 100 images.
        x, y = matrix.transData.transform((predicted + 0.4, true + 0.4)).astype(int)
        shade = matplotlib.colormaps["Blues"](np.sqrt(count / 100), bytes=True)[:3]
        np.testing.assert_allclose(picture[y, x], shade, atol=3)

    worst = np.argmax(answers.max(axis=1) * (said != labels))
    first = figures[1].axes[0]
    np.testing.assert_equal(np.asarray(first.images[0].get_array()), images[worst])
    true, predicted = (shapes.CLASS_NAMES[label[worst]] for label in (labels, said))
    assert first.get_title().startswith(f"is {true}\nsaid {predicted} ")
    assert first.get_xlabel() == f"test[{worst}]"
    assert np.asarray(Image.open("a report/mistakes.png")).std() > 10

    rows = list(csv.DictReader(Path("a report/predictions.csv").read_text().splitlines()))
    assert [row["predicted"] for row in rows] == [shapes.CLASS_NAMES[k] for k in said]
    assert [row["correct"] == "1" for row in rows] == list(said == labels)
    bars = figures[2].axes[1].patches
    counted = np.histogram(answers.max(axis=1), 15, (0, 1))[0]
    np.testing.assert_allclose([bar.get_height() for bar in bars], counted, atol=1)


def test_memory_does_not_grow_with_classes_times_images(train, command, monkeypatch):
    names, pixels = tuple(map(str, range(4000))), np.zeros((4000, 32, 32, 3), np.uint8)
    images = InMemory(pixels, np.arange(4000))
    many = Dataset("many classes", names, {"train": images, "test": images})
    monkeypatch.setitem(sources.DATASETS, "shapes", lambda *arguments: many)
    monkeypatch.setattr(plots, "confusion_matrix", lambda counts, *rest: str(counts.shape).encode())
    monkeypatch.setattr(plots, "mistakes", lambda *arguments: b"")
    monkeypatch.setattr(plots, "reliability", lambda *arguments: b"")
    train(**TOY, train_steps=2)
    tracemalloc.start()
    command("eval", version="a", model="toy:Toy", output="report")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 4000 * 4000 * 2 and Path("report/confusion_matrix.png").read_text() == "(100, 100)"
    )


def test_eval_of_photos_asks_where_they_are(trained, command):
    for model in (trained, "pretrained:cifar10"):
        message = command("eval", test_ckpt_path=model, dataset="folder", status=1).err
        assert "Give --data_dir: the photos to score" in message


def test_predict_names_what_it_cannot_read_and_goes_on(trained, command):
    save_test_images(3)
    alone = command("predict", "testdata/0002.png", "--json", test_ckpt_path=trained).json
    os.truncate("testdata/0001.png", 200)
    os.mkdir("empty")
    paths = ("testdata", "gone.jpg", "empty")
    result = command("predict", *paths, "--json", test_ckpt_path=trained, status=1)
    assert all(name in result.err for name in ("0001.png", "gone.jpg", "empty"))
    assert [row["path"] for row in result.json] == ["testdata/0000.png", "testdata/0002.png"]
    assert result.json[1] == pytest.approx(alone[0], abs=2e-6)


def test_predict_goes_on_past_a_closed_folder_and_a_pipe(
    trained, command, make_photos, monkeypatch
):
    root, scandir = make_photos("photos", ("a", "b", "c"), count=2), os.scandir
    os.mkfifo(root / "a/pipe.jpg")

    def closed(path):  # Tests may run as root, whom no folder is closed to.
        if Path(path) == root / "b":
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    result = command("predict", root, test_ckpt_path=trained, status=1)
    assert [Path(row["path"]).parent.name for row in result.rows] == list("aacc")
    assert (
        "photos/b: it cannot be listed" in result.err
        and "pipe.jpg: it is no ordinary" in result.err
    )


def test_names_stay_text_in_a_spreadsheet_of_any_country_and_in_cp1252(
    train, command, make_photos, monkeypatch
):
    train(dataset="folder", data_dir=make_photos("photos", ("a;=1+2;", "\uff1d1+1")))
    files = ["a;=1+2;.jpg", "\uff1d1.jpg", "猫.jpg"]
    for file in files:
        Image.new("RGB", (9, 9)).save(file)
    result = command("predict", *files, version="a", top_k=2)
    assert all(os.path.exists(row["path"]) for row in result.rows)
    for delimiter in ",;":
        cells = [c for row in csv.reader(io.StringIO(result.out), delimiter=delimiter) for c in row]
        assert not [cell for cell in cells if cell.startswith(("=", "\uff1d"))]
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cifar10_train.main(["predict", "猫.jpg", "--version=a"]) == 0
    assert b"\n\\u732b.jpg," in output.buffer.getvalue()


def test_no_mix_of_names_makes_a_formula_or_joins_two_rows():
    chance = np.random.default_rng(0)
    names = ["".join(chance.choice([*'a;=", '], chance.integers(1, 6))) for _ in range(4000)]
    rows = np.reshape(names, (-1, 2)).tolist()
    text = "\n".join(tables.csv_lines(["path", "label"], rows))
    for delimiter in ",;":
        read = list(csv.reader(io.StringIO(text), delimiter=delimiter))
        assert len(read) == 1 + len(rows)
        assert not [cell for row in read for cell in row if cell.startswith("=")]


def test_users_names_stay_text(toy, command, make_photos):
    names = ("=SUM(1)", '$\\frac{,"猫$')
    make_photos("photos", names)
    toy(dataset="folder", data_dir="photos")
    files = ["=1+1.png", "@a,b.png", "line\nbreak.png", os.fsdecode(b"caf\xe9.png")]
    for file in files:
        Image.new("RGB", (9, 9)).save(file)
    rows = command("predict", *files, version="a", top_k=2).rows
    assert {row["label"] for row in rows} == {"'=SUM(1)", names[1]}
    expected = ["./=1+1.png", "./@a,b.png", "line\\nbreak.png", "caf\\udce9.png"]
    assert [row["path"] for row in rows[::2]] == expected
    exact = command("predict", *files, "--json", version="a", top_k=2).json
    assert [row["path"] for row in exact[::2]] == files and {r["label"] for r in exact} == set(
        names
    )
    command("eval", version="a", output="report")
    table = csv.DictReader(Path("report/predictions.csv").read_text().splitlines())
    assert {row["label"] for row in table} == {"'=SUM(1)", names[1]}
