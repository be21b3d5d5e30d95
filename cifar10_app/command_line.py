"""Parses the command line into FLAGS, and writes --help."""

import contextlib
import difflib
import itertools
import textwrap
from collections.abc import Iterator, Sequence

from absl import flags
from absl.testing import flagsaver

from hyper_parameters import COMMANDS, FLAGS, USAGE, UserError

_INTRODUCTION = """\
Usage: python cifar10_train.py [COMMAND] [FLAGS]      (or cifar10-train, once installed)

Commands:
  train              Train into logs_<version>/, or continue that run. The default.
  eval               Score a checkpoint on every test image.
  predict [PATH...]  Classify images and folders (default testdata/).
  export             Write a SavedModel, TFLite or ONNX model.

Examples:
  python cifar10_train.py --version=test_110
  python cifar10_train.py --recipe=fast --version=fast
  python cifar10_train.py --recipe=finetune --dataset=folder --data_dir=photos --version=mine
  python cifar10_train.py eval --version=fast --output=report
  python cifar10_train.py predict --test_ckpt_path=pretrained:cifar10 cat.jpg
  python cifar10_train.py export --version=fast --format=tflite --output=fast.tflite"""

# A flag of one command, and the flag that does its job in the others.
_COUNTERPARTS = {
    "ckpt_path": "--test_ckpt_path",
    "init_from": "--test_ckpt_path",
    "test_ckpt_path": "--init_from, or --is_use_ckpt with --ckpt_path",
    "train_batch_size": "--test_batch_size",
    "validation_batch_size": "--test_batch_size",
    "test_batch_size": "--validation_batch_size",
}


def parse(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Sets FLAGS. Returns the command, which may be "help", and predict's paths."""
    options = list(itertools.takewhile(lambda word: word != "--", arguments))
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(options):
        return "help", []
    for word, following in itertools.pairwise(options):
        name = word.lstrip("-")
        is_switch = word != name and name in FLAGS and FLAGS[name].boolean
        if is_switch and following.lower() in ("true", "false", "0", "1"):
            raise UserError(f"{word} takes no separate value. Write {word}={following}.")

    for name in FLAGS:
        FLAGS[name].present = 0
    try:
        words = FLAGS(["cifar10_train.py", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        similar = difflib.get_close_matches(error.flagname, USAGE, n=1)
        advice = f"Did you mean --{similar[0]}?" if similar else "See --help."
        raise UserError(f"There is no flag --{error.flagname}. {advice}") from error
    except flags.Error as error:
        raise UserError(f"Bad {error}") from error

    command, *paths = words or ["train"]
    if command not in (*COMMANDS, "help"):
        raise UserError(f"There is no command {command}. Choose from {', '.join(COMMANDS)}.")
    if paths and command != "predict":
        raise UserError(f"Unexpected argument {paths[0]}. Only predict takes paths; see --help.")
    for name, usage in USAGE.items():
        if FLAGS[name].present and command not in usage.commands:
            other = _COUNTERPARTS.get(name)
            advice = f" For {command}, use {other}." if other and command != "export" else ""
            raise UserError(f"--{name} is for {', '.join(usage.commands)}, not {command}.{advice}")
    return command, paths


@contextlib.contextmanager
def flags_restored() -> Iterator[None]:
    """Keeps one command's flags out of the next, when a notebook runs several."""
    saved = flagsaver.save_flag_values(FLAGS)
    try:
        yield
    finally:
        flagsaver.restore_flag_values(saved, FLAGS)


def error_text(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or 'Could not read or write'}: {error.strerror or error}."
    if "No space left" in str(error):
        return (
            "The disk is full. Earlier checkpoints are safe: make room, and run the command again."
        )
    return "Out of memory. Lower the batch size, or the size of the network or the images."


def help_text() -> str:
    lines = [_INTRODUCTION]
    for group, names in itertools.groupby(USAGE, lambda name: USAGE[name].group):
        lines.append(f"\n{group}:")
        for name in names:
            flag = FLAGS[name]
            lines.append(f"  --{name}={flag.default}  [{', '.join(USAGE[name].commands)}]")
            lines.append(textwrap.indent(textwrap.fill(flag.help, 90), " " * 6))
    return "\n".join(lines)
