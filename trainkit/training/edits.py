"""Guards against edits of Train, or of the augmentation, that would run and be wrong."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import numbers
import random
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

import cifar10_input
from hyper_parameters import FLAGS, Settings
from trainkit.console import note
from trainkit.data.batches import Step
from trainkit.data.dataset import InMemory
from trainkit.errors import UserError
from trainkit.model.arrays import whitens
from trainkit.nn.behaviour import fixed_images
from trainkit.nn.network import Network
from trainkit.runtime import tf
from trainkit.training.cluster import Cluster
from trainkit.training.optimizers import APPLIED

CALLED = ("generate_augment_train_batch", "loss", "train_operation")
_AUGMENTATION = "the augmentation in cifar10_input.py"
_NOT_CALLED = {
    "placeholders": "build_train_validation_graph makes them",
    "generate_vali_batch": "use --validation_batch_size, or override validate",
    "validation_op": "override validate",
    "full_validation": "use --is_full_validation, or override validate",
}


def overridden(trainer: Any, base: type) -> list[str]:
    """Which of the original's methods a subclass replaces. Refuses those that would never run."""
    for name, replacement in _NOT_CALLED.items():
        if hasattr(trainer, name):
            raise UserError(f"The loop never calls {type(trainer).__name__}.{name}: {replacement}.")
    return [n for n in CALLED if getattr(getattr(trainer, n), "__func__", 0) is not vars(base)[n]]


def digests(trainer: Any, names: list[str]) -> dict[str, str]:
    """What a run remembers of the code, so that it does not silently continue with another."""
    if "generate_augment_train_batch" in names and FLAGS.freeze_body and not FLAGS.unfreeze_from:
        raise UserError(
            "A frozen body sees each image once, as it is, so your generate_augment_train_batch "
            "would never run. Add --unfreeze_from."
        )
    texts = {f"Train.{name}": _code(getattr(trainer, name), trainer, set()) for name in names}
    texts[_AUGMENTATION] = augmented = _augmented()
    if augmented != _augmented():
        raise UserError(
            "The augmentation in cifar10_input.py gave two results for one step, so the run could "
            "not be repeated. Call np.random each time, and keep no generator of your own."
        )
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def has_other_batches(code: dict[str, str] | None) -> bool:
    """Whether a run with these digests made its batches otherwise than the code now does."""
    if not code:
        return False
    return f"Train.{CALLED[0]}" in code or code[_AUGMENTATION] != digests(None, [])[_AUGMENTATION]


def _augmented() -> str:
    """The next random numbers are part of it, because they betray an edit that seldom acts."""
    with Step(0, 0).drawing():
        images = cifar10_input.TrainData(InMemory(fixed_images(32, 24), np.zeros(24)), 2)[:]
        augmented = cifar10_input.random_crop_and_flip(images, 2)
        crop = np.multiply(cifar10_input.random_photo_crop(), 100)
        values = np.append(cifar10_input.after_cropping(augmented, np.zeros(24)).inputs, crop)
        values = np.append(values, [1e6 * np.random.random(), 1e6 * random.random()])
    return np.rint(values).astype(np.int64).tobytes().hex()


def _code(function: Any, trainer: Any, seen: set[Any]) -> str:
    """Its source without comments, the constants that it reads, and the helpers in its file."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):  # It was typed at a prompt.
        return ""
    seen.add(function)
    outer = inspect.getclosurevars(function)
    values = {**function.__globals__, **outer.nonlocals}
    values |= {f"self.{name}": inspect.getattr_static(trainer, name) for name in dir(trainer)}
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)]
    counters = {ast.unparse(node) for node in uses if isinstance(node.ctx, ast.Store)}
    parts = [ast.unparse(tree)]
    for name in sorted({ast.unparse(node) for node in uses} - counters):
        if isinstance(value := values.get(name), numbers.Number | str | tuple):
            parts.append(f"{name}={value}" if " at 0x" not in str(value) else name)
        elif (
            inspect.isfunction(value)
            and value not in seen
            and value.__module__ == function.__module__
        ):
            parts.append(_code(value, trainer, seen))
    return "\n".join(parts)


def check_graph(settings: Settings, rate: tf.Tensor, cluster: Cluster) -> None:
    """Refuses a setting that would be announced, and that the graph as it was built ignores."""
    if settings.precision not in ("auto", cluster.arithmetic()):
        raise UserError(
            f"--precision={settings.precision} would have no effect: the network's body must "
            "begin with tf.cast(images, mode.dtype)."
        )
    for name in filter(settings.is_chosen, ("optimizer", "momentum")):
        if not rate.graph.get_collection(APPLIED):
            raise UserError(
                f"Your train_operation replaces {name}={getattr(settings, name)}, for which the "
                "other settings were chosen. Leave that out, and the recipe that sets it."
            )
    if not rate.consumers():
        note("Your train_operation ignores self.lr_placeholder, and so --init_lr and its schedule.")


@contextlib.contextmanager
def explaining(settings: Settings, size: int, dtype: str) -> Iterator[None]:
    """The network has been built once already, in float32 and at its full size."""
    try:
        yield
    except (TypeError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        if size != settings.image_size:
            way_on = f"images of {size} px ({cause}). Add --small_images=, with nothing after it"
        elif dtype != "float32":
            way_on = f"{dtype} ({cause}). Use tf.cast(weight, x.dtype), or add --precision=float32"
        else:
            raise
        raise UserError(f"This network cannot be trained on {way_on}.") from error


def checked(
    batch: Any, shape: list[int], network: Network, *, thoroughly: bool
) -> tuple[np.ndarray, np.ndarray]:
    """What generate_augment_train_batch has returned, if it can be trained on."""
    images, labels = np.asarray(batch[0], np.float32), np.asarray(batch[1])
    subject = "generate_augment_train_batch must return"
    if list(images.shape) != shape or list(labels.shape) != shape[:1]:
        raise UserError(
            f"{subject} images of shape {shape} and one class number for each, but the shapes are "
            f"{list(images.shape)} and {list(labels.shape)}."
        )
    if not np.isin(labels, np.arange(network.num_classes)).all():
        raise UserError(f"{subject} whole labels from 0 to {network.num_classes - 1}.")
    if thoroughly and images.std() < 2 and (images % 1).any() and not whitens(network):
        raise UserError(
            f"{subject} pixels of 0 to 255, but these look normalised. {network.title} normalises "
            "them itself."
        )
    return images, labels


def check_choice(step: Step, train_labels: np.ndarray, labels: np.ndarray) -> None:
    """With --skip_learnt, a step's results must be credited to the images that it trained on."""
    mine = slice(step.worker * len(labels), (step.worker + 1) * len(labels))
    is_whole = step.choice and len(step.choice.taken) == step.workers * len(labels)
    if not (step.choice and is_whole and (train_labels[step.choice.taken[mine]] == labels).all()):
        raise UserError(
            "Your generate_augment_train_batch picks its own images or labels, so none can be "
            "skipped. Add --skip_learnt=0, or return those of batches.rows(len(train_labels), "
            "train_batch_size), in that order."
        )
