"""Fine-tuning's start: chooses the end points that the head reads, and fits the head to them."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from hyper_parameters import Settings
from trainkit.console import note
from trainkit.data.batches import statistics_sample
from trainkit.data.cache import FeatureCache
from trainkit.data.dataset import Dataset, Images, InMemory
from trainkit.data.folder import Photos
from trainkit.errors import UserError
from trainkit.model.classifier import Classifier
from trainkit.model.features import FrozenBody
from trainkit.nn import layers, weights
from trainkit.runs.checkpoint import Checkpoint, as_stored
from trainkit.settings import trains_head_only
from trainkit.training import calibration, memory, ridge
from trainkit.training.cluster import Cluster

SAMPLE = 2000  # Images that the choice rests on. Its cost grows with their cube.
_LENGTH = 8  # Of the standardised features. With it, learning rates of 0.001 to 0.3 all work.

Names = tuple[str, ...]
Declared = dict[str, weights.Weight]


def prepared(
    settings: Settings, dataset: Dataset, declared: Declared, first: Checkpoint, cluster: Cluster
) -> tuple[Checkpoint, Declared, Dataset | None]:
    """Returns the checkpoint to start from, its weights, and the features if only a head trains."""
    network, head_only = first.description.network(), trains_head_only(settings)
    is_fitting = not first.source and network.has_plain_head()
    if not is_fitting and not head_only:
        return first, declared, None
    names, train = network.head_inputs, dataset.train
    with (
        Classifier(first) as classifier,
        contextlib.closing(FeatureCache(settings.cache_gb)) as cache,
    ):
        body = FrozenBody(classifier, first, cache, pooled=is_fitting or bool(names))
        note("Passing each image through the frozen body, once.")
        importance = np.ones(network.num_classes)
        if settings.balance_classes:
            importance = dataset.class_weights()
        if is_fitting:
            names, trial = _choose(body, train, importance, settings, cluster)
        wanted = {"train": train}
        if head_only:
            wanted[dataset.validation_name] = dataset.validation
        count, width = sum(len(part.labels) for part in wanted.values()), len(body.columns(names))
        memory.require_room_for_features(count, width)
        shape = [width] if names else classifier.outputs.features.shape[1:]
        parts = {}
        for part, images in wanted.items():
            features = _features(body, images, np.arange(len(images.labels)), names, cluster)
            parts[part] = InMemory(features.reshape(-1, *shape), images.labels)
        if (reused := count - sum(cluster.gather_numbers(body.computed))) > 0:
            note(f"The features of {reused:,} of the {count:,} images were known from before.")
    if head_only:  # Layers that learn will give other features.
        first = first.described(features_key=body.key)
    if is_fitting:
        labels, shares = train.labels, importance[train.labels]
        head = ridge.fit(parts["train"].values, labels, shares, network.num_classes, trial)
        spread = calibration.spread(lambda some, rows: head(some.plain(rows)), parts["train"])
        first, declared = _with_head(first.described(fitted_spread=spread), names, head)
        first = cluster.from_chief(first if cluster.is_chief else None)
    return first, declared, dataclasses.replace(dataset, parts=parts) if head_only else None


def _features(
    body: FrozenBody, images: Images, indices: np.ndarray, names: Names, cluster: Cluster
) -> np.ndarray:
    """Without `names`, all of them. Each worker passes its share."""
    columns = body.columns(names)
    features = np.zeros((len(indices), len(columns)), np.float32)
    mine = indices[indices % cluster.num_workers == cluster.worker]
    for index, row in body.rows(images, mine, hold=not names and bool(body.stages)):
        features[indices.searchsorted(index)] = row[columns]
    if not np.isfinite(features := cluster.merge(features)).all():
        raise UserError(
            "The weights of --init_from give these images features that are not finite."
        )
    return features


def candidates(stages: Sequence[Sequence[str]], reaching: int) -> list[Names]:
    """The end of a late stage alone, or all blocks up to a stage's end.

    Each set ends at the block of index `reaching`, or later.
    """
    blocks = [name for stage in stages for name in stage]
    ends = [blocks.index(stage[-1]) for stage in stages[-3:]]
    alone = [(blocks[end],) for end in ends[-2:] if end >= reaching]
    return list(
        dict.fromkeys([*alone, *(tuple(blocks[: end + 1]) for end in ends if end >= reaching)])
    )


def _sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """Four images of each class in turn, so that rare classes are in it."""
    shuffled = statistics_sample(len(labels), seed)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.arange(len(labels)) - labels[by_class].searchsorted(labels[by_class])
    return np.sort(by_class[np.argsort(ranks // 4, kind="stable")[:SAMPLE]])


def _choose(
    body: FrozenBody, train: Images, importance: np.ndarray, settings: Settings, cluster: Cluster
) -> tuple[Names, ridge.Trial]:
    sample = _sample(train.labels, settings.seed)
    features, labels = _features(body, train, sample, (), cluster), train.labels[sample]
    shares = importance[labels] * np.bincount(train.labels)[labels] / np.bincount(labels)[labels]
    families = train.families[sample] if isinstance(train, Photos) else sample
    trials = {
        names: ridge.cross_validate(
            features[:, body.columns(names)], labels, shares / shares.mean(), families
        )
        for names in candidates(body.stages, body.first_block_from(settings.unfreeze_from))
    }
    best = min(trials.values(), key=lambda trial: trial.losses.mean())

    def ties(trial: ridge.Trial) -> bool:
        """Within half a standard error of the best."""
        gaps = trial.losses - best.losses
        return bool(gaps.mean() <= 0.5 * gaps.std() / len(gaps) ** 0.5 + 1e-3)

    smallest = min(filter(lambda n: ties(trials[n]), trials), key=lambda n: len(body.columns(n)))
    chosen = tuple(cluster.gather(smallest)[0])
    _announce(
        body, trials, chosen, len(sample), "balanced error" if settings.balance_classes else "error"
    )
    return chosen, trials[chosen]


def _announce(
    body: FrozenBody, trials: dict[Names, ridge.Trial], chosen: Names, count: int, error: str
) -> None:
    titles = {names: " to ".join(dict.fromkeys([names[0], names[-1]])) for names in trials}
    width = max(10, *map(len, titles.values()))
    lines = [
        f"Cross-validation within {count:,} training images:",
        f"  {'end points':{width}}  features  penalty  {error:>14}   loss",
        *(
            f"  {titles[names]:{width}}{len(body.columns(names)):10,}{trial.penalty:9g}"
            f"{trial.error:16.1%}{trial.losses.mean():7.3f}{'  <' * (names == chosen)}"
            for names, trial in trials.items()
        ),
        f"Chose {titles[chosen]}, with a ridge penalty of {trials[chosen].penalty:g}.",
    ]
    note("\n".join(lines))


def _with_head(first: Checkpoint, names: Names, head: ridge.Head) -> tuple[Checkpoint, Declared]:
    network = dataclasses.replace(first.description.network(), head_inputs=names)
    declared = weights.declare(network)
    parts = {name: weight.part for name, weight in declared.items()}
    fitted = head._replace(scale=head.scale * _LENGTH, weights=head.weights / _LENGTH)._asdict()
    arrays = {
        name: fitted[name.partition(f"{layers.FITTED_HEAD}/")[2]]
        if part == weights.HEAD
        else first.weights[name]
        for name, part in parts.items()
    }
    if dropped := sum(a.size for name, a in first.part(weights.BODY).items() if name not in arrays):
        note(f"The layers after {names[-1]} are left out of the model: {dropped:,} weights.")
    first = first.described(fields=as_stored(vars(network)), weights=parts)
    return dataclasses.replace(first, weights=arrays), declared
