"""Sorts runs into groups that differ only in the seed, and names each by what sets it apart."""

import json
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parameters import FLAGS
from trainkit.console import note
from trainkit.runs.record import Record

# The seed may differ in a group. The others only stand for what is recorded anyway.
_NOT_COMPARED = ("seed", "recipe", "epochs", "init_from")
_FOLLOWING = ("train_steps", "decay_step0", "decay_step1", "first weights", "data")
_CODE = ("network code", "training code")
_FAMILY = {"recipe", "model", "dataset"}  # Each of these changes many other settings.
_MOST_NAMED_IN_FULL = 3


class Group(NamedTuple):
    label: str
    runs: dict[str, Record]  # By their paths.
    remark: str

    @property
    def first(self) -> Record:
        return next(iter(self.runs.values()))

    def summary(self) -> dict[str, Any]:
        errors = [each.error for each in self.runs.values() if each.error is not None]
        times = [each.seconds for each in self.runs.values() if each.seconds is not None]
        return {
            "label": self.label,
            "runs": len(self.runs),
            "parameters": self.first.parameters,
            "flops": self.first.flops,
            "seconds": statistics.mean(times) if times else None,
            "error_mean": statistics.mean(errors) if errors else None,
            "error_std": statistics.stdev(errors) if len(errors) > 1 else None,
            "error_best": min(errors, default=None),
            "split": self.first.scored_on,
            "finished": bool(errors) if self.first.settings else None,
            "remark": self.remark,
            "paths": list(self.runs),
        }


def grouped(records: dict[str, Record]) -> list[Group]:
    members = _members(records)
    firsts = [next(iter(runs.values())) for runs in members]
    ours = [each for each in firsts if each.settings]
    names = _telling(ours)
    usual_data = Counter(each.data for each in records.values() if each.data).most_common(1)
    groups: list[Group] = []
    for runs, first in zip(members, firsts, strict=True):
        folders = [Path(path).absolute().name for path in runs]
        in_full = names if len(names) <= _MOST_NAMED_IN_FULL else _FAMILY
        shown = [name for name in names if name in in_full or _is_rare(first, name, ours)]
        phrases = [_phrase(first, name, folders[0]) for name in shown if first.settings]
        remarks = _remarks(first)
        if first.data and first.data != usual_data[0][0]:
            remarks.append(f"other data: {first.scored_on} images of {Path(first.data_name).name}")
        alike = [g for g in groups if g.first.error is not None and _key(g.first) == _key(first)]
        if alike and first.settings and first.error is not None:
            phrases.append(f"in {folders[0]}")
            remarks.append("repeats a seed of another row, with other results")
        label = ", ".join(filter(None, phrases)) or ", ".join(folders)
        groups.append(Group(label, runs, "; ".join(remarks)))
    return groups


def _members(records: dict[str, Record]) -> list[dict[str, Record]]:
    members: dict[str, dict[str, Record]] = {}
    for path, each in records.items():
        # Each unfinished run, and each bare CSV, stands alone.
        is_whole = each.settings and each.error is not None
        runs = members.setdefault(_key(each) if is_whole else path, {})
        twins = [k for k, v in runs.items() if v.settings["seed"] == each.settings["seed"]]
        if not twins:
            runs[path] = each
        elif runs[twins[0]].error == each.error:
            note(f"{path} is left out: it has the settings, seed and error of {twins[0]}.")
        else:  # Something that is not recorded differs.
            members[path] = {path: each}
    return list(members.values())


def _remarks(each: Record) -> list[str]:
    if not each.settings:
        return ["a CSV's last row, which may be one batch"]
    remarks = [
        f"its own {name}" for name in each.settings["training code"] or () if "Train." in name
    ]
    if each.error is None:
        remarks.append(f"unfinished: step {each.steps_done:,} of {each.settings['train_steps']:,}")
    return remarks + ["changed on the way"] * bool(each.settings["changed on the way"])


def _key(each: Record) -> str:
    names = {*each.settings, *FLAGS.declared, "data"}.difference(_NOT_COMPARED)
    return json.dumps({name: _value(each, name) for name in sorted(names)})


def _value(each: Record, name: str) -> str:
    """A run that is older than a flag had, at best, the flag's default."""
    if name == "data":
        return each.data
    default = FLAGS.declared[name].default if name in FLAGS.declared else None
    value = each.settings.get("first weights" if name == "init_from" else name, default)
    return json.dumps(float(value) if type(value) is int else value, sort_keys=True)


def _is_rare(each: Record, name: str, records: list[Record]) -> bool:
    return 2 * sum(_value(other, name) == _value(each, name) for other in records) <= len(records)


def _telling(records: list[Record]) -> list[str]:
    """The settings that were typed and differ, and then as many others as it takes."""
    every = dict.fromkeys(name for each in records for name in each.settings if name != "seed")
    differing = [n for n in [*every, "data"] if len({_value(each, n) for each in records}) > 1]
    names = [name for name in differing if any(name in each.given for each in records)]

    def kinds(some: list[str]) -> int:
        return len({tuple(_value(each, name) for name in some) for each in records})

    for name in differing:
        names += [name] * (kinds([*names, name]) > kinds(names))
    # A difference that nobody typed, such as an edited default, must not hide behind one that was.
    explained = _FAMILY.intersection(names)
    unnamed = [name for name in differing if name not in (*names, *_FOLLOWING, *_CODE)]
    rest = [name for name in unnamed if all(name in each.settings for each in records)]
    return names + rest * (not explained)


def _phrase(each: Record, name: str, folder: str) -> str:
    if name == "data":
        return f"data={Path(each.data_name).name} ({each.data[:4]})"
    if name in _CODE:
        return f"{name} of {folder}"
    value = each.settings.get(name)
    if value is None or (not value and name in ("epochs", "init_from", "changed on the way")):
        return ""
    if name == "init_from" and not value.startswith("pretrained:"):
        digest = each.settings["first weights"]
        value = Path(value).name + f" ({digest[:4]})" * (digest != value)
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
