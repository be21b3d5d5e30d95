"""The error curve and the running averages. They travel in the checkpoint, with the weights."""

from typing import NamedTuple

import numpy as np

from trainkit.metrics import Score
from trainkit.nn.weights import Arrays
from trainkit.runs.checkpoint import NEXT_STEP

_ROWS, _AVERAGES, _LATEST = "progress/errors", "progress/averages", "progress/latest"
_POINTS, _SUMS = "progress/points", "progress/sums"
_AVERAGED = ("train_loss", "train_top1_error", "val_loss", "val_top1_error")
_VALIDATION_DECAY = 0.95


class Row(NamedTuple):
    step: int
    train_error: float
    validation_error: float


class Point(NamedTuple):
    """Like a row, with less noise: means since the last report, and a larger validation."""

    step: int
    train_error: float
    train_loss: float | None
    error: float


def curve_of(state: Arrays) -> list[Point]:
    """The part of a run that format 1 holds has only its rows."""
    points = {int(step): values for step, *values in np.asarray(state.get(_POINTS, ())).tolist()}
    return [
        Point(row.step, *points.get(row.step, (row.train_error, None, row.validation_error)))
        for row in rows_of(state)
    ]


def curve_arrays(state: Arrays) -> Arrays:
    """What tells how a run went, without what continues it."""
    return {name: state[name] for name in (NEXT_STEP, _ROWS, _POINTS) if name in state}


def rows_of(state: Arrays) -> list[Row]:
    return [Row(int(step), float(train), float(held)) for step, train, held in state.get(_ROWS, ())]


def closing_row(state: Arrays) -> Row | None:
    """The validation that follows a run's last step."""
    rows = rows_of(state)
    return rows[-1] if rows and rows[-1].step == state.get(NEXT_STEP, 0) else None


def lacks_closing_row(state: Arrays) -> bool:
    """Whether the run ended between its last step and its last validation, if it has had all."""
    return _LATEST in state and not closing_row(state)


class History:
    def __init__(self, state: Arrays, train_decay: float) -> None:
        # A finished run's closing row is left out, so an extended run equals a longer one.
        self.rows = [row for row in rows_of(state) if row.step < state[NEXT_STEP]]
        self.curve = curve_of(state)[: len(self.rows)]
        self._sums = np.array(state.get(_SUMS, np.zeros(3)))  # Steps, errors and losses.
        self.averages = {
            name: float(value)
            for name, value in zip(_AVERAGED, state.get(_AVERAGES, ()), strict=False)
        }
        self._train_decay, self._latest = train_decay, tuple(state.get(_LATEST, ()))

    def add_step(self, step: int, loss: float, error: float) -> None:
        self._latest = loss, error
        self._sums += 1, error, loss
        self._blend(self.averages, step, self._train_decay, train_loss=loss, train_top1_error=error)

    def add_row(self, step: int, score: Score, *, closing: bool) -> dict[str, float]:
        """Adds a validation. Returns it, the latest step and the averages, by their tags."""
        validation = {"val_loss": score.loss, "val_top1_error": score.error}
        averages = dict(self.averages) if closing else self.averages
        self._blend(averages, len(self.rows), _VALIDATION_DECAY, **validation)
        self.rows.append(Row(step, float(self._latest[1]), score.error))
        count, *sums = self._sums.tolist()
        error, loss = (total / count for total in sums) if count else self._latest[::-1]
        if not count and self.curve and self.curve[-1].train_loss is not None:
            error, loss = self.curve[-1][1:3]  # The last step had a report.
        self.curve.append(Point(step, error, loss, score.steady_error))
        self._sums *= closing  # An extended run counts on.
        return {
            "train_top1_error_mean": error,
            "train_loss_mean": loss,
            "val_top1_error_steady": score.steady_error,
            **{f"{name}_avg": value for name, value in averages.items()},
            **dict(zip(_AVERAGED, (*self._latest, *validation.values()), strict=True)),
            **({"full_validation_error": score.error} if score.is_full else {}),
        }

    @staticmethod
    def _blend(averages: dict[str, float], count: int, decay: float, **values: float) -> None:
        decay = min(decay, (1 + count) / (10 + count))  # As tf.train.ExponentialMovingAverage.
        for name, value in values.items():
            averages[name] = decay * averages.get(name, value) + (1 - decay) * value

    def arrays(self) -> Arrays:
        averages = [self.averages[name] for name in _AVERAGED if name in self.averages]
        rows = np.reshape(self.rows, (-1, 3))
        points = np.reshape([p for p in self.curve if p.train_loss is not None], (-1, 4))
        more = {_LATEST: np.array(self._latest), _POINTS: points, _SUMS: self._sums.copy()}
        return {_ROWS: rows, _AVERAGES: np.array(averages), **more}

    def csv_line(self, index: int) -> str:
        step, train_error, validation_error = self.rows[index]
        return f"{index},{step},{train_error:.8g},{validation_error:.8g}\n"

    def csv(self) -> str:
        lines = map(self.csv_line, range(len(self.rows)))
        return ",step,train_error,validation_error\n" + "".join(lines)
