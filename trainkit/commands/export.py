"""The export command: a model that runs without this project."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from hyper_parameters import Settings
from trainkit.errors import UserError
from trainkit.model.classifier import Classifier, load_for_use, open_for_use
from trainkit.runs.checkpoint import Description
from trainkit.runs.signals import StopRequest
from trainkit.runtime import native_logs_hidden, tf

CLASS_NAMES = "class_names.json"


class Exported(NamedTuple):
    path: Path
    description: Description

    def lines(self) -> list[str]:
        size = self.description.input_size
        return [
            f"Wrote {self.path}: {self.description.network().title}.",
            f"Input  images: uint8 [batch, {size}, {size}, 3], RGB",
            *[f"       {self.description.fit().describe()}."]
            * (size != 32 or not self.description.crop_fraction),
            f"Output probabilities: float32 [batch, {len(self.description.class_names)}]",
        ]


def export(settings: Settings) -> Exported:
    if not settings.output:
        raise UserError("export needs --output: the path to create.")
    output = Path(settings.output).expanduser()
    if os.path.lexists(output):
        raise _exists(output)
    if settings.format == "onnx" and not importlib.util.find_spec("tf2onnx"):
        raise UserError("--format=onnx needs one more package: pip install tf2onnx")
    with (
        open_for_use(load_for_use(settings), settings) as classifier,
        StopRequest(at_once=True),
        tempfile.TemporaryDirectory() as scratch,
    ):
        output.parent.mkdir(parents=True, exist_ok=True)
        with native_logs_hidden(), contextlib.redirect_stdout(sys.stderr):
            _WRITERS[settings.format](classifier, Path(scratch) / "model")
        _move_to_new_path(Path(scratch) / "model", output)
    return Exported(output, classifier.description)


def _exists(output: Path) -> UserError:
    return UserError(f"{output} exists, and export never overwrites. Give another --output.")


def _move_to_new_path(model: Path, output: Path) -> None:
    """It appears whole or not at all, and never in place of what another writer has put there."""
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".exporting-") as staging:
        beside = Path(shutil.move(model, staging))
        try:
            if beside.is_file():  # Renaming would replace a file, so claim the name first.
                output.touch(exist_ok=False)
            beside.replace(output)
        except OSError as error:
            raise _exists(output) if os.path.lexists(output) else error from None


def _class_names(classifier: Classifier) -> str:
    return json.dumps(classifier.description.class_names)


def _inference_graph(classifier: Classifier) -> tf.GraphDef:
    """Without the summaries."""
    return tf.graph_util.extract_sub_graph(classifier.graph.as_graph_def(), ["probabilities"])


def _write_saved_model(classifier: Classifier, path: Path) -> None:
    with tf.Graph().as_default(), tf.Session() as session:
        images, probabilities = tf.import_graph_def(
            _inference_graph(classifier), return_elements=["images:0", "probabilities:0"], name=""
        )
        signature = tf.saved_model.predict_signature_def(
            {"images": images}, {"probabilities": probabilities}
        )
        builder = tf.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save()
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / CLASS_NAMES).write_text(_class_names(classifier))


def _write_tflite(classifier: Classifier, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_saved_model(classifier, Path(scratch) / "model")
        # The v1 converter would drop the signature, which names the input and the output.
        converter = tf.compat.v2.lite.TFLiteConverter.from_saved_model(str(Path(scratch) / "model"))
        path.write_bytes(converter.convert())
    # TFLite's own convention for files that go with a model: a zip archive at its end.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(CLASS_NAMES, _class_names(classifier))


def _write_onnx(classifier: Classifier, path: Path) -> None:
    import tf2onnx

    model, _ = tf2onnx.convert.from_graph_def(
        _inference_graph(classifier),
        input_names=["images:0"],
        output_names=["probabilities:0"],
        tensors_to_rename={"images:0": "images", "probabilities:0": "probabilities"},
        opset=17,
    )
    model.metadata_props.add(key="class_names", value=_class_names(classifier))
    path.write_bytes(model.SerializeToString())


_WRITERS = {"saved_model": _write_saved_model, "tflite": _write_tflite, "onnx": _write_onnx}
