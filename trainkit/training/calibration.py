"""A finished run's temperature, which makes its probabilities as high as its accuracy.

Test images never have a say in it.
"""

from collections.abc import Callable

import numpy as np

from hyper_parameters import Settings
from trainkit import metrics
from trainkit.console import note
from trainkit.data.batches import statistics_sample
from trainkit.data.dataset import Dataset, Images
from trainkit.nn.network import is_users
from trainkit.runs.checkpoint import Description

# What --recipe=fast --validation_size=5000 finds on CIFAR-10, by --variant and --label_smoothing.
KNOWN_TEMPERATURES = {("lean", 0.2): 0.5, ("fast", 0.2): 0.54}
_SPREAD_IMAGES, _MOST_LOGITS = 200, 5_000_000

Logits = Callable[[Images, np.ndarray], np.ndarray]  # Of the images with these indices.


def spread(logits_of: Logits, train: Images) -> float:
    """How far apart the logits of some training images lie."""
    logits = logits_of(train, np.sort(statistics_sample(len(train.labels), 0)[:_SPREAD_IMAGES]))
    return float(np.sqrt(logits.var(axis=1).mean()))


def temperature(settings: Settings, data: Dataset, logits_of: Logits, model: Description) -> float:
    is_edited = is_users(model.model) or "Train.loss" in (model.code or ())
    known = {} if is_edited else KNOWN_TEMPERATURES
    if model.fitted_spread:  # Cross-validation gave the head its scale, which the loop has changed.
        found = spread(logits_of, data.train) / model.fitted_spread
        origin = "for the confidence that cross-validation found"
    elif held_out := data.parts.get("validation"):
        most = min(_MOST_LOGITS // len(data.class_names), 10_000)
        rows = np.sort(statistics_sample(len(held_out.labels), 0)[:most])
        logits = logits_of(held_out, rows)
        found = 1 / metrics.sharpness(logits, held_out.labels[rows], np.ones(len(rows)))
        origin = f"fitted on {len(rows):,} validation images"
    elif found := known.get((settings.variant, settings.label_smoothing), 0):
        origin = "which suits this recipe on CIFAR-10. With validation images, it would be fitted"
    else:
        note("There are no validation images, so the probabilities are not calibrated.")
        return 1
    note(f"Temperature: {found:.2f}, {origin}.")
    return found or 1
