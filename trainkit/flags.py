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


_DEFINERS: dict[type, Any] = {
    str: absl_flags.DEFINE_string,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
    bool: absl_flags.DEFINE_boolean,
}


class Flags(absl_flags.FlagValues):
    """absl's flags, which need no app.run. A script's own arguments are read on first use."""

    declared: dict[str, Flag]

    def __init__(self, settings: Any) -> None:
        super().__init__()
        fields = dataclasses.fields(settings)[len(dataclasses.fields(Resolved)) :]
        declared = {f.name: Flag(f.type, f.default, **f.metadata) for f in fields}
        # absl takes any attribute that is assigned for a flag.
        vars(self).update(declared=declared, _shown=None, _has_read_arguments=False)
        for name, usage in declared.items():
            if usage.kind not in _DEFINERS:
                raise UserError(f"The setting {name} must be an int, a float, a str or a bool.")
            _DEFINERS[usage.kind](name, None, usage.help, flag_values=self)
            # Not through absl's parser: a bad default gets its message when it is resolved.
            self[name].default = self[name].value = usage.default
        self.mark_as_parsed()

    def __getattr__(self, name: str) -> Any:
        if self._shown is not None and name in self.declared:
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
        vars(self)["_shown"] = values
        try:
            yield
        finally:
            vars(self)["_shown"] = before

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
        if taken := self._in_arguments():
            note(f"From the command line: {' '.join(f'--{k}={v}' for k, v in taken.items())}")
        for name, value in taken.items():
            super().__setattr__(name, value)
        for name in (word[2:].partition("=")[0] for word in sys.argv[1:] if word[:2] == "--"):
            similar = difflib.get_close_matches(name, self.declared, n=1, cutoff=0.85)
            if similar and name not in self and name.removeprefix("no") not in self:
                note(f"--{name} is left to the script. If you meant --{similar[0]}, write that.")

    def peek(self, name: str) -> Any:
        """A flag's value, without this counting as the first use."""
        if self._shown is None and not self._has_read_arguments:
            return self._in_arguments().get(name, self[name].value)
        return getattr(self, name)

    def _in_arguments(self) -> dict[str, Any]:
        """Our flags in sys.argv, but for those that have been assigned."""
        words, found = [*sys.argv[1:], "--"], dict[str, Any]()
        for word, following in itertools.pairwise(words[: words.index("--") + 1]):
            name, has_value, text = word[2:].partition("=")
            if name[:2] == "no" and name[2:] in self and self[name[2:]].boolean:
                name, has_value, text = name[2:], "=", "false"
            if word[:2] != "--" or name not in self or not self[name].using_default_value:
                continue
            if not has_value and self[name].boolean:
                text = following if following.lower() in ("false", "0") else "true"
            elif not has_value and (text := following)[:2] == "--":
                continue
            found[name] = text  # If it is malformed, only a command that uses it objects.
            with contextlib.suppress(ValueError):
                found[name] = self[name].parser.parse(text)
        return found
