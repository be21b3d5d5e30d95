"""Every flag and recipe. Edit a default here, or give it on the command line.

Later values win: the defaults in this file < the tables under "Recipes" < flags that you give.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from absl import flags

__all__ = ["FLAGS", "test_dir", "train_dir"]

# Our own registry, marked as parsed, so that scripts and notebooks need no app.run.
FLAGS = flags.FlagValues()
FLAGS.mark_as_parsed()

test_dir = "testdata/"  # What `predict` classifies when it is given no path.
train_dir: str  # 'logs_<version>/'. Computed on each access, by __getattr__ below.


class UserError(Exception):
    """A mistake that the user can mend. Commands print it as one message."""


class Limit(NamedTuple):
    text: str
    allows: Callable[[Any], bool]


class Usage(NamedTuple):
    """Which commands take a flag, which values are legal, and whether it changes the weights."""

    group: str
    commands: tuple[str, ...]
    limit: Limit | None
    affects_result: bool


POSITIVE = Limit("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Limit("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Limit("between 0 and 1", lambda value: 0 <= value <= 1)
COUNT = Limit("between 1 and 2147483647", lambda value: 0 < value < 2**31)
INDEX = Limit("between 0 and 2147483647", lambda value: 0 <= value < 2**31)
NAME = Limit("a name without slashes", lambda value: bool(value) and not set(value) & set("/\\"))
COMMANDS = ("train", "eval", "predict", "export")
USAGE: dict[str, Usage] = {}


def _group(title: str, *, commands: str = "train", affects_result: bool = False) -> Any:
    """Returns a function that defines the flags of one section of --help."""

    def define(
        kind: type | list[str],
        name: str,
        default: Any,
        help_text: str,
        limit: Limit | None = None,
        *,
        commands: str = commands,
        affects_result: bool = affects_result,
    ) -> None:
        if isinstance(kind, list):
            flags.DEFINE_enum(name, default, kind, help_text, FLAGS)
        else:
            definers: dict[type, Any] = {
                str: flags.DEFINE_string,
                int: flags.DEFINE_integer,
                float: flags.DEFINE_float,
                bool: flags.DEFINE_boolean,
            }
            definers[kind](name, default, help_text, flag_values=FLAGS)
        USAGE[name] = Usage(title, tuple(commands.split()), limit, affects_result)

    return define


# Flags: type, name, default, help, legal values. ------------------------------------------------
# fmt: off

flag = _group("The run")
flag(str, "version", "test_110", "Names the run. It lives in logs_<version>/.",
     NAME, commands="train eval predict export")
flag(["classic", "fast", "finetune"], "recipe", "classic",
     "classic is the original's. fast is the quickest way to a good ResNet. finetune puts a new "
     "head on ImageNet weights.", affects_result=True)
flag(int, "seed", 0, "Decides the first weights, the data order, augmentation and dropout.",
     INDEX, affects_result=True)
flag(int, "report_freq", 391, "Steps between validations and reports.", COUNT)
flag(float, "train_ema_decay", 0.95, "Decay of the averaged training curves.", FRACTION)
flag(bool, "is_full_validation", False, "Validate on every image, not on one random batch.")
flag(int, "validation_batch_size", 250, "Images in a validation batch.", COUNT)

flag = _group("Data", affects_result=True)
flag(["cifar10", "cifar100", "folder", "shapes"], "dataset", "cifar10",
     "folder is your own photos, one folder a class. shapes is synthetic and built in.",
     commands="train eval")
flag(str, "data_dir", "cifar10_data", "Where the data is, or is downloaded to.",
     commands="train eval predict export", affects_result=False)
flag(int, "validation_size", 0,
     "Training images to hold out for validation. 0 validates on the test set.", INDEX)
flag(int, "padding_size", 2, "Pixels added on each side before the random crop.",
     Limit("between 0 and 32", lambda value: 0 <= value <= 32))

flag = _group("The network", affects_result=True)
flag(["resnet", "inception_v3"], "model", "resnet", "The network to train.")
flag(int, "num_residual_blocks", 5, "The ResNet's n. It has 6n+2 layers.", COUNT)
flag(int, "width", 16, "Channels of the ResNet's first stage. Each later stage doubles them.",
     Limit("even and above 0", lambda value: value > 0 and value % 2 == 0))
flag(float, "depth_multiplier", 1.0, "Scales Inception's channel counts.", POSITIVE)
flag(int, "image_size", 32,
     "Pixels a side. Inception takes 107 to 330; the ResNet, on folders, a multiple of 4.", COUNT)

flag = _group("Training", affects_result=True)
flag(int, "train_steps", 80000, "Updates to run. Raise it to extend a run.",
     COUNT, affects_result=False)
flag(float, "epochs", 0, "The length in epochs, in place of train_steps. Scales the schedule.",
     NOT_NEGATIVE)
flag(int, "train_batch_size", 128, "Images in a batch, over all devices together.", COUNT)
flag(float, "init_lr", 0.1, "The learning rate at the start.", POSITIVE)
flag(float, "lr_decay_factor", 0.1, "Multiplies the rate after each decay step.", FRACTION)
flag(int, "decay_step0", 40000, "The rate first drops after this step.", INDEX)
flag(int, "decay_step1", 60000, "The rate drops again after this step.", INDEX)
flag(float, "weight_decay", 0.0002, "Scale of the L2 penalty.", NOT_NEGATIVE)
flag(["float32", "bfloat16", "auto"], "precision", "float32",
     "Arithmetic of the training step. auto is bfloat16 where the CPU has it natively.")

flag = _group("Checkpoints")
flag(float, "checkpoint_secs", 600, "Seconds between timed checkpoints.", NOT_NEGATIVE)
flag(bool, "is_use_ckpt", False, "Continue a run on purpose, even with changed settings.")
flag(str, "ckpt_path", "", "What is_use_ckpt continues from. Empty: the run's newest checkpoint.")
flag(str, "init_from", "",
     "Start from these weights: a run, a checkpoint, pretrained:cifar10 or pretrained:imagenet.",
     affects_result=True)
flag(str, "unfreeze_from", "",
     "With finetune, also train the layers from this end point on, such as Mixed_7b.",
     affects_result=True)

flag = _group("Several devices")
flag(int, "num_replicas", 1, "Local devices that share each batch.",
     Limit("between 1 and 1024", lambda value: 1 <= value <= 1024))
flag(int, "worker_timeout_secs", 300, "With TF_CONFIG, how long to wait for a silent worker.",
     Limit("between 1 and 86400", lambda value: 1 <= value <= 86400))

flag = _group("Using a model", commands="eval predict export")
flag(str, "test_ckpt_path", "",
     "A run, a checkpoint, pretrained:cifar10 or pretrained:imagenet. Empty: the run's newest.")
flag(int, "test_batch_size", 125, "Images in a batch.", COUNT, commands="eval predict")
flag(bool, "json", False, "Print JSON.", commands="eval predict")
flag(bool, "batch_statistics", False, "Normalise by each batch, as the original does.",
     commands="eval")
flag(bool, "tta", False, "Average over flips and one-pixel shifts.", commands="eval")
flag(int, "top_k", 1, "Classes to print for each image.", COUNT, commands="predict")
flag(["saved_model", "tflite", "onnx"], "format", "saved_model", "What to export.",
     commands="export")
flag(str, "output", "", "For eval, a folder for pictures. For export, the path to create.",
     commands="eval export")

# fmt: on

# Recipes: what each choice changes in the defaults above, applied in this order. -----------------

MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "resnet": {},
    "inception_v3": {
        "variant": "slim",
        "image_size": 107,
        "train_batch_size": 64,
        "validation_batch_size": 100,
        "init_lr": 0.02,
        "weight_decay": 4e-5,
    },
}

RECIPES: dict[str, dict[str, Any]] = {
    "classic": {},
    "fast": {
        "variant": "fast",
        "num_residual_blocks": 1,
        "width": 48,
        "epochs": 13,
        "train_batch_size": 256,
        "optimizer": "muon",
        "schedule": "linear",
        "init_lr": 0.09,
        "weight_decay": 0.0,
        "label_smoothing": 0.2,
        "small_images": ((0.6, 0.75),),
        "augmentation": "alternating",
        "precision": "auto",
    },
    "finetune": {
        "init_from": "pretrained:imagenet",
        "epochs": 20,
        "train_batch_size": 32,
        "schedule": "linear",
        "init_lr": 0.01,
    },
}

# Folders are small beside CIFAR, and need smaller batches to get enough steps.
FOLDER_DEFAULTS: dict[str, dict[str, Any]] = {
    "resnet": {"epochs": 30, "train_batch_size": 32, "report_freq": 50},
    "inception_v3": {
        "epochs": 30,
        "train_batch_size": 16,
        "validation_batch_size": 32,
        "report_freq": 50,
        "image_size": 299,
    },
}


# From flags to one frozen value. There is nothing to edit below. ---------------------------------


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every flag's final value, and the options that only a recipe or a checkpoint sets."""

    version: str
    recipe: str
    seed: int
    report_freq: int
    train_ema_decay: float
    is_full_validation: bool
    validation_batch_size: int
    dataset: str
    data_dir: str
    validation_size: int
    padding_size: int
    model: str
    num_residual_blocks: int
    width: int
    depth_multiplier: float
    image_size: int
    train_steps: int
    epochs: float
    train_batch_size: int
    init_lr: float
    lr_decay_factor: float
    decay_step0: int
    decay_step1: int
    weight_decay: float
    precision: str
    checkpoint_secs: float
    is_use_ckpt: bool
    ckpt_path: str
    init_from: str
    unfreeze_from: str
    num_replicas: int
    worker_timeout_secs: int
    test_ckpt_path: str
    test_batch_size: int
    json: bool
    batch_statistics: bool
    tta: bool
    top_k: int
    format: str
    output: str

    given: Mapping[str, Any]  # The flags that the user gave.
    overrides: Mapping[str, Any]  # What the recipe tables changed.

    variant: str = "original"  # ResNet: original or fast. Inception: slim or torchvision.
    optimizer: str = "momentum"  # Or muon.
    schedule: str = "steps"  # Or linear, down to zero at the end.
    label_smoothing: float = 0.0
    small_images: tuple[tuple[float, float], ...] = ()  # (until this part of the run, scale)
    augmentation: str = "random"  # Or alternating: reflected padding, a flip every other epoch.

    def for_training(self) -> dict[str, Any]:
        """The settings that a training run uses."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("given", "overrides")
            and (name not in USAGE or "train" in USAGE[name].commands)
            and not self.why_unused(name)
        }

    def affects_result(self, name: str) -> bool:
        if name == "train_steps":
            return self.schedule == "linear"
        return name not in USAGE or USAGE[name].affects_result

    def why_unused(self, name: str) -> str | None:
        """Says why training with these settings would ignore a flag, if it would."""
        if name in ("num_residual_blocks", "width") and self.model != "resnet":
            return "it is the ResNet's; --depth_multiplier scales Inception"
        if name == "depth_multiplier" and self.model == "resnet":
            return "it is Inception's; --num_residual_blocks and --width scale the ResNet"
        if name in ("lr_decay_factor", "decay_step0", "decay_step1") and self.schedule != "steps":
            return f"--recipe={self.recipe} lowers the rate linearly, from --init_lr"
        if name == "unfreeze_from" and self.recipe != "finetune":
            return "it needs --recipe=finetune"
        if name == "ckpt_path" and not self.is_use_ckpt:
            return "add --is_use_ckpt to continue from it, or use --init_from for its weights alone"
        if name == "data_dir" and self.dataset == "shapes":
            return "--dataset=shapes is generated"
        if name == "validation_size" and self.dataset == "folder":
            return "a folder validates on its val/ folder, or else on a fifth of each class"
        if name == "padding_size" and self.dataset == "folder":
            return "photos get random resized crops"
        if name == "padding_size" and self.trains_head_only:
            return "--recipe=finetune augments only with --unfreeze_from"
        if name == "train_steps" and self.epochs:
            return "--epochs sets the length too; give one of the two"
        return None

    @property
    def trains_head_only(self) -> bool:
        return self.recipe == "finetune" and not self.unfreeze_from


def resolve(
    repeated: Mapping[str, Any] | None = None, architecture: Mapping[str, Any] | None = None
) -> Settings:
    """Reads FLAGS into Settings.

    `repeated` holds the flags of an earlier command, which count as given unless given anew.
    `architecture` holds what loaded weights dictate, in place of the defaults.
    """
    architecture = architecture or {}
    names = [field.name for field in dataclasses.fields(Settings) if field.name in USAGE]
    defaults = {name: FLAGS[name].default for name in names}
    given = {name: FLAGS[name].value for name in names if not FLAGS[name].using_default_value}
    lengths = {"epochs", "train_steps"}
    superseded = lengths if lengths & given.keys() else set()
    given = {k: v for k, v in (repeated or {}).items() if k not in superseded} | given
    for name, value in (defaults | given).items():
        _check(name, value)

    chosen = {**defaults, **architecture, **given}
    overrides = {
        **MODEL_DEFAULTS[chosen["model"]],
        **RECIPES[chosen["recipe"]],
        **(FOLDER_DEFAULTS[chosen["model"]] if chosen["dataset"] == "folder" else {}),
    }
    if "train_steps" in given:
        overrides["epochs"] = defaults["epochs"] = 0
    overrides = {
        name: value
        for name, value in overrides.items()
        if name not in given and name not in architecture and value != defaults.get(name)
    }
    values = {**defaults, **overrides, **architecture, **given}
    return Settings(**values, given=given, overrides=overrides)


def _check(name: str, value: Any) -> None:
    # A value assigned to FLAGS in a script has not been through the flag's parser.
    try:
        well_formed = FLAGS[name].parser.parse(value) == value or value != value
    except (TypeError, ValueError):
        well_formed = False
    if not well_formed:
        raise UserError(f"--{name} cannot be {value!r}. {FLAGS[name].help}")
    limit = USAGE[name].limit
    if limit and not limit.allows(value):
        raise UserError(f"--{name} must be {limit.text}, but it is {value!r}.")


def run_folder(version: str) -> str:
    return "logs_" + version + "/"


def __getattr__(name: str) -> str:
    if name == "train_dir":
        return run_folder(FLAGS.version)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
