"""Every setting, then the recipes. Edit a default here, or give it on the command line.

Later values win: the defaults below < the tables that follow them < the flags that you give.
"""

from dataclasses import dataclass
from typing import Any

from trainkit import flags
from trainkit.errors import UserError
from trainkit.flags import COUNT, FRACTION, INDEX, NOT_NEGATIVE, PATH, POSITIVE, flag, heading
from trainkit.training.optimizers import OPTIMIZERS
from trainkit.training.schedules import PHASES, SCHEDULES


# fmt: off
@dataclass(frozen=True)
class Settings(flags.Resolved):
    """One line makes a flag: its name, type, default, help and legal values."""

    heading("The run")
    version: str = flag("test_110", "Names the run. It lives in logs_<version>/.", flags.NAME,
                        commands="train eval predict export inspect", affects_result=False)
    recipe: str = flag("classic", "A set of defaults. classic is the original's.",
                       flags.OneOf(lambda: RECIPES), commands="train inspect")
    seed: int = flag(0, "Decides the first weights, the data order, augmentation, dropout.", INDEX,
                     commands="train inspect")

    heading("Data")
    dataset: str = flag("cifar10", "folder is your own images, and shapes is synthetic. If you "
                        "give data_dir alone, its content decides.",
                        flags.OneOf(["cifar10", "cifar100", "shapes", "folder"]),
                        commands="train check eval predict export inspect")
    data_dir: str = flag("cifar10_data", "Your folder, .zip, .csv or .npz; or where CIFAR is, or "
                         "is downloaded to.", PATH,
                         commands="train check eval predict export inspect", affects_result=False)
    validation_size: int = flag(0, "Training images to hold out. 0 validates on test ones.", INDEX)
    train_size: int = flag(0, "Train on this many images, the same for every seed. 0: all.", INDEX)
    random_labels: float = flag(0, "The part of the training labels drawn at random.", FRACTION)
    augment: str = flag("crop,flip", "What varies the training images.",
                        flags.SomeOf(["crop", "flip", "shift", "cutout", "mixup"]),
                        commands="train inspect")
    padding_size: int = flag(2, "Pixels added on each side before the crop.", flags.between(0, 32),
                             commands="train inspect")
    augmentation: str = flag("random", "With alternating, the padding is mirrored, and each image "
                             "is flipped on every other pass.",
                             flags.OneOf(["random", "alternating"]))
    balance_classes: bool = flag(False, "Weigh each class alike, however few images it has.")

    heading("The network", commands="train inspect")
    model: str = flag("resnet", "resnet, inception_v3, or your own as module:Class.",
                      commands="train eval predict export inspect")
    variant: str = flag("original", "The ResNet: original, fast or lean. Inception: slim or "
                        "torchvision.")
    block: str = flag("preact", "The ResNet's unit: preact, postact, plain, bottleneck or wide.")
    num_residual_blocks: int = flag(5, "The ResNet's n. It has 6n+2 layers (bottleneck: 9n+2).",
                                    COUNT)
    width: int = flag(16, "Channels of the ResNet's first stage. Later stages double them.",
                      flags.between(1, 2**20))
    depth_multiplier: float = flag(1.0, "Scales Inception's channels.", flags.between(0.001, 1000))
    image_size: int = flag(32, "Pixels a side. Inception takes 107 to 330; the ResNet, on photos, "
                           "a multiple of 4.", flags.between(1, 16384),
                           commands="train check eval predict export inspect")
    initializer: str = flag("glorot", "Of the ResNet's weights.", flags.OneOf(["glorot", "he"]))
    normalization: str = flag("whiten", "Of the ResNet's input: by each image itself, by the "
                              "training mean of each pixel, or by that of each channel.",
                              flags.OneOf(["whiten", "pixel_mean", "channels"]))

    heading("Training")
    train_steps: int = flag(80000, "Updates to run. Raise it to extend a run.", COUNT,
                            affects_result=False)
    epochs: float = flag(0, "The length in epochs, in place of train_steps.", NOT_NEGATIVE)
    train_batch_size: int = flag(128, "Images in a batch, over all devices together.", COUNT)
    optimizer: str = flag("momentum", "The update rule.", flags.OneOf(OPTIMIZERS))
    momentum: float = flag(0.9, "The decay of the velocity, or Adam's first beta.",
                           flags.between(0, 0.9999))
    schedule: str = flag("steps", "How the learning rate falls.", flags.OneOf(SCHEDULES))
    init_lr: float = flag(0.1, "The learning rate at the start.", POSITIVE)
    warmup_steps: int = flag(0, "The first steps, which run at a tenth of the rate.", INDEX)
    lr_decay_factor: float = flag(0.1, "Multiplies the rate after each decay step.", FRACTION)
    decay_step0: int = flag(40000, "The rate first drops after this step.", INDEX)
    decay_step1: int = flag(60000, "The rate drops again after this step.", INDEX)
    weight_decay: float = flag(0.0002, "Scale of the L2 penalty.", NOT_NEGATIVE)
    label_smoothing: float = flag(0, "The part of each label spread over all classes.", FRACTION)
    small_images: str = flag("", "0.6:0.75 runs the first 60% of the steps at 75% size, which "
                             "must be 16 px or more.", PHASES)
    skip_learnt: float = flag(0, "The part of the images, the best learnt, that steps leave out.",
                              flags.between(0, 0.9))
    precision: str = flag("float32", "Arithmetic of a step. auto is bfloat16 where that is native.",
                          flags.OneOf(["float32", "bfloat16", "auto"]))
    calibrate: bool = flag(False, "At the end, store a temperature that corrects the confidence.")

    heading("Starting from trained weights")
    init_from: str = flag("", "A run, a checkpoint, exported weights, pretrained:cifar10, "
                          "pretrained:resnet32 or pretrained:imagenet.", PATH)
    freeze_body: bool = flag(False, "Train only the head of the init_from weights.")
    unfreeze_from: str = flag("", "With freeze_body, also train from this end point on.")
    cache_gb: float = flag(2, "Disk space for a frozen body's features. 0 keeps none.",
                           flags.between(0, 10**6), affects_result=False)

    heading("Reports and checkpoints", affects_result=False)
    report_freq: int = flag(391, "Steps between validations and reports.", COUNT)
    train_ema_decay: float = flag(0.95, "Decay of the averaged training curves.", FRACTION)
    is_full_validation: bool = flag(False, "Validate on every image, not on one random batch.")
    validation_batch_size: int = flag(250, "Images in a validation batch.", COUNT)
    checkpoint_secs: float = flag(600, "Seconds between timed checkpoints.", NOT_NEGATIVE)
    is_use_ckpt: bool = flag(False, "Continue a run on purpose, even with changed settings.")
    ckpt_path: str = flag("", "What is_use_ckpt continues from. Empty: the run's newest.", PATH)

    heading("Several devices", affects_result=False)
    num_replicas: int = flag(1, "Local devices that share each batch.", flags.between(1, 1024))
    worker_timeout_secs: int = flag(300, "With TF_CONFIG, how long to wait for a silent worker.",
                                    flags.between(1, 86400))
    allow_open_port: bool = flag(False, "Start a worker even if its port cannot be filtered.")

    heading("Using a model", commands="eval predict export", affects_result=False)
    test_ckpt_path: str = flag("", "A run, a checkpoint, exported weights, pretrained:cifar10, "
                               "pretrained:resnet32 or pretrained:imagenet. Empty: the run's "
                               "newest.", PATH, commands="eval predict export inspect")
    split: str = flag("test", "The part to score. Without a test part, it is validation.",
                      flags.OneOf(["train", "validation", "test"]), commands="eval")
    test_batch_size: int = flag(125, "Images in a batch.", COUNT, commands="eval predict")
    json: bool = flag(False, "Print JSON.", commands="eval predict compare inspect")
    batch_statistics: bool = flag(False, "Normalise by each batch, as the original does.",
                                  commands="eval")
    tta: bool = flag(False, "Average over one-pixel shifts, and flips if training had them.",
                     commands="eval")
    top_k: int = flag(1, "Classes to print for each image.", COUNT, commands="predict")
    format: str = flag("saved_model", "What to export. weights is for this program.",
                       flags.OneOf(["saved_model", "tflite", "onnx", "weights"]), commands="export")
    quantize: bool = flag(False, "Store a TFLite or ONNX model's weights in 8 bits.",
                          commands="export")
    output: str = flag("", "A folder for pictures and tables. For export, the path to create.",
                       PATH, commands="check eval predict export compare inspect")
