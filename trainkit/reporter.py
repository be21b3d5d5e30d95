"""What a user sees while training runs: a progress bar, a line for each report, the time left."""

import time
from collections.abc import Mapping

from trainkit.console import duration, note, progress
from trainkit.schedule import Schedule

_WARM_UP_STEPS = 3  # These also pay for optimising the graph, so they are not timed.
_ESTIMATE_AFTER_STEPS = 15


class Reporter:
    def __init__(self, schedule: Schedule, first_step: int, validation_name: str) -> None:
        self._schedule, self._first_step = schedule, first_step
        self._validation_name = validation_name
        self._speed = ""
        self._bar = progress(
            total=schedule.steps,
            initial=first_step,
            bar_format="{percentage:3.0f}%|{bar}| step {n:,} of {total:,}{postfix}",
        )

    def close(self) -> None:
        self._bar.close()

    def step_done(self, step: int) -> None:
        schedule, settings = self._schedule, self._schedule.settings
        timed_steps = step + 1 - self._first_step - _WARM_UP_STEPS
        work_left = schedule.work_from(step + 1)
        if timed_steps <= 0:
            self._started, self._work_at_start = time.monotonic(), work_left
        else:
            seconds = max(time.monotonic() - self._started, 1e-9)
            left = seconds * work_left / (self._work_at_start - work_left)
            rate = timed_steps * settings.train_batch_size / seconds
            self._speed = f"{rate:,.0f} images/s, {duration(left)} left"
            self._bar.set_postfix_str(self._speed, refresh=False)
            if timed_steps == _ESTIMATE_AFTER_STEPS:
                note(f"Expected duration: about {duration(left)}.")
                if left > 3600 and (settings.recipe, settings.model) == ("classic", "resnet"):
                    note("With a new --version, --recipe=fast trains a good model in minutes.")
        self._bar.update()

    def report(self, step: int, scalars: Mapping[str, float]) -> None:
        note(
            f"step {step:,}: loss {scalars['train_loss']:.4f}, "
            f"train error {scalars['train_top1_error']:.2%}, "
            f"{self._validation_name} error {scalars['val_top1_error']:.2%}, "
            f"rate {scalars['learning_rate']:.3g}"
            + (f" ({self._speed})" if self._speed and step < self._schedule.steps else "")
        )
