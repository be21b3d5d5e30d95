"""What a user sees while training runs: a progress bar, a line for each report, the time left."""

import time
from collections.abc import Callable, Mapping

from trainkit.console import duration, note, progress

_WARM_UP_STEPS = 3  # These also pay for optimising the graph, so they are not timed.
_ESTIMATE_AFTER_STEPS = 15


class Progress:
    """`work_from` gives the cost of the steps from a given one on."""

    def __init__(
        self, steps: range, batch_size: int, work_from: Callable[[int], float], validation_name: str
    ) -> None:
        self._steps, self._batch_size, self._work_from = steps, batch_size, work_from
        self._validation_name, self._speed = validation_name, ""
        self._bar = progress(
            total=steps.stop,
            initial=steps.start,
            bar_format="{percentage:3.0f}%|{bar}| step {n:,} of {total:,}{postfix}",
        )

    def close(self) -> None:
        self._bar.close()

    def step_done(self, step: int) -> None:
        timed_steps = step + 1 - self._steps.start - _WARM_UP_STEPS
        work_left = self._work_from(step + 1)
        if timed_steps <= 0:
            self._started, self._work_at_start = time.monotonic(), work_left
        else:
            seconds = max(time.monotonic() - self._started, 1e-9)
            left = seconds * work_left / (self._work_at_start - work_left)
            rate = timed_steps * self._batch_size / seconds
            self._speed = f"{rate:,.0f} images/s, {duration(left)} left"
            self._bar.set_postfix_str(self._speed, refresh=False)
            if timed_steps == _ESTIMATE_AFTER_STEPS:
                advice = " For a good model in minutes, see docs/fast.md." * (left > 3600)
                note(f"Expected duration: about {duration(left)}.{advice}")
        self._bar.update()

    def report(self, step: int, scalars: Mapping[str, float]) -> None:
        # On a terminal the bar shows the speed, and the line must fit into 80 columns.
        shows_speed = self._speed and step < self._steps.stop and self._bar.disable
        note(
            f"step {step:,}: loss {scalars['train_loss']:.3f}, "
            f"train error {scalars['train_top1_error']:.1%}, "
            f"{self._validation_name} error {scalars['val_top1_error']:.1%}"
            + (f", rate {scalars['learning_rate']:.2g}" if "learning_rate" in scalars else "")
            + (f" ({self._speed})" if shows_speed else "")
        )
