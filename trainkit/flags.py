"""How hyper_parameters.py declares a setting, and FLAGS, through which scripts reach them."""

import contextlib
import dataclasses
import difflib
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from absl import flags as absl_flags

from trainkit.console import note
from trainkit.errors import UserError


class Limit(NamedTuple):
    text: str
    allows: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class OneOf:
    """The names in a table. A function can stand for a table that is defined further down."""

    table: Collection[str] | Callable[[], Collection[str]]

    @property
    def text(self) -> str:
        return "one of " + ", ".join(self.table() if callable(self.table) else self.table)

    def allows(self, name: str) -> bool:
        return name in (self.table() if callable(self.table) else self.table)


class SomeOf(OneOf):
    @property
    def text(self) -> str:
        return "none, or a list from" + super().text.removeprefix("one of")

    def allows(self, name: str) -> bool:
        names = name.split(",")
        return name == "none" or (all(map(super().allows, names)) and len(set(names)) == len(names))

    def in_order(self, names: str) -> str:
        """The table's order, so that one choice has one spelling."""
        table = self.table() if callable(self.table) else self.table
        return ",".join(name for name in table if name in names.split(",")) or names


def between(low: float, high: float) -> Limit:
    return Limit(f"between {low} and {high}", lambda value: low <= value <= high)


POSITIVE = Limit("above 0 and below 1e30", lambda value: 0 < value < 1e30)  # Float32 ends at 3e38.
NOT_NEGATIVE = Limit("0 or more, and below 1e30", lambda value: 0 <= value < 1e30)
FRACTION, COUNT, INDEX = between(0, 1), between(1, 2**31 - 1), between(0, 2**31 - 1)
NAME = Limit("a name without slashes", lambda value: bool(value) and not set(value) & set("/\\"))
PATH = Limit("a path", lambda value: "\0" not in value)  # Paths stay out of checkpoints.


class Flag(NamedTuple):
    kind: Any
    default: Any
    help: str = ""
    limit: Limit | OneOf | None = None
    heading: str = "Other"
    commands: str = "train"
    affects_result: bool = True  # If so, it must match when a run continues.


_section: dict[str, Any] = {}


def heading(title: str, **usage: Any) -> None:
    """Starts a section of --help. `usage` holds for its flags, unless they say otherwise."""
    _section.clear()
    _section.update(heading=title, **usage)


def flag(default: Any, help: str = "", limit: Limit | OneOf | None = None, **usage: Any) -> Any:
    return dataclasses.field(
        default=default, metadata={"help": help, "limit": limit, **_section, **usage}
    )


@dataclasses.dataclass(frozen=True)
class Resolved:
    """What Settings holds besides the values: where they came from."""

    given: Collection[str] = ()  # By the user, as flags.
    from_tables: Collection[str] = ()  # By the recipe, the model or the data.
    from_checkpoint: Collection[str] = ()
    # For a decay step that moves with `epochs`: the settings of the run that it was written for.
    written_for: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def is_chosen(self, name: str) -> bool:
        """Whether a flag or a table asked for this value."""
        return name in self.given or name in self.from_tables


_DEFINERS: dict[type, Any] = {
    str: absl_flags.DEFINE_string,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
    bool: absl_flags.DEFINE_boolean,
}


class Flags(absl_flags.FlagValues):
    """absl's flags, which need no app.run. A script's own arguments are read on first use."""

    declared: dict[str, Flag]
    names_read: set[str]  # While showing a run's settings.

    def __init__(self, settings: Any) -> None:
        super().__init__()
        fields = dataclasses.fields(settings)[len(dataclasses.fields(Resolved)) :]
        declared = {f.name: Flag(f.type, f.default, **f.metadata) for f in fields}
        # absl takes any attribute that is assigned for a flag.
        vars(self).update(
            declared=declared, names_read=set(), _shown=None, _has_read_arguments=False
        )
        for name, usage in declared.items():
            if usage.kind not in _DEFINERS:
                raise UserError(f"The setting {name} must be an int, a float, a str or a bool.")
            _DEFINERS[usage.kind](name, None, usage.help, flag_values=self)
            # Not through absl's parser: a bad default gets its message when it is resolved.
            self[name].default = self[name].value = usage.default
        self.mark_as_parsed()

    def __getattr__(self, name: str) -> Any:
        if self._shown is not None and name in self.declared:
            self.names_read.add(name)
            return self._shown.get(name, self.declared[name].default)
        if name in self:
            self.read_arguments()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> Any:
        if self._shown is not None:
            raise UserError(f"FLAGS.{name} cannot change during a run. Set it before the run.")
        return super().__setattr__(name, value)

    @contextlib.contextmanager
    def showing(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Lets edited code read a run's final settings as FLAGS.name, wherever they came from."""
        before = self._shown
        vars(self).update(_shown=values, names_read=set())
        try:
            yield
        finally:
            vars(self)["_shown"] = before

    def unknown(self, name: str, origin: str = "") -> UserError:
        similar = difflib.get_close_matches(name, self.declared, n=1)
        advice = f"Did you mean --{similar[0]}?" if similar else "See --help."
        setter = f", but {origin} sets it" if origin else ""
        return UserError(f"There is no flag --{name}{setter}. {advice}")

    def of_command(self, command: str) -> dict[str, Flag]:
        return {name: f for name, f in self.declared.items() if command in f.commands.split()}

    def assigned(self, command: str) -> dict[str, Any]:
        """The flags of a command that have been given a value."""
        return {
            name: self[name].value
            for name, usage in self.of_command(command).items()
            if not self[name].using_default_value or self[name].value != usage.default
        }

    def read_arguments(self) -> None:
        if self._has_read_arguments:
            return
        vars(self)["_has_read_arguments"] = True
        taken, others = self._in_arguments()
        for name, value in taken.items():
            super().__setattr__(name, value)
        if taken:
            note(f"From the command line: {' '.join(f'--{k}={v}' for k, v in taken.items())}")
        names = [word.lstrip("-").partition("=")[0] for word in others if word[:2] == "--"]
        similar = [m for n in names for m in difflib.get_close_matches(n, self.declared, 1, 0.85)]
        if others and (taken or similar):
            advice = f" If you meant --{similar[0]}, write that." if similar else ""
            note(f"Left to the script: {' '.join(others)}.{advice}")

    def peek(self, name: str) -> Any:
        """A flag's value, without this counting as the first use."""
        if self._shown is None and not self._has_read_arguments:
            return self._in_arguments()[0].get(name, self[name].value)
        return getattr(self, name)

    def _in_arguments(self) -> tuple[dict[str, Any], list[str]]:
        """Our flags in sys.argv, but for those that have been assigned; and the other words."""
        words = list(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
        found, others = dict[str, Any](), []
        while words:
            name, has_value, text = (word := words.pop(0))[2:].partition("=")
            if name[:2] == "no" and name[2:] in self and self[name[2:]].boolean:
                name, has_value, text = name[2:], "=", "false"
            is_ours, following = word[:2] == "--" and name in self, words[0] if words else "--"
            if is_ours and not has_value and self[name].boolean:
                text = words.pop(0) if following.lower() in ("true", "false", "0", "1") else "true"
            elif is_ours and not has_value:
                is_ours = following[:2] != "--"
                text = words.pop(0) if is_ours else ""
            if not is_ours:
                others.append(word)
            elif self[name].using_default_value:
                found[name] = text  # If it is malformed, only a command that uses it objects.
                with contextlib.suppress(ValueError):
                    found[name] = self[name].parser.parse(text)
        return found, others
