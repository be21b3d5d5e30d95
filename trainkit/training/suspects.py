"""Finds the training photos whose labels the other photos speak against."""

import contextlib

import numpy as np

from trainkit import metrics
from trainkit.console import note
from trainkit.data.cache import FeatureCache
from trainkit.data.folder import Photos
from trainkit.model.classifier import Classifier
from trainkit.model.features import FrozenBody
from trainkit.settings import of_run, trains_head_only
from trainkit.training import ridge

_AT_ONCE = 2500  # Photos. The cost grows with their cube, so a larger set is judged in parts.


def judged(classifier: Classifier, photos: Photos) -> np.ndarray:
    """Each photo's verdict, by a head that was fitted without it and its copies."""
    training = of_run(classifier.checkpoint.settings)
    if not (is_frozen := trains_head_only(training)):
        note("These layers were trained on the labels, so they hide some of the wrong ones.")
    verdicts = np.zeros(len(photos.labels), metrics.VERDICT)
    families = np.unique(photos.families, return_inverse=True)[1]
    parts = np.random.default_rng(0).permutation(len(families)) % -(-len(families) // _AT_ONCE)
    with contextlib.closing(FeatureCache(training.cache_gb * is_frozen)) as cache:
        body = FrozenBody(classifier, classifier.checkpoint, cache, pooled=True)
        columns = body.columns(classifier.network.head_inputs)
        for part in np.unique(parts[families]):
            indices = np.flatnonzero(parts[families] == part)
            rows = dict(body.rows(photos, indices, hold=False))
            features = np.array([rows[index][columns] for index in indices.tolist()])
            verdicts[indices] = _verdicts(features, photos.labels[indices], families[indices])
    return verdicts


def _verdicts(features: np.ndarray, labels: np.ndarray, families: np.ndarray) -> np.ndarray:
    classes, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = len(labels) / len(classes) / counts[numbers]
    found = metrics.verdicts(
        ridge.cross_validate(features, numbers, weights, families).logits, numbers
    )
    found["predicted"] = classes[found["predicted"]]
    kinds = np.bincount(np.unique([numbers, families], axis=1)[0])
    found["rank"][kinds[numbers] < 2] = 1  # Nothing can speak for a class's only photo.
    return found
