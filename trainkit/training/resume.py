"""Decides what a training command continues from, and refuses changes that would spoil a run."""

from pathlib import Path
from typing import Any

from hyper_parameters import FLAGS, Settings
from trainkit.console import note
from trainkit.data import folder
from trainkit.data.dataset import Dataset
from trainkit.errors import UserError
from trainkit.model import loading, weights_file
from trainkit.nn.network import Network
from trainkit.runs.checkpoint import NEXT_STEP, Checkpoint, as_stored
from trainkit.runs.run import Run
from trainkit.runtime import arithmetic
from trainkit.settings import is_path, trains_head_only, used
from trainkit.training.schedules import depends_on_length

# These say how and where one command ran. --is_use_ckpt does not repeat them.
_NOT_REPEATED = (
    "version",
    "is_use_ckpt",
    "ckpt_path",
    "data_dir",
    "num_replicas",
    "allow_open_port",
)


def checkpoint_to_continue(settings: Settings, run: Run) -> tuple[Checkpoint | None, str]:
    """Returns the checkpoint, if any, and a digest of the one that the run first came from."""
    newest = run.newest_checkpoint(lambda prefix: loading.load(prefix, settings.model))
    origin = newest.description.origin if newest else ""
    if newest and not newest.description.settings:
        raise UserError(
            f"Another program wrote {newest.source}. To continue from it, add --is_use_ckpt "
            f"--ckpt_path={newest.source} --version={run.unused_version()}."
        )
    if not settings.is_use_ckpt or not settings.ckpt_path:
        if settings.is_use_ckpt and not newest:
            raise UserError(
                f"--is_use_ckpt finds no checkpoint in {run.folder}. Name a run with --version, "
                "or a checkpoint with --ckpt_path."
            )
        return newest, origin

    if (path := settings.ckpt_path).startswith("pretrained:") or weights_file.is_one(path):
        raise UserError(f"{path} is weights alone. Use --init_from={path}.")
    named = loading.load(path, settings.model, loading.given_size(settings))
    if not newest:
        if NEXT_STEP not in named.state:
            raise UserError(f"{named.source} holds no step to continue. Use --init_from.")
        return named, named.digest()
    # The same command again: the run has branched from that checkpoint, and has moved on since.
    is_origin = named.digest() == origin and not Path(named.source).parent.samefile(run.folder)
    if not is_origin and named.digest() != newest.digest():
        raise UserError(
            f"{run.folder} has a history of its own, up to {newest.source}, which would be lost.\n"
            f"To continue from {named.source}, add --version={run.unused_version()}."
        )
    return newest, origin


def repeated_flags(checkpoint: Checkpoint) -> dict[str, Any]:
    names = set(checkpoint.description.given).difference(_NOT_REPEATED)
    return {name: value for name, value in checkpoint.settings.items() if name in names}


def differences(earlier: Checkpoint, settings: Settings) -> dict[str, str]:
    """For each setting that differs from the earlier run's, a phrase that says how."""
    before, phrases = earlier.settings, {}
    for name, value in used(settings).items():
        # A run that is older than a flag had, at best, the flag's default.
        usage, is_chosen = FLAGS.declared[name], settings.is_chosen(name)
        was = before.get(name, usage.default if is_chosen and not is_path(name, value) else value)
        if was != value and name not in _NOT_REPEATED and before:
            phrases[name] = f"{name} was {was!r} and is now {value!r}"
    return phrases


def code_differences(earlier: Checkpoint, code: dict[str, str]) -> list[str]:
    before = code if earlier.description.code is None else earlier.description.code
    return [f"{name} has changed" for name in before | code if before.get(name) != code.get(name)]


def check_architecture(held: Checkpoint, settings: Settings, network: Network, advice: str) -> None:
    asked = {"model": settings.model, "variant": settings.variant, **vars(network)}
    for name, value in held.description.architecture().items():
        if as_stored(asked.get(name)) != value and name in held.description.fields | used(settings):
            raise UserError(
                f"{held.source} holds a {held.description.network().title} ({name}={value}), but "
                f"this command asks for {asked.get(name)}.\n{advice}"
            )


