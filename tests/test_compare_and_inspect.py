import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, arrays_of
from PIL import Image
from toy import Toy

import cifar10_input
from trainkit import plots
from trainkit.data import shapes
from trainkit.data.batches import statistics_sample
from trainkit.runs.groups import grouped
from trainkit.runs.record import Record
from trainkit.runtime import tf

CURVE = ",step,train_error,validation_error\n0,0,0.8,0.9\n1,391,0.25,0.125\n"


def by_label(command, *runs):
    return {group["label"]: group for group in command("compare", "--json", *runs).json}


def test_seeds_are_averaged_and_nothing_else_is(toy, command, during):
    for seed in (0, 1):
        toy(version=f"s{seed}", seed=seed)
    toy(version="twin", seed=1, report_freq=2)
    toy(version="slow", init_lr=0.01)
    toy(version="held", seed=2, validation_size=100)
    toy(version="mended", seed=3, init_lr=0.5, train_steps=3)
    toy("--is_use_ckpt", version="mended", seed=3, init_lr=0.1)

    def interrupt():
        raise KeyboardInterrupt

    during(3, interrupt)
    toy(version="stopped", seed=4, status=130)
    runs = [f"logs_{name}" for name in ("s0", "s1", "twin", "slow", "held", "mended", "stopped")]
    result = command("compare", "--json", *runs, output="report")
    both, slow, held, mended, stopped = result.json
    errors = [command("eval", "--json", version=f"s{seed}").json["top1_error"] for seed in (0, 1)]
    assert [both[f"error_{k}"] for k in ("mean", "std", "best")] == pytest.approx(
        [np.mean(errors), np.std(errors, ddof=1), min(errors)]
    )
    assert (both["runs"], both["parameters"], both["flops"]) == (2, 370, 8 * 8 * 6 * 48 + 60)
    assert both["seconds"] > 0 and "logs_twin is left out" in result.err
    assert (
        "init_lr=0.1" in both["label"]
        and "init_lr=0.01" in slow["label"]
        and "seed" not in both["label"]
    )
    assert "other data: validation" in held["remark"] and "init_lr was 0.5" in mended["label"]
    assert stopped["error_mean"] is None and stopped["remark"] == "unfinished: step 3 of 6"
    assert Path("report/comparison.pdf").read_bytes()[:4] == b"%PDF" and Image.open(
        "report/comparison.png"
    )

    os.remove("logs_s0/history.json")
    for file in Path("logs_s1").glob("model.*"):
        file.unlink()
    assert command("compare", "--json", "s0", "logs_s1").json[0]["error_mean"] == both["error_mean"]


def test_a_recipe_names_its_group_and_an_edited_default_shows(toy, command, edit_default):
    toy(version="a")
    toy(version="b", optimizer="nesterov")
    edit_default("weight_decay", 0.01)
    toy(version="c", optimizer="adam", init_lr=None)
    assert (
        "optimizer=adam" in (label := list(by_label(command, "a", "b", "c"))[2])
        and "weight_decay=0.01" in label
    )


def test_the_usual_recipe_is_named_even_among_many_differences():
    def record(**settings):
        settings = {"seed": 0, "training code": {}, "changed on the way": ""} | settings
        return Record(settings, list(settings), "", "", "test", 1, 0.1, 1, 1, 1, [])

    records = [
        record(recipe="classic", width=2, init_lr=1.0, momentum=0.1),
        *(record(recipe="fast", width=width, init_lr=2.0, momentum=0.2) for width in (4, 8)),
    ]
    labels = [group.label for group in grouped(dict(zip("abc", records, strict=True)))]
    assert labels[1:] == ["recipe=fast, width=4", "recipe=fast, width=8"]


def test_older_runs_and_bare_tables(command):
    shutil.copytree(ROOT / "tests/data/format_1", ".", dirs_exist_ok=True)
    Path("x_error.csv").write_text(CURVE)
    Path("excel.csv").write_text(CURVE.replace(",", ";").replace(".", ","), "utf-16")
    old, classic, plain, saved = command(
        "compare", "--json", "logs_old", "logs_classic", "x_error.csv", "excel.csv"
    ).json
    last = float(Path("logs_old/old_error.csv").read_text().split(",")[-1])
    assert old["error_mean"] == pytest.approx(last) and old["parameters"] == 1356
    assert classic["remark"] == "unfinished: step 3 of 8"
    assert plain["error_mean"] == saved["error_mean"] == 0.125 and "one batch" in plain["remark"]
    Path("x_error.csv").write_text(CURVE.replace("0.125", "12.5"))
    assert "no error curve" in command("compare", "x_error.csv", status=1).err


def test_a_long_tables_line_does_not_end_on_one_batch(command, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "comparison", lambda bands, part: drawn.extend(bands) or {})
    errors = [0.9, *[0.1] * 68, 0.19]
    rows = "".join(f"{step},0,{error}\n" for step, error in enumerate(errors))
    Path("x.csv").write_text("step,train_error,validation_error\n" + rows)
    command("compare", "x.csv", output="out")
    [band] = drawn
    assert list(band.steps) == list(range(66))
    assert band.held[0, [0, 30, -1]] == pytest.approx([0.9, 0.1, 0.11])


