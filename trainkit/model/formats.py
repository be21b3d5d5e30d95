"""The formats of export. Each can be written, and run in the program that it is meant for."""

from __future__ import annotations

import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkit import metrics
from trainkit.console import listing, printable
from trainkit.errors import UserError
from trainkit.model import weights_file
from trainkit.model.classifier import Classifier
from trainkit.runtime import tf

Runner = Callable[[np.ndarray], np.ndarray]  # From pixels to probabilities.

_WORTH_QUANTIZING = 1024  # Values in a tensor. TFLite has the same limit.


def _enclosures(classifier: Classifier) -> dict[str, str]:
    """What the user of a model needs besides its graph, by file name."""
    names, fit = classifier.description.class_names, classifier.description.fit()
    preparation = {
        "size": fit.size,
        "crop_fraction": fit.crop_fraction,
        "resampling": "bicubic",
        "white_level": fit.white_level or None,
        "in_words": f"{fit.describe()}, as upright 8-bit RGB.",
    }
    return {
        "class_names.json": json.dumps(names),
        "labels.txt": "".join(f"{printable(name)}\n" for name in names),
        "preparation.json": json.dumps(preparation, indent=1),
    }


def _metadata(classifier: Classifier) -> dict[str, str]:
    return {name.removesuffix(".json"): text for name, text in _enclosures(classifier).items()}


def _inference_graph(classifier: Classifier) -> tf.GraphDef:
    """Without the summaries."""
    return tf.graph_util.extract_sub_graph(classifier.graph.as_graph_def(), ["probabilities"])


def _write_saved_model(classifier: Classifier, path: Path, quantize: bool = False) -> None:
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
    for name, text in _enclosures(classifier).items():
        (path / "assets.extra" / name).write_text(text, "utf-8")


def _open_saved_model(path: Path) -> Runner:
    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
    names = signature.outputs["probabilities"].name, signature.inputs["images"].name
    return lambda images: session.run(names[0], {names[1]: images})


def _lacks(runtime: str, ops: Iterable[str], error: object) -> UserError:
    cause = listing(sorted(set(ops))) or str(error).strip().split("\n")[0]
    return UserError(f"{runtime} cannot run an op of this network: {cause}. Try another --format.")


def _write_tflite(classifier: Classifier, path: Path, quantize: bool) -> None:
    from tensorflow.lite.python.convert_phase import ConverterError

    with tempfile.TemporaryDirectory() as scratch:
        _write_saved_model(classifier, Path(scratch) / "model")
        # The v1 converter would drop the signature, which names the input and the output.
        converter = tf.compat.v2.lite.TFLiteConverter.from_saved_model(str(Path(scratch) / "model"))
        converter.optimizations = [tf.lite.Optimize.DEFAULT] * quantize
        try:
            path.write_bytes(converter.convert())
        except ConverterError as error:
            raise _lacks("TFLite", re.findall(r"'tf\.(\w+)' op", str(error)), error) from error
    # TFLite's own convention for files that go with a model: a zip archive at its end.
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in _enclosures(classifier).items():
            archive.writestr(name, text)


def _open_tflite(path: Path) -> Runner:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It advises another package, which is the user's affair.
        serve = tf.lite.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda images: serve(images=images)["probabilities"]


def _write_onnx(classifier: Classifier, path: Path, quantize: bool) -> None:
    import onnx
    import tf2onnx

    model, _ = tf2onnx.convert.from_graph_def(
        _inference_graph(classifier),
        input_names=["images:0"],
        output_names=["probabilities:0"],
        tensors_to_rename={"images:0": "images", "probabilities:0": "probabilities"},
        opset=17,
    )
    if unknown := [n.op_type for n in model.graph.node if not onnx.defs.has(n.op_type)]:
        raise _lacks("ONNX", unknown, "")
    if quantize:
        _quantize_onnx(model.graph)
    for key, text in _metadata(classifier).items():
        model.metadata_props.add(key=key, value=text)
    path.write_bytes(model.SerializeToString())


def _quantize_onnx(graph: Any) -> None:
    """Stores filters and matrices as bytes, with a scale for each output channel.

    A runtime multiplies them out once, on loading. Its integer convolutions would be slower.
    """
    from onnx import TensorProto, helper, numpy_helper

    over = {"Conv": (1, 2, 3), "MatMul": (0,), "Gemm": (0,)}
    axes = {node.input[1]: over[node.op_type] for node in graph.node if node.op_type in over}
    for number, stored in enumerate(list(graph.initializer)):
        name, values = stored.name, numpy_helper.to_array(stored)
        if name not in axes or values.size < _WORTH_QUANTIZING:
            continue
        scales = np.maximum(abs(values).max(axes[name], keepdims=True), np.float32(1e-30)) / 127
        small, scale, floats = (f"{kind}_{number}" for kind in ("int8", "scale", "float"))
        stored.CopyFrom(numpy_helper.from_array(np.rint(values / scales).astype(np.int8), small))
        graph.initializer.append(numpy_helper.from_array(scales, scale))
        graph.node.insert(0, helper.make_node("Mul", [floats, scale], [name]))
        graph.node.insert(0, helper.make_node("Cast", [small], [floats], to=TensorProto.FLOAT))


def _open_onnx(path: Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda images: session.run(["probabilities"], {"images": images})[0]


def _write_weights(classifier: Classifier, path: Path, quantize: bool) -> None:
    path.write_bytes(weights_file.to_bytes(classifier.checkpoint, _metadata(classifier)))


def _open_weights(path: Path) -> Runner:
    classifier = Classifier(weights_file.read(path))
    return lambda images: metrics.softmax(classifier.logits(images))


class Format(NamedTuple):
    write: Callable[[Classifier, Path, bool], None]
    open: Callable[[Path], Runner]
    can_quantize: bool = False
    packages: tuple[str, ...] = ()  # That are not installed with this project.


FORMATS = {
    "saved_model": Format(_write_saved_model, _open_saved_model),
    "tflite": Format(_write_tflite, _open_tflite, True),
    "onnx": Format(_write_onnx, _open_onnx, True, ("tf2onnx", "onnxruntime")),
    "weights": Format(_write_weights, _open_weights),
}
