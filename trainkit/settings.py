"""From the defaults, the tables and the flags to one checked Settings."""

import dataclasses
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parameters import (
    FLAGS,
    MODEL_DEFAULTS,
    OPTIMIZER_DEFAULTS,
    PHOTO_DEFAULTS,
    RECIPES,
    Settings,
)
from trainkit.data.sources import with_kind
from trainkit.errors import UserError
from trainkit.flags import COUNT, PATH, SomeOf
from trainkit.nn.network import ORIGINAL_RESNET, Network, is_users, look_up
from trainkit.training.schedules import rate_depends_on

Values = Mapping[str, Any]

_DECAY_STEPS = ("decay_step0", "decay_step1")
_AUGMENTING = ("augment", "padding_size", "augmentation", "small_images")
_LENGTHS = {"epochs", "train_steps"}
_NETWORK_FIELDS = {
    "num_residual_blocks": "the ResNet's",
    "width": "the ResNet's",
    "block": "the ResNet's",
    "initializer": "the ResNet's",
    "normalization": "the ResNet's",
    "depth_multiplier": "Inception's",
}
_CONDITIONS: dict[str, Callable[[Values], bool]] = {
    "on_photos": lambda values: values["dataset"] == "folder",
    "if_unfrozen": lambda values: bool(values["unfreeze_from"]),
}
# A flag of one command, and the flag that does its job in the others.
_COUNTERPARTS = {
    "ckpt_path": "--test_ckpt_path",
    "init_from": "--test_ckpt_path",
    "test_ckpt_path": "--init_from, or --is_use_ckpt with --ckpt_path",
    "train_batch_size": "--test_batch_size",
    "validation_batch_size": "--test_batch_size",
    "test_batch_size": "--validation_batch_size",
}


def for_use(command: str, typed: Values, assigned: Values) -> Settings:
    """The settings of a command other than train. What is left, the checkpoint decides."""
    values = _checked(with_kind({**assigned, **typed}), command)
    # A script assigns these two for its training, and may then open another checkpoint.
    given = values.keys() - {"model", "image_size"} | typed.keys()
    return Settings(**_defaults(command) | values, given=given)


def resolve(flags: Values, kept: Sequence[Values] = (), repeated: Values | None = None) -> Settings:
    """The settings of a training run.

    A checkpoint can add two things: `kept` values, which beat the tables, and the `repeated`
    flags of an earlier command, which count as given.
    """
    defaults, given = _defaults("train"), _checked(flags, "train")
    superseded = _LENGTHS if _LENGTHS & given.keys() else ()
    given = {k: v for k, v in _remembered(repeated or {}).items() if k not in superseded} | given
    kept = [_remembered(layer) for layer in kept]
    tables = _tables(defaults, _merged(*kept, given))

    values, written_for = dict(defaults), dict[str, Values]()
    for layer in (*tables, *kept, given):
        if layer.get("epochs"):  # Decay steps from earlier layers keep their place in the run.
            written_for = {name: dict(values) for name in _DECAY_STEPS} | written_for
        elif _LENGTHS & layer.keys():
            written_for, values["epochs"] = {}, 0.0
        written_for = {name: run for name, run in written_for.items() if name not in layer}
        values |= layer
    if values["dataset"] == "folder":
        values["padding_size"] = 0
    if values["freeze_body"] and not values["unfreeze_from"] and "small_images" not in given:
        values["small_images"] = ""

    def changed_by(layers: Sequence[Values], before: Values, later: Values) -> list[str]:
        new, beaten = _merged(*layers), {*later, *(_LENGTHS if _LENGTHS & later.keys() else ())}
        return [k for k in new if k not in beaten and values[k] == new[k] != before[k]]

    return Settings(
        **values,
        given=given.keys(),
        from_tables=changed_by(tables, defaults, _merged(*kept, given)),
        from_checkpoint=changed_by(kept, _merged(defaults, *tables), given),
        written_for=written_for,
    )


