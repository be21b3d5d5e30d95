"""Parses a command line, runs the command, and prints what it returns or what went wrong."""

import contextlib
import itertools
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags as absl_flags

import hyper_parameters
from hyper_parameters import FLAGS, Settings
from trainkit.console import discard, note, show
from trainkit.errors import UserError, WorkerLost
from trainkit.flags import Flag, Flags, OneOf
from trainkit.runs.signals import Stopped
from trainkit.runtime import tf
from trainkit.tables import csv_lines

# What each does, and the flags of its examples.
COMMANDS = {
    "train": (
        "Train or continue logs_<version>/. This is the default.",
        "--version=test_110",
        "--recipe=fast --version=fast",
        "--recipe=finetune --data_dir=photos --version=mine",
    ),
    "check": (
        "Show how your data is read, and what is wrong.",
        "--data_dir=photos --output=report",
    ),
    "eval": ("Score a checkpoint on every test image.", "--version=fast --output=report"),
    "predict": (
        "Classify images and folders (default testdata/).",
        "--test_ckpt_path=pretrained:cifar10 cat.jpg",
        "--version=fast --output=heat cat.jpg",
    ),
    "export": (
        "Write a SavedModel, TFLite, ONNX or weights file.",
        "--version=fast --format=onnx --output=a.onnx",
    ),
    "compare": (
        "Tabulate and draw runs, averaged over their seeds.",
        "logs_a logs_b --output=report",
    ),
    "inspect": (
        "Show a network's layers, cost, filters and responses.",
        "--block=wide --width=160",
        "--version=fast --output=report cat.jpg",
    ),
}
_PATHS = {"predict": " [PATH...]", "compare": " RUN...", "inspect": " [IMAGE...]"}


def run(arguments: Sequence[str], trainer: Any) -> int:
    try:
        show(_output(arguments, trainer))
    except WorkerLost as error:
        note(str(error))
        os._exit(1)
    except BrokenPipeError:  # As after `predict | head`.
        discard(sys.stdout)
    except KeyboardInterrupt as interrupt:
        return interrupt.exit_status if isinstance(interrupt, Stopped) else 130
    except UserError as error:
        note(str(error))
    except OSError as error:
        note(f"{error.filename or 'Could not read or write'}: {error.strerror or error}.")
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        if "No space left" in str(error):
            note("The disk is full. Earlier checkpoints are safe: make room, and run this again.")
        else:
            note("Out of memory. Lower the batch size, or the size of the network or the images.")
    else:
        return 0
    return 1


def exit_unless_there_is_work(arguments: Sequence[str]) -> None:
    with contextlib.suppress(UserError):
        if not _wants_help(arguments) and _parse(arguments):
            return
    sys.exit(run(arguments, trainer=None))  # It ends before any command runs.


def _options(arguments: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda word: word != "--", arguments))


def _wants_help(arguments: Sequence[str]) -> bool:
    spellings = {"-h", "-help", "--help", "--helpfull", "--helpshort"}
    return "help" in arguments[:1] or bool(spellings.intersection(_options(arguments)))


def _output(arguments: Sequence[str], trainer: Any) -> Iterable[str]:
    if _wants_help(arguments):
        return _help([word for word in arguments if word in COMMANDS][:1] or list(COMMANDS))
    command, paths, typed = _parse(arguments)
    # Here, because NumPy alone would double the time of --help.
    from trainkit.commands import check, compare, evaluate, export, inspect, predict
    from trainkit.settings import for_use

    if command == "train":
        return list(trainer.train_with(**FLAGS.assigned(command) | typed).lines)
    settings = for_use(command, typed, FLAGS.assigned(command))
    if command == "check":
        return check.check(settings)
    if command == "compare":
        return compare.compare(settings, paths)
    if command == "inspect":
        return inspect.inspect(settings, paths, trainer.make_batch)
    if command == "eval":
        return evaluate.evaluate(settings).lines(as_json=settings.json)
    if command == "predict":
        rows = predict.predict(settings, paths or [hyper_parameters.test_dir])
        return (
            predict.json_lines(rows)
            if settings.json
            else csv_lines(predict.Prediction._fields, rows)
        )
    return export.export(settings)


def _parse(arguments: Sequence[str]) -> tuple[str, list[str], dict[str, Any]]:
    """Returns the command, its paths, and the flags that were typed."""
    parser = Flags(Settings)
    for word, following in itertools.pairwise(_options(arguments)):
        name = word.lstrip("-")
        is_switch = word != name and name in parser and parser[name].boolean
        if is_switch and following.lower() in ("true", "false", "0", "1"):
            raise UserError(f"{word} takes no separate value. Write {word}={following}.")
    try:
        command, *paths = parser(["cifar10_train.py", *arguments])[1:] or ["train"]
    except absl_flags.UnrecognizedFlagError as error:
        raise FLAGS.unknown(error.flagname) from error
    except absl_flags.Error as error:
        raise UserError(f"Bad {error}") from error
    if command not in COMMANDS:
        raise UserError(f"There is no command {command}. Choose from {', '.join(COMMANDS)}.")
    if paths and command not in _PATHS:
        raise UserError(f"Unexpected argument {paths[0]}. {command} takes no paths; see --help.")
    return command, paths, {name: parser[name].value for name in parser if parser[name].present}


def meaning(flag: Flag) -> str:
    return f"{flag.help} It is {flag.limit.text}." if isinstance(flag.limit, OneOf) else flag.help


def _help(commands: list[str]) -> Iterable[str]:
    yield "Usage: python cifar10_train.py [COMMAND] [FLAGS]"
    yield "   or: cifar10-train [COMMAND] [FLAGS], once installed"
    yield from ("", "Commands:")
    for command in commands:
        yield f"  {command + _PATHS.get(command, ''):20}{COMMANDS[command][0]}"
    yield from ("", "Examples:")
    for command in commands:
        word = "" if command == "train" else f"{command} "
        yield from (f"  python cifar10_train.py {word}{flags}" for flags in COMMANDS[command][1:])
    flags = [(k, f) for k, f in FLAGS.declared.items() if set(f.commands.split()) & set(commands)]
    for heading, section in itertools.groupby(flags, lambda item: item[1].heading):
        yield from ("", f"{heading}:")
        for name, flag in section:
            takers = f"  [{flag.commands.replace(' ', ', ')}]" * (len(commands) > 1)
            yield f"  --{name}={flag.default}{takers}"
            yield from textwrap.wrap(
                meaning(flag), 80, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