def new_run_advice(run: Run) -> str:
    return f"To start a new run and keep that one, add --version={run.unused_version()}."


def check_settings(
    earlier: Checkpoint, settings: Settings, code: dict[str, str], run: Run
) -> list[str]:
    """Refuses what differs from the saved run, or returns it if --is_use_ckpt allows it."""
    changes = differences(earlier, settings)
    lengths = [changes[name] for name in ("epochs", "train_steps") if name in changes]
    if lengths and (earlier.settings.get("epochs") or depends_on_length(settings)):
        raise UserError(
            f"The schedule of {earlier.source} depends on the run's length, so that cannot "
            f"change: {lengths[0]}.\nTo train on from its weights, use "
            f"--init_from={earlier.source} --version={run.unused_version()}."
        )
    spoiling = [text for name, text in changes.items() if FLAGS.declared[name].affects_result]
    edits = [] if spoiling else code_differences(earlier, code)  # A setting can look like an edit.
    if (spoiling or edits) and not settings.is_use_ckpt:
        raise UserError(
            f"{run.folder} holds a run with other settings: {'; '.join(spoiling or edits)}.\n"
            f"{new_run_advice(run)} To continue it with the flags that it had, or with changes, "
            "add --is_use_ckpt."
        )
    if (changes or edits) and settings.train_steps > earlier.next_step:
        note(f"Changed: {'; '.join([*changes.values(), *edits])}.")
    # A checkpoint keeps these, and must hold no path.
    names = [name for name in changes if FLAGS.declared[name].affects_result]
    values = [(name, (earlier.settings.get(name), getattr(settings, name))) for name in names]
    return [
        f"{name} has changed" if any(is_path(name, value) for value in both) else changes[name]
        for name, both in values
    ] or edits


def check_data(earlier: Checkpoint, dataset: Dataset, settings: Settings, run: Run) -> list[str]:
    held = earlier.description
    if (dataset.class_names, settings.image_size) != (held.class_names, held.fields["image_size"]):
        what = "image_size" if dataset.class_names == held.class_names else "set of classes"
        raise UserError(
            f"{earlier.source} was trained with another {what}. To start from its weights, use "
            f"--init_from={earlier.source} --version={run.unused_version()}."
        )
    if held.fingerprint not in ("", dataset.fingerprint):
        change = earlier.private.photos and folder.describe_change(
            earlier.private.photos, dataset.photos
        )
        message = f"The data in {settings.data_dir} has changed{f': {change}' if change else ''}."
        if earlier.next_step >= _planned_steps(earlier, settings) or trains_head_only(settings):
            raise UserError(
                f"{message}\n{earlier.source} has learnt the data as it was. To train on this "
                f"data, add --version={run.unused_version()}"
                f"{', and leave out --is_use_ckpt' * settings.is_use_ckpt}."
            )
        if not settings.is_use_ckpt:
            raise UserError(
                f"{message}\n{new_run_advice(run)} To continue on this data, add --is_use_ckpt."
            )
        note(message)
        return ["the data has changed"]
    return []


def _planned_steps(earlier: Checkpoint, settings: Settings) -> int:
    """A length in epochs cannot change, and one in steps can be raised."""
    return (loading.planned_steps(earlier) or 0) if settings.epochs else settings.train_steps


def note_other_hardware(earlier: Checkpoint, settings: Settings, replicas: int) -> None:
    if (before := earlier.description.replicas) != replicas:
        note(
            f"The run had {before} replica(s) and now has {replicas}. Batch norm works per "
            "replica, so the result will not be bit-identical to that of an unchanged run."
        )
    was, now = earlier.description.arithmetic, arithmetic(settings.precision)
    if settings.precision == "auto" and was != now and earlier.settings:
        past = f"was in {was}" if was else "did not record its precision"
        note(f"--precision=auto chooses {now} here, but the run so far {past}.")
