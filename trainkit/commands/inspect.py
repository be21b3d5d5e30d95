"""The inspect command: a network's layers and cost, and pictures of what goes on inside it."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit import plots, tables
from trainkit.console import note
from trainkit.data import layout, sources, tree
from trainkit.data.batches import Batch, Step, statistics_sample
from trainkit.data.dataset import Dataset, Images, Seen
from trainkit.errors import UserError
from trainkit.files import write_into
from trainkit.model import classifier
from trainkit.model.classifier import Classifier
from trainkit.nn import anatomy, layers, weights
from trainkit.nn.network import Mode
from trainkit.runs.checkpoint import Checkpoint, Description
from trainkit.settings import network_of, of_run, refuse_unused, resolve, trains_head_only
from trainkit.training import edits

MakeBatch = Callable[[Settings, Images, Step], Batch]

_RESPONSE_PIXELS = 500 * 32**2  # As many images as have these.
_MAPS, _MAP_ROWS, _MOST_IMAGES = 8, 12, 16


def inspect(settings: Settings, paths: Sequence[str], make_batch: MakeBatch) -> Iterable[str]:
    if paths and not tree.is_image(Path(paths[0])):
        model, *paths = paths
        given = {*settings.given, "test_ckpt_path"}
        settings = dataclasses.replace(settings, test_ckpt_path=model, given=given)
    if (paths and not settings.output) or len(paths) > _MOST_IMAGES:
        raise UserError(
            f"inspect draws the feature maps of up to {_MOST_IMAGES} images, into --output."
        )
    is_trained = not {"version", "test_ckpt_path"}.isdisjoint(settings.given)
    checkpoint, training = _trained(settings) if is_trained else _untrained(settings)
    with FLAGS.showing(vars(training)):
        network = checkpoint.description.network()
        rows = anatomy.layers(network)
        if settings.output:
            _draw(checkpoint, training, settings, paths, make_batch)
    totals = anatomy.totals(rows)
    if settings.json:
        result = {"network": network.title, **totals, "layers": [row._asdict() for row in rows]}
        return json.dumps(result, indent=2).split("\n")
    cells = [
        [x.name, " x ".join(map(str, x.shape)), f"{x.parameters:,}", f"{x.flops:,}"] for x in rows
    ]
    cells.append(["all", "", *(f"{total:,}" for total in totals.values())])
    return [
        f"{network.title}, {checkpoint.source or 'untrained'}",
        *tables.aligned(["layer", "output", "parameters", "FLOPs"], cells),
        "FLOPs are one image's multiply-adds, in convolutions and matrix products.",
    ]


def _trained(settings: Settings) -> tuple[Checkpoint, Settings]:
    if extra := [name for name in settings.given if "eval" not in FLAGS.declared[name].commands]:
        raise UserError(f"--{extra[0]} is for an untrained network, so leave it or the model out.")
    checkpoint = classifier.load_for_use(settings)
    data = {
        name: getattr(settings, name) for name in ("dataset", "data_dir") if name in settings.given
    }
    held = {"image_size": checkpoint.description.input_size, "given": data.keys()}
    return checkpoint, classifier.with_data_of(
        checkpoint, of_run(checkpoint.settings | data | held)
    )


def _untrained(settings: Settings) -> tuple[Checkpoint, Settings]:
    names = FLAGS.of_command("train").keys() & settings.given
    training = resolve({name: getattr(settings, name) for name in names})
    if training.init_from:
        raise UserError(
            f"That recipe starts from weights. Give --test_ckpt_path={training.init_from}."
        )
    refuse_unused(training)
    classes, size = 100 if training.dataset == "cifar100" else 10, 32
    if training.dataset == "folder":
        classes = len({entry.class_name for entry in layout.read(training.data_dir).entries})
        size = training.image_size
    with FLAGS.showing(vars(training)):
        (network := network_of(training, classes)).check(training)
    fraction = None if training.dataset == "folder" else 1.0
    description = Description(
        training.model, training.variant, vars(network), (), size, fraction, {}
    )
    return Checkpoint("", description, {}), training


def _data(checkpoint: Checkpoint, training: Settings) -> Dataset | None:
    try:
        if checkpoint.description.input_size != 32 and training.dataset != "folder":
            raise UserError("Give --data_dir.")
        return sources.load(training, checkpoint.seen() if checkpoint.settings else Seen())
    except UserError as error:
        note(f"The pictures that need training images are left out. {error}")
        return None


def _opened(
    checkpoint: Checkpoint, training: Settings, settings: Settings, data: Dataset | None
) -> Classifier:
    if checkpoint.source:
        return classifier.open_for_use(checkpoint, settings)
    network = checkpoint.description.network()
    arrays = weights.fresh(weights.declare(network, training.seed), training.seed)
    arrays |= network.weights_from_data(data.train) if data else {}
    # It has no statistics yet, so it answers as in its first training step.
    return Classifier(
        dataclasses.replace(checkpoint, weights=arrays), Mode(False, layers.Statistics("batch"))
    )


def _draw(
    checkpoint: Checkpoint,
    training: Settings,
    settings: Settings,
    paths: Sequence[str],
    make_batch: MakeBatch,
) -> None:
    fit, files = checkpoint.description.fit(), {}
    images = [fit.plain(Path(path).expanduser()) for path in paths]
    data, sample = _data(checkpoint, training), np.array(images)
    with _opened(checkpoint, training, settings, data) as model:
        title, ops = model.network.title, anatomy.ops_before(model.outputs.logits)
        first = next((op for op in ops if op.type == "Conv2D"), None)
        if first and first.inputs[1].shape[2] == 3:
            filters = model.session.run(first.inputs[1]).transpose(3, 0, 1, 2)[:64]
            tiles = [(0.5 + each / (2 * abs(each).max() + 1e-12), "") for each in filters]
            files["first_filters.png"] = plots.grid(tiles, f"The first filters of {title}")
        if data:
            count = max(_RESPONSE_PIXELS // model.network.image_size**2, 16)
            sample = data.train.plain(statistics_sample(len(data.train.labels), 0)[:count])
        if data and (checkpoint.settings or not checkpoint.source):
            files["training_batch.png"] = _batch_picture(training, data, make_batch)
            if edits.has_other_batches(checkpoint.description.code):
                note("The run made its batches with other code than training_batch.png shows.")
        norms = [op.outputs[0] for op in ops if op.type.startswith("FusedBatchNorm")]
        if norms and len(sample):
            deviations = model.deviations(norms, sample)
            files["layer_responses.png"] = plots.responses(
                deviations, f"Layer responses of {title}, on {len(sample)} images"
            )
        for number, (path, image) in enumerate(zip(paths, images, strict=True), 1):
            heading = f"The most active channels of {title} for {Path(path).name}"
            files[f"feature_maps_{number}.png"] = plots.sheet(_feature_maps(model, image), heading)
    write_into(settings.output, files)


def _batch_picture(training: Settings, data: Dataset, make_batch: MakeBatch) -> bytes:
    shown = dataclasses.replace(training, train_batch_size=32, freeze_body=False)
    if trains_head_only(training):
        shown = dataclasses.replace(shown, augment="none")
    with FLAGS.showing(vars(shown)):
        batch = make_batch(shown, data.train, Step(shown.seed, 0))
    names = [data.class_names[label] for label in batch.labels]
    if batch.partners is not None:
        names = [
            f"{name}\n+ {data.class_names[other]}"
            for name, other in zip(names, batch.partners, strict=True)
        ]
    tiles = list(zip(np.clip(batch.inputs / 255, 0, 1), names, strict=True))
    return plots.grid(tiles, f"A training batch, with --augment={shown.augment}")


def _feature_maps(
    model: Classifier, image: np.ndarray
) -> list[tuple[str, list[tuple[np.ndarray, str]]]]:
    grids = [
        (name, x)
        for name, x in model.outputs.end_points.items()
        if x.shape.rank == 4 and x.shape[1] > 1
    ]
    chosen = dict(
        grids[i]
        for i in np.linspace(0, len(grids) - 1, min(len(grids), _MAP_ROWS)).round().astype(int)
    )
    rows = [("input", [(image, "")])]
    for name, maps in model.session.run(chosen, {model.images: image[None]}).items():
        channels = np.argsort(-maps[0].std(axis=(0, 1)))[:_MAPS]
        rows.append((name, [(maps[0, :, :, channel], str(channel)) for channel in channels]))
    return rows
