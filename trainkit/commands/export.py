"""The export command: a model in one piece, checked against its checkpoint."""

import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit import metrics
from trainkit.data import tree
from trainkit.data.batches import index_batches, statistics_sample
from trainkit.data.images import in_parallel
from trainkit.errors import UserError
from trainkit.model.classifier import Classifier, load_for_use, open_for_use
from trainkit.model.formats import FORMATS, Format
from trainkit.model.scored import images_to_score
from trainkit.nn import behaviour
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.signals import StopRequest
from trainkit.runtime import native_logs_hidden

TRIAL_IMAGES, TRIAL_PATTERNS = 64, 8
TOLERANCE = 0.01  # Of a probability, unless the weights were rounded on purpose.
_SUFFIXES = {".tflite": "tflite", ".onnx": "onnx", ".safetensors": "weights"}


class Agreement(NamedTuple):
    same_class: int
    largest_difference: float


def export(settings: Settings) -> list[str]:
    output, kind = _checked_output(settings), FORMATS[settings.format]
    checkpoint = load_for_use(settings)
    with (
        open_for_use(checkpoint, settings) as classifier,
        StopRequest(at_once=True),
        tempfile.TemporaryDirectory() as scratch,
    ):
        output.parent.mkdir(parents=True, exist_ok=True)
        images, trial = _trial_images(settings, checkpoint)
        with (
            FLAGS.showing(checkpoint.settings),
            native_logs_hidden(),
            contextlib.redirect_stdout(sys.stderr),
        ):
            kind.write(classifier, model := Path(scratch) / "model", settings.quantize)
            same, difference = _agreement(kind, model, classifier, images)
        if not difference <= (1 if settings.quantize else TOLERANCE):
            raise UserError(
                f"As {settings.format}, this network's probabilities differ from the checkpoint's "
                f"by {difference:.2g}, so nothing was written. Try another --format."
            )
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
        _move_to_new_path(model, output)

    held = classifier.description
    return [
        f"Wrote {output}: {classifier.network.title}, {size / 1e6:,.1f} MB.",
        f"Input  images: uint8 [batch, {held.input_size}, {held.input_size}, 3], RGB",
        f"       {held.fit().describe()}.",
        f"Output probabilities: float32 [batch, {len(held.class_names)}]",
        f"It gives the checkpoint's class for {same} of {len(images)} {trial}.",
        f"Their probabilities differ by at most {difference:.2g}.",
    ]


def _checked_output(settings: Settings) -> Path:
    if not settings.output:
        raise UserError("export needs --output: the path to create.")
    output, kind = Path(settings.output).expanduser(), FORMATS[settings.format]
    if os.path.lexists(output):
        raise _exists(output)
    if (named := _SUFFIXES.get(output.suffix, settings.format)) != settings.format:
        raise UserError(f"{output} would hold a {settings.format} export. Give --format={named}.")
    if settings.quantize and not kind.can_quantize:
        raise UserError(f"--quantize is for --format=tflite and onnx, not {settings.format}.")
    if lacking := [name for name in kind.packages if not importlib.util.find_spec(name)]:
        raise UserError(f"--format={settings.format} needs: pip install {' '.join(lacking)}")
    return output


def _trial_images(settings: Settings, checkpoint: Checkpoint) -> tuple[np.ndarray, str]:
    """Real ones, if they are at hand. Nothing is downloaded for this."""
    place = Path(checkpoint.private.data_dir)
    is_there = checkpoint.private.data_dir and (place.is_file() or any(place.glob("*")))
    if "data_dir" in settings.given and settings.dataset == "folder":  # They need no labels.
        folder = Path(settings.data_dir).expanduser()
        if folder.is_dir() and (files := list(tree.find_images(folder))):
            some = [files[row] for row in statistics_sample(len(files), 0)[:TRIAL_IMAGES]]
            return np.stack(in_parallel(checkpoint.description.fit().plain, some)), "images"
    is_named = not {"dataset", "data_dir"}.isdisjoint(settings.given)
    if is_named or is_there or checkpoint.settings.get("dataset") == "shapes":
        try:
            data = images_to_score(settings, checkpoint)
            rows = statistics_sample(len(data.labels), 0)[:TRIAL_IMAGES]
            return data.images.plain(rows), f"images ({data.split})"
        except UserError:
            if is_named:
                raise
    size = checkpoint.description.input_size
    return behaviour.fixed_images(size, TRIAL_PATTERNS), "made-up patterns"


def _agreement(kind: Format, model: Path, classifier: Classifier, images: np.ndarray) -> Agreement:
    batches = index_batches(images, 8)
    try:
        theirs = np.concatenate([*map(kind.open(model), batches)])
    except Exception as error:  # Each runtime has types of its own.
        cause = str(error).strip().split("\n")[0].rstrip(".")
        raise UserError(f"The export does not run: {cause}. Try another --format.") from error
    ours = np.concatenate([metrics.softmax(classifier.logits(batch)) for batch in batches])
    same = np.count_nonzero(theirs.argmax(axis=1) == ours.argmax(axis=1))
    return Agreement(int(same), float(abs(theirs - ours).max()))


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
