"""Decides what a training command continues from, and refuses changes that would spoil a run."""

import hashlib
import json
from pathlib import Path
from typing import Any

from cifar10_app import restore
from cifar10_app.restore import Restored
from hyper_parameters import Settings, UserError
from trainkit import checkpoints
from trainkit.console import note
from trainkit.data import folder
from trainkit.data.dataset import Dataset
from trainkit.run import Run

# These say how and where one command ran. --is_use_ckpt does not repeat them.
_NOT_REPEATED = ("version", "is_use_ckpt", "ckpt_path", "data_dir", "num_replicas")


def checkpoint_to_continue(settings: Settings, run: Run) -> tuple[Restored | None, str]:
    """Returns the checkpoint, if any, and a digest of the one that the run first came from."""
    newest_path = run.newest_checkpoint()
    newest = restore.load(newest_path) if newest_path else None
    origin = newest.description.get("origin", "") if newest else ""
    if newest and not newest.description:
        raise UserError(
            f"Another program wrote {newest_path}. To continue from it, add --is_use_ckpt "
            f"--ckpt_path={newest_path} --version={run.unused_version()}."
        )
    if not settings.is_use_ckpt or not settings.ckpt_path:
        if settings.is_use_ckpt and not newest:
            raise UserError(
                f"--is_use_ckpt finds no checkpoint in {run.folder}. Name a run with --version, "
                "or a checkpoint with --ckpt_path."
            )
        return newest, origin

    if settings.ckpt_path.startswith("pretrained:"):
        raise UserError(
            f"{settings.ckpt_path} is weights alone. Use --init_from={settings.ckpt_path}."
        )
    named = restore.load(settings.ckpt_path)
    if not newest:
        if checkpoints.NEXT_STEP not in named.checkpoint.arrays:
            raise UserError(
                f"{named.checkpoint.source} holds no step to continue. Use --init_from."
            )
        return named, _digest(named)
    # The same command again: the run has branched from that checkpoint, and has moved on since.
    is_origin = _digest(named) == origin and not _is_in(named, run.folder)
    if not is_origin and _digest(named) != _digest(newest):
        raise UserError(
            f"{run.folder} has a history of its own, up to {newest_path}, which would be lost.\n"
            f"To continue from {named.checkpoint.source}, add --version={run.unused_version()}."
        )
    return newest, origin


def _is_in(restored: Restored, run_folder: Path) -> bool:
    return Path(restored.checkpoint.source).parent.samefile(run_folder)


def _digest(restored: Restored) -> str:
    digest = hashlib.sha256()
    for array in restored.checkpoint.weights.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def repeated_flags(restored: Restored) -> dict[str, Any]:
    given = restored.description.get("given", {})
    return {name: value for name, value in given.items() if name not in _NOT_REPEATED}


def differences(before: dict[str, Any], settings: Settings) -> dict[str, str]:
    """For each training setting that differs from `before`, a phrase that says how."""
    now = json.loads(json.dumps(settings.for_training()))  # As if it had been stored.
    return {
        name: f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in now.items()
        if before.get(name, value) != value and name not in _NOT_REPEATED
    }


def check_architecture(restored: Restored, settings: Settings, advice: str) -> None:
    net = restored.architecture
    for name, value in net.settings().items():
        if getattr(settings, name) != value:
            raise UserError(
                f"{restored.checkpoint.source} holds a {net.title} ({name}={value}), but this "
                f"command asks for {getattr(settings, name)}.\n{advice}"
            )


def new_run_advice(run: Run) -> str:
    return f"To start a new run and keep that one, add --version={run.unused_version()}."


def check_settings(restored: Restored, settings: Settings, run: Run) -> None:
    """Refuses what differs from the saved run, or lists it if --is_use_ckpt allows it."""
    check_architecture(restored, settings, new_run_advice(run))
    before = restored.description.get("settings", {})
    changes = differences(before, settings)
    length_was_fixed = before.get("epochs") or before.get("schedule") == "linear"
    if length_was_fixed and (
        lengths := [changes[n] for n in ("epochs", "train_steps") if n in changes]
    ):
        raise UserError(
            f"The schedule of {restored.checkpoint.source} depends on the run's length, so that "
            f"cannot change: {lengths[0]}.\nTo train on from its weights, use "
            f"--init_from={restored.checkpoint.source} --version={run.unused_version()}."
        )
    spoiling = [text for name, text in changes.items() if settings.affects_result(name)]
    if spoiling and not settings.is_use_ckpt:
        raise UserError(
            f"{run.folder} holds a run with other settings: {'; '.join(spoiling)}.\n"
            f"{new_run_advice(run)} To continue it with the flags that it had, or with changes, "
            "add --is_use_ckpt."
        )
    if changes:
        note(f"Changed: {'; '.join(changes.values())}.")


def check_data(restored: Restored, dataset: Dataset, settings: Settings, run: Run) -> None:
    net, description = restored.architecture, restored.description
    if (dataset.class_names, settings.image_size) != (net.class_names, net.image_size):
        what = "image_size" if dataset.class_names == net.class_names else "set of classes"
        raise UserError(
            f"{restored.checkpoint.source} was trained with another {what}. To start from its "
            f"weights, use --init_from={restored.checkpoint.source} "
            f"--version={run.unused_version()}."
        )
    if description.get("fingerprint", dataset.fingerprint) != dataset.fingerprint:
        change = folder.describe_change(description["photos"], dataset.photos)
        message = f"The data in {settings.data_dir} has changed{': ' + change if change else ''}."
        if not settings.is_use_ckpt:
            raise UserError(
                f"{message}\n{new_run_advice(run)} To continue on this data, add --is_use_ckpt."
            )
        note(message)