def _tables(defaults: Values, later: Values) -> list[Values]:
    """What the data, the model and the recipe change, in that order."""
    name = later.get("recipe", defaults["recipe"])
    recipe = _table(RECIPES[name], f"the recipe {name}")
    chosen = _merged(defaults, recipe[""], later)
    model = _table(MODEL_DEFAULTS.get(chosen["model"], {}), "MODEL_DEFAULTS")
    photos = {"on_photos": _checked(PHOTO_DEFAULTS, "train", "PHOTO_DEFAULTS")}
    holding = ["", *(condition for condition, holds in _CONDITIONS.items() if holds(chosen))]
    tables = [table[key] for table in (photos, model, recipe) for key in holding if key in table]
    if chosen["optimizer"] != recipe[""].get("optimizer"):
        tables.append(
            _checked(OPTIMIZER_DEFAULTS.get(chosen["optimizer"], {}), "train", "OPTIMIZER_DEFAULTS")
        )
    network = look_up(chosen["model"], _merged(defaults, *tables, later)["variant"])
    own = {name: value for name, value in network.own_defaults().items() if name in defaults}
    return [_checked(own, "train", network.__name__), *tables]


def _table(table: Values, origin: str) -> dict[str, Values]:
    """Its values by their condition. Those under "" always apply."""
    if "recipe" in table:
        raise UserError(f"In {origin}: to build on another, write **RECIPES['name'] in its place.")
    parts = {"": {name: value for name, value in table.items() if name not in _CONDITIONS}}
    parts |= {condition: table[condition] for condition in _CONDITIONS if condition in table}
    return {condition: _checked(values, "train", origin) for condition, values in parts.items()}


def _merged(*layers: Values) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.items()}


def _defaults(command: str) -> dict[str, Any]:
    flags = FLAGS.of_command(command).items()
    return {k: _value(k, f.default, f"In hyper_parameters.py, the default {k}") for k, f in flags}


def _remembered(stored: Values) -> dict[str, Any]:
    """Without the flags that are gone, and without a module that only a checkpoint names."""
    known = {name: value for name, value in stored.items() if name in FLAGS.of_command("train")}
    if is_users(known.get("model", "")):
        del known["model"]
    return {name: _value(name, value, f"The run's {name}") for name, value in known.items()}


def _checked(values: Values, command: str, origin: str = "") -> dict[str, Any]:
    prefix = f"In {origin}, " if origin else "--"
    for name in values:
        if name not in FLAGS.declared:
            raise FLAGS.unknown(name, origin)
        if command not in (commands := FLAGS.declared[name].commands.split()):
            other = _COUNTERPARTS.get(name)
            advice = f" For {command}, use {other}." if other and command != "export" else ""
            raise UserError(f"{prefix}{name} is for {', '.join(commands)}, not {command}.{advice}")
    if values.get("epochs") and "train_steps" in values:
        raise UserError(f"{prefix}train_steps and epochs both set the length; give one of the two.")
    return {name: _value(name, value, prefix + name) for name, value in values.items()}


def _value(name: str, value: Any, subject: str) -> Any:
    """Takes NumPy's numbers and paths too, which a sweep is likely to give."""
    usage = FLAGS.declared[name]
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and (usage.kind is float or (usage.kind is int and value % 1 == 0)):
        value = usage.kind(value)
    if type(value) is not usage.kind:
        raise UserError(f"{subject} cannot be {value!r}: its type is {usage.kind.__name__}.")
    if usage.limit and not usage.limit.allows(value):
        raise UserError(f"{subject} must be {usage.limit.text}, but it is {value!r}.")
    return usage.limit.in_order(value) if isinstance(usage.limit, SomeOf) else value


def in_steps(settings: Settings, epoch_size: int, batch_size: int) -> Settings:
    """Turns `epochs` into train_steps, and moves the decay steps that go with it."""

    def length(epochs: float, batch_size: int, train_steps: int) -> int:
        return math.ceil(epochs * epoch_size / batch_size) if epochs else train_steps

    steps = length(settings.epochs, batch_size, settings.train_steps)
    if not COUNT.allows(steps):
        raise UserError(
            f"--epochs={settings.epochs:g} is {steps:.3g} steps. The most is 2147483647."
        )
    moved = {
        name: run[name]
        * steps
        // length(run["epochs"], run["train_batch_size"], run["train_steps"])
        for name, run in settings.written_for.items()
    }
    return dataclasses.replace(settings, train_steps=steps, **moved)


def is_path(name: str, value: Any) -> bool:
    """Such a setting stays out of checkpoints."""
    if not isinstance(value, str) or not value or value.startswith("pretrained:"):
        return False
    return FLAGS.declared[name].limit is PATH or "/" in value or "\\" in value


