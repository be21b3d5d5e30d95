"""From flags to all that is settled before the first step: settings, data and first weights."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parameters import FLAGS, Settings
from trainkit.console import note
from trainkit.data import skipping, sources
from trainkit.data.dataset import Dataset, Seen, split_of
from trainkit.errors import UserError
from trainkit.model import classifier, loading
from trainkit.nn import weights
from trainkit.nn.weights import Weight
from trainkit.runs.checkpoint import Checkpoint, Description, Private, as_stored
from trainkit.runs.history import lacks_closing_row
from trainkit.runs.run import Run
from trainkit.runtime import arithmetic
from trainkit.settings import (
    in_steps,
    is_path,
    network_of,
    refuse_unused,
    resolve,
    trains_head_only,
    used,
)
from trainkit.training import first_weights, memory, resume, schedules, transfer
from trainkit.training.cluster import Cluster

# Besides those that affect the result, these must match for workers to keep in step.
_SHARED_SETTINGS = ("train_steps", "report_freq", "is_full_validation", "validation_batch_size")

Flags = Mapping[str, Any]
CodeDigests = Callable[[], dict[str, str]]


class Start(NamedTuple):
    settings: Settings
    dataset: Dataset
    declared: dict[str, Weight]
    first: Checkpoint  # Its source is empty, unless the run continues.
    features: Dataset | None = None  # They stand in for the images, if only a head trains.

    @property
    def is_finished(self) -> bool:
        left = self.settings.train_steps - self.first.next_step
        return left < 0 or (left == 0 and not lacks_closing_row(self.first.state))


@contextlib.contextmanager
def opened(flags: Flags, code: CodeDigests) -> Iterator[tuple[Start, Cluster, Run]]:
    """The chief, which alone has the run's folder, decides. The other workers check that."""
    settings = resolve(flags := sources.with_kind(flags))
    with Cluster(settings) as cluster, contextlib.ExitStack() as stack:
        with cluster.together():
            run = stack.enter_context(Run(settings.version, writes=cluster.is_chief))
            start = _decide(flags, code, run, cluster) if cluster.is_chief else None
        first = cluster.from_chief(start and start.first)
        with cluster.together():
            start = start or _follow(flags, code, first)
        with FLAGS.showing(vars(start.settings)):
            if start.settings.freeze_body and not start.is_finished:
                start = _with_frozen_body(start, cluster)
            yield start, cluster, run


def _with_frozen_body(start: Start, cluster: Cluster) -> Start:
    first_weights.trained_names(start.settings, start.declared)
    first, declared, features = transfer.prepared(*start[:4], cluster)
    return Start(start.settings, start.dataset, declared, first, features)


def _decide(flags: Flags, code: CodeDigests, run: Run, cluster: Cluster) -> Start:
    settings, replicas = resolve(flags), cluster.num_replicas
    earlier, origin = resume.checkpoint_to_continue(settings, run)
    source, kept = None, list[dict[str, Any]]()
    if earlier:
        settings, kept = _continuing(flags, earlier), earlier.description.kept
    elif settings.init_from:
        source = loading.load_trained(settings.init_from, settings)
        kept = [source.description.architecture() | _image_size_of(source, settings)]
        settings = resolve(flags, kept)

    with FLAGS.showing(vars(settings)):
        previous = earlier or source
        head_inputs = previous.description.fields.get("head_inputs", ()) if previous else ()
        digests, network, changes = code(), network_of(settings, 10, head_inputs), list[str]()
        if earlier:
            resume.check_architecture(earlier, settings, network, resume.new_run_advice(run))
            changes = resume.check_settings(earlier, settings, digests, run)
        if source:
            resume.check_architecture(source, settings, network, "--init_from decides that.")
        _refuse_unusable(settings, replicas, is_new=not earlier)
        network.check(settings)
        memory.require_room(settings, network, cluster.num_workers)

        seen = previous.seen() if previous else Seen()
        if not earlier:  # A new run fits photos to the network in its own way.
            seen = Seen(seen.split, seen.photos, seen.looks)
        dataset = sources.load(settings, seen)
        if previous:
            first_weights.require_unseen_validation(previous, dataset, settings)
        network = network_of(settings, len(dataset.class_names), head_inputs)
        declared = weights.declare(network, settings.seed)
        if earlier:
            changes += resume.check_data(earlier, dataset, settings, run)
            resume.note_other_hardware(earlier, settings, replicas)
            arrays = first_weights.continued(earlier, declared, dataset)
        elif source:
            arrays = first_weights.taken_from(source, network, declared, dataset, settings)
        else:
            arrays = weights.fresh(declared, settings.seed)
            arrays |= network.weights_from_data(dataset.train)

    epoch = _epoch(earlier, dataset, settings)
    settings = in_steps(settings, *epoch)
    recorded = _recorded(settings, declared)
    paths = {k: recorded.pop(k) for k in list(recorded) if is_path(k, recorded[k])}
    description = Description(
        settings.model,
        settings.variant,
        as_stored(vars(network)),
        dataset.class_names,
        dataset.input_size,
        dataset.crop_fraction,
        {name: weight.part for name, weight in declared.items()},
        white_level=dataset.white_level,
        settings=recorded,
        given=list(settings.given),
        kept=kept,
        code=digests,
        epoch=epoch,
        fingerprint=dataset.fingerprint,
        split=split_of(dataset.photos, seen.split),
        replicas=replicas,
        arithmetic=arithmetic(settings.precision),
        origin=origin,
        **(_carried_over(earlier, settings, changes) if earlier else _of_new_run(source)),
    )
    data_dir = str(Path(paths["data_dir"]).expanduser().absolute()) if "data_dir" in paths else ""
    continues, state = (earlier.source, earlier.state) if earlier else ("", {})
    if earlier and not _has_same_images(earlier, settings, dataset):
        state = {name: array for name, array in state.items() if name != skipping.STORED}
    private = Private(paths, data_dir, dataset.photos, dataset.looks)
    first = Checkpoint(continues, description, arrays, state, private)
    return Start(settings, dataset, declared, first)