def test_names_stay_text_in_every_table(command):
    Path(name := "=a_$b^$ & 5%|<i>.csv").write_text(CURVE)
    command("compare", name, output="out")
    assert (
        next(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))["label"]
        == f"'{name}"
    )
    assert r"| =a\_\$b^\$ \& 5%\|\<i\>.csv |" in Path("out/comparison.md").read_text()
    latex = r"=a\_\$b\textasciicircum{}\$ \& 5\%\textbar{}\textless{}i\textgreater{}.csv & 1 &"
    assert latex in Path("out/comparison.tex").read_text()


def test_layers_and_flops_follow_from_the_shapes(command):
    result = command(
        "inspect", "--json", recipe="he2015", num_residual_blocks=3, dataset="cifar100"
    ).json
    layers = {layer.pop("name"): layer for layer in result["layers"] if layer["parameters"]}
    assert len(layers) == 20 and layers["fc"] == {"shape": [100], "parameters": 6500, "flops": 6400}
    expected = {"shape": [16, 16, 32], "parameters": 9 * 16 * 32 + 64, "flops": 256 * 9 * 16 * 32}
    assert layers["conv2_0/conv1_in_block"] == expected
    assert result["flops"] == 1024 * 9 * 3 * 16 + 17 * 1024 * 9 * 16 * 16 + 6400
    assert not os.listdir()


def test_a_trained_models_pictures_show_its_own_values(trained, command, monkeypatch):
    drawn, responses = [], plots.responses
    monkeypatch.setattr(
        plots, "responses", lambda values, title: drawn.append(values) or responses(values, title)
    )
    Image.fromarray(shapes.generate(1, 5)[0][0]).save("$a$.png")
    table = command("inspect", trained, "$a$.png", output="out").out
    assert "ResNet-8" in table and "conv3_0/conv2_in_block" in table and "8 x 8 x 64" in table
    names = {"first_filters", "training_batch", "layer_responses", "feature_maps_1"}
    assert {path.stem for path in Path("out").iterdir()} == names

    arrays = {k.removeprefix("conv0/"): v for k, v in arrays_of(trained).items()}
    x = np.float64(shapes.generate(6000, 0)[0][statistics_sample(6000, 0)[:500]])
    x = (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    x = (
        np.einsum("nhwcij,ijco->nhwo", windows, arrays["conv"], optimize=True)
        - arrays["moving_mean"]
    )
    x = x / np.sqrt(arrays["moving_variance"] + 0.001) * arrays["gamma"] + arrays["beta"]
    assert len(drawn[0]) == 7 and drawn[0][0] == pytest.approx(x.std(), rel=1e-3)


def test_an_untrained_network_of_ones_own_is_drawn_on_ones_own_photos(command, make_photos):
    flags = {"model": "toy:Toy", "data_dir": make_photos("photos"), "augment": "cutout,mixup"}
    assert command("inspect", "--json", **flags, output="out").json["layers"][-1]["shape"] == [2]
    assert len(os.listdir("out")) == 3


def test_edits_and_first_weights_keep_runs_apart_and_spellings_do_not(toy, command, monkeypatch):
    toy(version="base")
    toy(version="spelt", seed=1, augment="flip,crop")
    toy(version="from_1", seed=1, init_from="logs_base")
    toy(version="from_2", seed=2, init_from="logs_base/model.ckpt-5")
    toy(version="base", train_steps=7)
    toy(version="from_3", seed=3, init_from="logs_base")
    toy(version="base_6")
    body, after_cropping = Toy.body, cifar10_input.after_cropping
    with monkeypatch.context() as patch:
        patch.setattr(
            Toy, "body", lambda self, x, mode: body(self, tf.nn.dropout(x, rate=0.1), mode)
        )
        toy(version="dropout", seed=2)
    monkeypatch.setattr(
        cifar10_input,
        "after_cropping",
        lambda x, y: after_cropping(255 - x if np.random.rand() < 1e-3 else x, y),
    )
    toy(version="seldom", seed=3)
    runs = ["base_6", "spelt", "from_1", "from_2", "from_3", "dropout", "seldom"]
    groups = by_label(command, *runs)
    expected = [runs[:2], runs[2:4], ["from_3"], ["dropout"], ["seldom"]]
    assert [group["paths"] for group in groups.values()] == expected
    assert "network code of dropout" in list(groups)[3]
    assert "other code" in command("inspect", version="spelt", output="out").err


@pytest.mark.parametrize(
    ("layer", "taps"),
    [
        (lambda x, w: tf.nn.atrous_conv2d(x, w, 2, "SAME"), 9),
        (lambda x, w: tf.einsum("bhwc,cd->bhwd", x, w[0, 0]), 1),
        (lambda x, w: tf.einsum("...c,cd->...d", x, w[0, 0]), 1),
        (lambda x, w: tf.tensordot(x, w[0, 0], 1), 1),
    ],
)
def test_the_cost_of_ones_own_layers(command, monkeypatch, layer, taps):
    def body(self, images, mode):
        return {"only": layer(images, tf.get_variable("only/weights", [3, 3, 3, 5]))}

    monkeypatch.setattr(Toy, "body", body)
    first = command("inspect", "--json", model="toy:Toy").json["layers"][0]
    assert (first["shape"], first["flops"]) == ([32, 32, 5], 1024 * taps * 3 * 5)
