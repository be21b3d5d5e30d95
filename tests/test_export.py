import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from ai_edge_litert.interpreter import Interpreter
from helpers import FAST, arrays_of, code_blocks, probabilities_of, save_test_images
from PIL import Image, ImageCms
from toy import Toy

import cifar10_train
from trainkit.data import shapes
from trainkit.data.images import Fit
from trainkit.model import formats
from trainkit.runtime import tf

ENCLOSED = ("class_names.json", "labels.txt", "preparation.json")


def run_saved_model(path, images):
    serve = tf.saved_model.load_v2(path).signatures["serving_default"]
    texts = [Path(path, "assets.extra", name).read_text() for name in ENCLOSED]
    return serve(images=tf.constant(images))["probabilities"].numpy(), texts


def run_tflite(path, images):
    texts = [zipfile.ZipFile(path).read(name).decode() for name in ENCLOSED]
    return Interpreter(path).get_signature_runner()(images=images)["probabilities"], texts


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    texts = [metadata[name.removesuffix(".json")] for name in ENCLOSED]
    return session.run(["probabilities"], {"images": images})[0], texts


RUNNERS = {"saved_model": run_saved_model, "tflite": run_tflite, "onnx": run_onnx}


@pytest.mark.parametrize("network", ["trained", "fast", "inception"])
def test_each_export_matches_predict_in_its_own_runtime(request, train, command, network):
    if network == "fast":  # It has a temperature.
        train(**FAST, train_steps=40, init_lr=1e-5, small_images="")
    run = "logs_a" if network == "fast" else request.getfixturevalue(network)
    images, _ = save_test_images(5)
    expected = probabilities_of(command("predict", test_ckpt_path=run, top_k=10).rows)
    assert expected.std(axis=0).max() > 1e-3
    for kind, load in RUNNERS.items():
        said = command("export", test_ckpt_path=run, format=kind, output=f"out/{kind}").out
        probabilities, (names, labels, preparation) = load(f"out/{kind}", images)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4, err_msg=kind)
        assert json.loads(names) == labels.splitlines() == list(shapes.CLASS_NAMES)
        assert json.loads(preparation)["size"] == 32 and "of 64 images (test)" in said
        assert "for other programs" in command("eval", test_ckpt_path=f"out/{kind}", status=1).err


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_quantized_exports_are_small_and_answer_alike(command, kind):
    command(
        "export", "--quantize", test_ckpt_path="pretrained:cifar10", format=kind, output="small"
    )
    assert os.path.getsize("small") < 0.3 * 4 * 1_197_002
    images, _ = shapes.generate(40, seed=1)
    expected = cifar10_train.load("pretrained:cifar10").predict(images)
    assert 1e-5 < abs(RUNNERS[kind]("small", images)[0] - expected).mean() < 0.01


def test_an_export_that_disagrees_is_not_written(trained, command, monkeypatch):
    def write(classifier, path, quantize):
        classifier.checkpoint.weights["fc/fc_weights"] *= 2
        formats._write_weights(classifier, path, quantize)

    monkeypatch.setitem(
        formats.FORMATS, "weights", formats.FORMATS["weights"]._replace(write=write)
    )
    message = command("export", test_ckpt_path=trained, format="weights", output="w", status=1).err
    assert "differ from the checkpoint's" in message and not os.path.exists("w")


def test_export_does_not_overwrite_or_misname(trained, command):
    Path("model").write_text("mine")
    assert "exists" in command("export", test_ckpt_path=trained, output="model", status=1).err
    assert Path("model").read_text() == "mine"
    for flags in ({"output": "a.tflite"}, {"output": "a", "quantize": True}):
        assert "--format=tflite" in command("export", test_ckpt_path=trained, **flags, status=1).err


def test_shared_weights_work_everywhere_and_hold_nothing_private(
    trained, train, command, make_photos
):
    photos = make_photos("secret_photos").absolute()
    first = shutil.copytree(trained, "secret_start")
    flags = {"dataset": "folder", "data_dir": photos, "width": None, "version": "secret_run"}
    train(**flags, init_from=first, calibrate=True)
    command("export", version="secret_run", format="weights", output="shared")
    content = Path("shared").read_bytes()
    digests = [hashlib.sha256(p.read_bytes()).hexdigest()[:16] for p in photos.glob("*/*")]
    assert not [x for x in ["secret", ".png", os.getcwd(), *digests] if x.encode() in content]
    stored, original = safetensors.numpy.load(content), arrays_of("logs_secret_run")
    assert "conv0/conv" in stored and not any("Momentum" in name for name in stored)
    np.testing.assert_equal(stored, {name: original[name] for name in stored})

    answers = [
        command("predict", photos, test_ckpt_path=m).rows for m in ("shared", "logs_secret_run")
    ]
    assert answers[0] == answers[1]
    assert "cannot be left out" in command("eval", test_ckpt_path="shared", data_dir=photos).err
    assert "conv3_0" in command("inspect", test_ckpt_path="shared").out
    compared = [command("compare", "--json", run).json[0] for run in ("shared", "logs_secret_run")]
    assert compared[0]["error_mean"] == compared[1]["error_mean"] is not None
    assert "weights of shared" in train(init_from="shared", width=None, train_steps=1).err
    assert "--init_from" in train("--is_use_ckpt", version="b", ckpt_path="shared", status=1).err

    Path("cut").write_bytes(content[:-100])
    safetensors.numpy.save_file(stored, "other.safetensors")
    for name, cause in {"cut": "truncated", "other.safetensors": "Another program"}.items():
        assert cause in command("predict", photos, test_ckpt_path=name, status=1).err


def test_the_documented_preparation_is_predicts_or_refuses():
    exec(code_blocks("export.md", "python")[0], page := {})
    photo = Image.fromarray(shapes.generate(1, seed=0)[0][0]).resize((700, 500))
    clear, turned = photo.copy(), Image.Exif()
    clear.putalpha(photo.convert("L"))
    turned[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo.save("turned.jpg", exif=turned)
    photo.save("profile.webp", icc_profile=profile)
    photo.convert("L").save("misfit.jpg", icc_profile=profile)
    photo.convert("CMYK").save("print.jpg")
    photo.convert("P").save("palette.gif")
    clear.save("clear.png")
    for path in Path().glob("[a-z]*.*"):
        for fraction in (None, 0.875):
            ours = Fit(64, fraction).plain(path).astype(int)
            assert abs(page["prepare"](path, 64, fraction) - ours).max() <= (path.stem == "profile")
    for name in ("deep.png", "deep.tif"):
        Image.fromarray(np.full((9, 9), 4000, np.uint16)).save(name)
        with pytest.raises((ValueError, OSError)):
            page["prepare"](name, 64, None)


def test_an_op_that_a_format_lacks_is_named_and_the_trial_needs_no_labels(
    toy, command, monkeypatch
):
    body = Toy.body
    monkeypatch.setattr(Toy, "body", lambda self, x, mode: body(self, tf.math.bessel_i0e(x), mode))
    toy()
    for kind in ("tflite", "onnx"):
        assert "BesselI0e" in command("export", version="a", format=kind, output="m", status=1).err
    save_test_images(3)
    assert "3 of 3 images" in command("export", version="a", data_dir="testdata", output="m").out