def _of_new_run(source: Checkpoint | None) -> dict[str, Any]:
    digest = source.digest() if source else ""
    return {"run_id": uuid.uuid4().hex, "first_weights": digest, "seconds": 0}


def _carried_over(earlier: Checkpoint, settings: Settings, changes: list[str]) -> dict[str, Any]:
    held = earlier.description
    return {
        "run_id": held.run_id or uuid.uuid4().hex,
        "first_weights": held.first_weights,
        "seconds": held.seconds,
        "changes": held.changes + [f"{text} at step {earlier.next_step}" for text in changes],
        "features_key": held.features_key if _keeps_body(earlier, settings) else "",
        "fitted_spread": held.fitted_spread,
    }


def _has_same_images(earlier: Checkpoint, settings: Settings, dataset: Dataset) -> bool:
    return earlier.description.fingerprint == dataset.fingerprint and all(
        earlier.settings.get(name, 0) == getattr(settings, name)
        for name in ("validation_size", "train_size")
    )


def _keeps_body(earlier: Checkpoint, settings: Settings) -> bool:
    was_frozen = earlier.settings.get("freeze_body") and not earlier.settings.get("unfreeze_from")
    return bool(was_frozen) and trains_head_only(settings)


def _epoch(earlier: Checkpoint | None, dataset: Dataset, settings: Settings) -> list[int]:
    """A run's length in steps stays, even if its photos or its batch size change."""
    images = len(dataset.train.labels)
    if not earlier or not earlier.settings:
        return [images, settings.train_batch_size]
    if earlier.description.epoch:
        return earlier.description.epoch
    images += settings.validation_size - earlier.settings.get("validation_size", 0)
    return [
        len(earlier.description.split.get("train", ())) or images,
        earlier.settings["train_batch_size"],
    ]


def _image_size_of(source: Checkpoint, settings: Settings) -> dict[str, int]:
    """Weights work best at their own size. But small images are not enlarged to that of photos."""
    size = source.description.fields["image_size"]
    if settings.dataset == "folder" or source.description.input_size == 32:
        return {"image_size": size}
    if "image_size" not in settings.given:
        note(f"{source.source} was trained on photos of {size} px. This run's images are smaller.")
    return {}


def _follow(flags: Flags, code: CodeDigests, first: Checkpoint) -> Start:
    settings = _continuing(flags, first)
    with FLAGS.showing(vars(settings)):
        changes = resume.differences(first, settings).items()
        matter = [
            t for k, t in changes if FLAGS.declared[k].affects_result or k in _SHARED_SETTINGS
        ]
        if matter := matter or resume.code_differences(first, code()):
            raise UserError(f"Workers must have the chief's settings, but here {matter[0]}.")
        dataset = sources.load(settings, first.seen())
        if dataset.fingerprint != first.description.fingerprint:
            raise UserError(f"The data in {settings.data_dir} differs from the chief's.")
        return Start(settings, dataset, weights.declare(first.description.network()), first)


def _continuing(flags: Flags, earlier: Checkpoint) -> Settings:
    repeated = resume.repeated_flags(earlier) if resolve(flags).is_use_ckpt else {}
    settings = resolve(flags, earlier.description.kept, repeated)
    # An edited default names new data. Otherwise it is where it was, wherever we stand now.
    typed = earlier.settings.get("data_dir")
    if "data_dir" in earlier.description.given or settings.data_dir == typed:
        found = classifier.with_data_of(earlier, settings)
        settings = settings if _same_place(found.data_dir, settings.data_dir) else found
    return in_steps(settings, *earlier.description.epoch) if earlier.description.epoch else settings


def _same_place(first: str, second: str) -> bool:
    return Path(first).expanduser().absolute() == Path(second).expanduser().absolute()


def _refuse_unusable(settings: Settings, replicas: int, *, is_new: bool) -> None:
    refuse_unused(settings)
    if settings.freeze_body and not settings.init_from and is_new:
        raise UserError("A frozen body needs weights to start from. Give --init_from.")
    for _, size in schedules.asked_sizes(settings):
        if size < min(schedules.SMALLEST_SIZE, settings.image_size) and (
            is_new or "small_images" in settings.given
        ):
            raise UserError(
                f"--small_images={settings.small_images} would make images of {size} px. The "
                f"least is {schedules.SMALLEST_SIZE}."
            )
    if (batch_size := settings.train_batch_size) % replicas:
        raise UserError(f"{replicas} replicas cannot share --train_batch_size={batch_size} evenly.")


def _recorded(settings: Settings, declared: Mapping[str, Weight]) -> dict[str, Any]:
    recorded = used(settings)
    if settings.weight_decay and not any(weight.decays for weight in declared.values()):
        cause = "no weight has a regularizer. Make weights with resnet.create_variables"
        if settings.is_chosen("weight_decay"):
            raise UserError(f"--weight_decay would have no effect: {cause}.")
        note(f"There is no weight decay, as {cause} to get it.")
        del recorded["weight_decay"]
    return recorded