# fmt: on


# The tables, in the order in which they apply. "on_photos" counts only on your own images, and
# "if_unfrozen" only with --unfreeze_from.

# Folders are small beside CIFAR, and need smaller batches to get enough steps. A crop could cut
# away what decides the class, and a flip could change it.
PHOTO_DEFAULTS: dict[str, Any] = {
    "epochs": 30,
    "train_batch_size": 32,
    "report_freq": 50,
    "augment": "shift",
    "balance_classes": True,
}

MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "inception_v3": {
        "variant": "slim",
        "train_batch_size": 64,
        "validation_batch_size": 100,
        "init_lr": 0.02,
        "weight_decay": 4e-5,
        "on_photos": {"image_size": 299, "train_batch_size": 16, "validation_batch_size": 32},
    },
}

RECIPES: dict[str, dict[str, Any]] = {
    "classic": {},
    "fast": {
        "variant": "lean",
        "num_residual_blocks": 1,
        "width": 80,
        "epochs": 6,
        "train_batch_size": 256,
        "optimizer": "muon",
        "schedule": "hold_linear",
        "init_lr": 0.065,
        "weight_decay": 0.0,
        "label_smoothing": 0.2,
        "small_images": "0.75:0.75",
        "skip_learnt": 0.5,
        "augmentation": "alternating",
        "precision": "auto",
        "calibrate": True,
        "on_photos": {
            "variant": "fast",
            "width": 48,
            "epochs": 30,
            "train_batch_size": 32,
            "schedule": "linear",
            "init_lr": 0.09,
            "small_images": "",
            "skip_learnt": 0.0,
        },
    },
    "he2015": {
        "block": "postact",
        "initializer": "he",
        "normalization": "pixel_mean",
        "padding_size": 4,
        "weight_decay": 1e-4,
        "train_batch_size": 128,
        "train_steps": 64000,
        "init_lr": 0.1,
        "decay_step0": 32000,
        "decay_step1": 48000,
        "on_photos": {"epochs": 30, "train_batch_size": 32},
    },
    "finetune": {
        "init_from": "pretrained:imagenet",
        "freeze_body": True,
        "epochs": 20,
        "train_batch_size": 32,
        "schedule": "linear",
        "init_lr": 0.01,
        "calibrate": True,
        "if_unfrozen": {"epochs": 4},
    },
}

# A recipe's rate suits its own optimiser. If you choose another, these come after the recipe.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"init_lr": 0.001},
    "muon": {"init_lr": 0.02},
}

FLAGS = flags.Flags(Settings)
test_dir = "testdata/"  # What `predict` classifies when it is given no path.
train_dir: str  # 'logs_<version>/'. Computed on each access, by __getattr__ below.

__all__ = ["FLAGS", "UserError", "test_dir", "train_dir"]


def __getattr__(name: str) -> str:
    if name == "train_dir":
        return f"logs_{FLAGS.peek('version')}/"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
