"""What the training loop leaves behind: reports on every worker, and files on the chief."""

import contextlib
import math

from cifar10_app import messages
from cifar10_app.feed import Score
from cifar10_app.plan import Plan
from trainkit import variables
from trainkit.console import note
from trainkit.distribute import Cluster
from trainkit.history import History
from trainkit.reporter import Reporter
from trainkit.run import Run, diverged
from trainkit.signals import Stopped, StopRequest

MILESTONE_STEPS = 10_000


class Journal:
    """Only the chief has a `run` to write to. While this is open, Ctrl-C waits for a save."""

    def __init__(self, plan: Plan, cluster: Cluster, run: Run | None) -> None:
        self._plan, self._cluster, self._run = plan, cluster, run
        self._history = History(plan.state, plan.settings.train_ema_decay)
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Journal":
        plan = self._plan
        if self._run:
            self._run.begin(plan.steps.start, plan.description, self._history, self._cluster.graph)
        self._reporter = Reporter(plan.schedule, plan.steps.start, plan.dataset.validation_name)
        self._cleanup.callback(self._reporter.close)
        self._stop = self._cleanup.enter_context(StopRequest())
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add_step(self, step: int, loss: float, error: float) -> None:
        if not math.isfinite(loss):
            raise diverged(f"the loss is {loss} at step {step}")
        self._loss, self._error = loss, error
        self._history.add_step(step, loss, error)
        self._reporter.step_done(step)

    def report(self, step: int, score: Score, activations: bytes = b"") -> None:
        """Writes a validation beside the latest step's loss and error."""
        averages = self._history.add_row(
            step, self._error, score.loss, score.error, closing=step == self._plan.steps.stop
        )
        scalars = averages | {
            "learning_rate": self._plan.schedule.learning_rate(step),
            "train_loss": self._loss,
            "train_top1_error": self._error,
            "val_loss": score.loss,
            "val_top1_error": score.error,
            **({"full_validation_error": score.error} if score.is_full else {}),
        }
        self._reporter.report(step, scalars)
        if self._run:
            self._run.record(step, scalars, activations)

    def save_if_due(self, step: int) -> None:
        """If any worker has had a signal, saves and stops them all."""
        run, interval = self._run, self._plan.settings.checkpoint_secs
        signal = max(self._cluster.gather_numbers(self._stop.received))
        is_kept = bool(signal) or step % MILESTONE_STEPS == 0
        if run and (is_kept or run.seconds_since_save() >= interval):
            run.save(step, variables.read_all(self._cluster.session), timed=not is_kept)
        if signal:
            note(f"Saved after step {step:,}. The same command continues the run.")
            raise Stopped(signal)

    def finish(self, score: Score) -> None:
        """Writes the closing row, the curves and the last checkpoint."""
        if not math.isfinite(score.loss):
            raise diverged(f"the validation loss is {score.loss} after the last step")
        steps = self._plan.steps
        self.report(steps.stop, score)
        self._reporter.close()
        if self._run:
            self._run.draw_curves()
            arrays = variables.read_all(self._cluster.session)
            checkpoint = self._run.save(steps[-1], arrays, timed=False)
            messages.conclude(self._plan, score.error, checkpoint)
