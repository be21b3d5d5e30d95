"""The length of a run, and its learning rate and image size at each step."""

import dataclasses
import math

from hyper_parameters import Settings


@dataclasses.dataclass(frozen=True)
class Schedule:
    settings: Settings
    epoch_size: int

    @property
    def steps(self) -> int:
        settings = self.settings
        if not settings.epochs:
            return settings.train_steps
        return math.ceil(settings.epochs * self.epoch_size / settings.train_batch_size)

    def learning_rate(self, step: int) -> float:
        settings = self.settings
        if settings.schedule == "linear":
            return settings.init_lr * (1 - step / self.steps)
        drops = sum(step > self._decay_step(name) for name in ("decay_step0", "decay_step1"))
        return settings.init_lr * settings.lr_decay_factor**drops

    def _decay_step(self, name: str) -> int:
        """With --epochs, a decay step that was not given keeps its relative place in the run."""
        step: int = getattr(self.settings, name)
        if name in self.settings.given:
            return step
        return step * self.steps // self.settings.train_steps

    def image_size(self, step: int) -> int:
        """Early steps may see smaller images, which cost less."""
        parts = self.settings.small_images
        return self._scaled(next((scale for until, scale in parts if step < until * self.steps), 1))

    def image_sizes(self) -> list[int]:
        """Every size that occurs, largest first."""
        scales = [1, *(scale for _, scale in self.settings.small_images)]
        return sorted(set(map(self._scaled, scales)), reverse=True)

    def _scaled(self, scale: float) -> int:
        full = self.settings.image_size
        return max(round(full * scale), min(full, 16))

    def work_from(self, step: int) -> float:
        """The cost of the steps from this one on, in steps at the full image size."""
        work = 0.0
        for until, scale in (*self.settings.small_images, (1, 1)):
            end = max(math.ceil(until * self.steps), step)
            work, step = work + (end - step) * scale**2, end
        return work
