"""TensorFlow's checkpoint files, as dictionaries of arrays with a JSON description inside."""

import contextlib
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.errors import Damaged, UserError
from trainkit.files import publish
from trainkit.nn.weights import Arrays
from trainkit.runtime import tf

_DESCRIPTION = "description"
_DATA_SUFFIX = ".data-00000-of-00001"
_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_CHECKPOINT_NAME = re.compile(r".*\.ckpt(-\d+)?$")


def in_folder(folder: Path) -> list[Path]:
    """The prefixes of the complete checkpoints in a folder, oldest step first.

    The `checkpoint` file is not consulted: it often lists files that have moved or gone.
    """
    files = [p for p in folder.iterdir() if not p.name.startswith(".")] if folder.is_dir() else []
    prefixes = [path.with_suffix("") for path in files if path.suffix == ".index"]
    single_files = [path for path in files if _CHECKPOINT_NAME.match(path.name) and path.is_file()]
    return sorted(prefixes + single_files, key=lambda prefix: (step_in_name(prefix), prefix.name))


def step_in_name(prefix: Path) -> int:
    match = re.search(r"-(\d+)$", prefix.name)
    return int(match[1]) if match else -1


def find(location: str | Path) -> Path:
    """Turns a run's folder, a prefix or any file of a checkpoint into the prefix."""
    path = Path(location).expanduser()
    if path.name == "checkpoint" and path.is_file():
        path = path.parent
    if path.is_dir():
        if not (prefixes := in_folder(path)):
            raise UserError(f"{path} holds no checkpoint.")
        return prefixes[-1]
    prefix = path.with_name(_FILE_SUFFIX.sub("", path.name))
    if prefix.is_file() or Path(f"{prefix}.index").is_file():
        return prefix
    if Path(f"{prefix}{_DATA_SUFFIX}").exists():
        raise UserError(f"{prefix}.index is missing. A checkpoint needs it beside its data file.")
    raise UserError(f"There is no checkpoint at {location}.")


def names_one_checkpoint(location: str | Path) -> bool:
    """As opposed to the newest one of a run."""
    path = Path(location).expanduser()
    return not path.is_dir() and path.name != "checkpoint"


def files_of(prefix: Path) -> list[Path]:
    return [p for p in prefix.parent.iterdir() if _FILE_SUFFIX.sub("", p.name) == prefix.name]


@contextlib.contextmanager
def _opened(prefix: Path) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        readable = prefix
        if set(str(prefix)) & set("[*?"):  # TensorFlow would take these for wildcards.
            readable = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "copy"
            for file in files_of(prefix):
                shutil.copyfile(file, f"{readable}{file.name.removeprefix(prefix.name)}")
        try:
            yield tf.train.NewCheckpointReader(str(readable))
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            cause = str(getattr(error, "message", error)).split("\n")[0]
            raise Damaged(f"{prefix} is damaged, or is no checkpoint: {cause}") from error


def read_description(prefix: Path) -> dict[str, Any]:
    """Empty if another program wrote the checkpoint."""
    with _opened(prefix) as reader:
        has_one = reader.has_tensor(_DESCRIPTION)
        return dict(json.loads(reader.get_tensor(_DESCRIPTION))) if has_one else {}


def read(prefix: Path) -> Arrays:
    """Reads the V1 or the V2 format."""
    with _opened(prefix) as reader:
        names = sorted(reader.get_variable_to_shape_map().keys() - {_DESCRIPTION})
        return {name: np.asarray(reader.get_tensor(name)) for name in names}


def write(prefix: Path, arrays: Arrays, description: dict[str, Any]) -> None:
    """Writes the V2 format. The index goes last, so a checkpoint that has one is complete."""
    staging = prefix.parent / ".saving"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        with tf.Graph().as_default(), tf.Session() as session:
            feeds = {tf.placeholder(array.dtype): array for array in arrays.values()}
            save = tf.raw_ops.SaveV2(
                prefix=str(staging / "new"),
                tensor_names=[*arrays, _DESCRIPTION],
                shape_and_slices=[""] * (len(arrays) + 1),
                tensors=[*feeds, json.dumps(description)],
            )
            session.run(save, feeds)
        for suffix in (_DATA_SUFFIX, ".index"):
            publish(staging / f"new{suffix}", Path(f"{prefix}{suffix}"))
    except tf.errors.OpError as error:
        cause = error.message.rpartition("; ")[2].split("\n")[0]
        raise UserError(
            f"Could not write {prefix}: {cause}. Earlier checkpoints are safe."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def set_aside(prefix: Path) -> None:
    """Renames a damaged checkpoint's files, so that a new one of that step cannot replace them."""
    for file in files_of(prefix):
        names = (Path(f"{file}.damaged{number or ''}") for number in itertools.count())
        file.rename(next(name for name in names if not name.exists()))


def remove(prefix: Path) -> None:
    for suffix in (".index", _DATA_SUFFIX):
        Path(f"{prefix}{suffix}").unlink(missing_ok=True)