def trains_head_only(settings: Settings) -> bool:
    return settings.freeze_body and not settings.unfreeze_from


def why_unused(settings: Settings, name: str) -> str | None:
    """Says why training with these settings would ignore one of them, if it would."""
    model, on_photos = settings.model, settings.dataset == "folder"
    if name in _NETWORK_FIELDS and name not in look_up(model, settings.variant).field_names():
        return f"it is {_NETWORK_FIELDS[name]}, and {model} has no such field"
    if name in _NETWORK_FIELDS and name in look_up(model, settings.variant).unused_fields():
        return f"{look_up(model, settings.variant).__name__} has its own"
    if name == "initializer" and settings.init_from:
        return "the weights come from --init_from"
    if name == "momentum" and settings.optimizer == "muon":
        return "Muon has its own"
    if name == "variant" and is_users(model):
        return f"{model} names the class already"
    if name in ("lr_decay_factor", *_DECAY_STEPS) and name not in rate_depends_on(settings):
        return f"the schedule is {settings.schedule}, which has no decay steps"
    if name == "unfreeze_from" and not settings.freeze_body:
        return "it needs --recipe=finetune, or --freeze_body"
    if name == "ckpt_path" and not settings.is_use_ckpt:
        return "add --is_use_ckpt to continue from it, or use --init_from for its weights alone"
    if name == "data_dir" and settings.dataset == "shapes":
        return "--dataset=shapes is generated"
    if name == "validation_size" and on_photos:
        return "a folder validates on its val/ folder, or else on a fifth of each class"
    if name == "padding_size" and on_photos:
        return "photos are not padded"
    if name in _AUGMENTING and trains_head_only(settings):
        return "a frozen body sees each image once, as it is, unless you add --unfreeze_from"
    if name == "padding_size" and "crop" not in settings.augment:
        return "--augment has no crop"
    if (
        name == "augmentation"
        and "flip" not in settings.augment
        and why_unused(settings, "padding_size")
    ):
        return "--augment has no flip"
    if name == "skip_learnt" and trains_head_only(settings):
        return "a frozen body's head trains on every image"
    if name == "skip_learnt" and ("mixup" in settings.augment or settings.random_labels):
        return "with mixup or --random_labels, a low probability does not mean a hard image"
    if name == "skip_learnt" and 0 < settings.train_size <= settings.train_batch_size:
        return "one batch holds all the training images"
    if name == "cache_gb" and not settings.freeze_body:
        return "only a frozen body has features to keep"
    return None


def used(settings: Settings) -> dict[str, Any]:
    """The settings that a training run uses, which are the ones that it records."""
    names = [name for name in FLAGS.of_command("train") if not why_unused(settings, name)]
    return {name: getattr(settings, name) for name in names}


def refuse_unused(settings: Settings) -> None:
    for name in settings.given:
        if reason := why_unused(settings, name):
            raise UserError(f"--{name} would have no effect: {reason}.")


def of_run(stored: Values) -> Settings:
    """A run's recorded settings. What it did not use has its default."""
    known = {field.name for field in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in stored.items() if name in known})
    return settings if "padding_size" in stored else dataclasses.replace(settings, padding_size=0)


def network_of(
    settings: Settings, num_classes: int = 10, head_inputs: Sequence[str] = ()
) -> Network:
    kind = look_up(settings.model, settings.variant)
    fields = {
        name: getattr(settings, name) for name in kind.field_names() if name in FLAGS.declared
    }
    fields |= {name: ORIGINAL_RESNET[name] for name in kind.unused_fields()}
    try:
        network = kind(num_classes=num_classes, head_inputs=tuple(head_inputs), **fields)
        json.dumps(vars(network))
    except TypeError as error:
        raise UserError(
            f"Each field of {kind.__name__} must be a setting or have a default, and must be a "
            f"number, a string or a tuple of them: {error}."
        ) from error
    for name, value in vars(network).items():
        if isinstance(value, str) and (os.path.isabs(value) or value.startswith("~")):
            raise UserError(
                f"The field {name} of {kind.__name__} is a path, which every checkpoint would "
                "hold. Make it a flag, and read it as FLAGS.name."
            )
    return network
