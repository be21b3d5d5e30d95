"""Everything that is settled before the first step: settings, data, network and first weights."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_app import datasets, restore, resume, weights
from cifar10_app.models import MODELS, Architecture
from cifar10_app.restore import Restored
from hyper_parameters import Settings, UserError, resolve
from trainkit.checkpoints import NEXT_STEP, Arrays
from trainkit.console import note
from trainkit.data.dataset import Dataset
from trainkit.distribute import Cluster
from trainkit.run import Run
from trainkit.schedule import Schedule

# Besides those that affect the result, these must match for workers to keep in step.
_SHARED_SETTINGS = ("train_steps", "report_freq", "is_full_validation", "validation_batch_size")


@dataclasses.dataclass(frozen=True)
class Plan:
    settings: Settings
    dataset: Dataset
    architecture: Architecture
    state: Arrays  # Weights, and for a run that continues also momentum, step and history.
    description: dict[str, Any]  # Goes into each checkpoint.

    @property
    def first_step(self) -> int:
        return int(self.state.get(NEXT_STEP, 0))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.settings, len(self.dataset.train.labels))


def agree_on_plan(cluster: Cluster, run: Run | None) -> Plan:
    """The chief, which alone has the run's folder, makes the plan. Other workers check it."""
    plan, inherited = None, None
    with cluster.together():
        if run:
            plan, inherited = _make_plan(run, cluster.num_replicas)
    inherited, description = cluster.gather([inherited, plan and plan.description])[0]
    state = cluster.from_chief(plan.state if plan else {})
    with cluster.together():
        plan = plan or _follow_plan(resolve(**inherited), description, state)
        cluster.share_of(plan.settings.train_batch_size)
    return plan


def _make_plan(run: Run, num_replicas: int) -> tuple[Plan, dict[str, Any]]:
    """Also returns what checkpoints added to the flags, as arguments of resolve()."""
    settings = resolve()
    earlier, origin = resume.checkpoint_to_continue(settings, run)
    source = None if earlier or not settings.init_from else restore.load(settings.init_from)
    inherited = _inheritance(settings, earlier, source)
    settings = resolve(**inherited)
    if earlier:
        settings = datasets.with_data_of_run(settings, earlier.description)
        resume.check_settings(earlier, settings, run)
    if source:
        resume.check_architecture(source, settings, "--init_from decides that. Leave the flag out.")
    _refuse_unusable(settings)

    previous = earlier or source
    dataset = datasets.load(settings, previous.description.get("photos") if previous else None)
    architecture = Architecture(
        **{name: getattr(settings, name) for name in ("model", "variant", "image_size")},
        **{name: getattr(settings, name) for name in MODELS[settings.model].size_settings},
        class_names=dataset.class_names,
        input_size=dataset.input_size,
        crop_fraction=dataset.crop_fraction,
    )
    trained_names(architecture, settings)
    if earlier:
        resume.check_data(earlier, dataset, settings, run)
        state = _continued_state(earlier, dataset, num_replicas)
    else:
        state = _first_weights(architecture, source, dataset, settings.seed)
    description = {
        "title": f"{architecture.title} on {dataset.title}",
        "architecture": dataclasses.asdict(architecture),
        "settings": settings.for_training(),
        "given": {k: v for k, v in settings.given.items() if k in settings.for_training()},
        "data_dir": "" if settings.why_unused("data_dir") else _absolute(settings.data_dir),
        "fingerprint": dataset.fingerprint,
        "photos": dataset.photos,
        "replicas": num_replicas,
        "run_id": (earlier and earlier.description.get("run_id")) or uuid.uuid4().hex,
        "origin": origin,
        "continues": earlier.checkpoint.source if earlier else "",
        "inherits_architecture": bool(inherited["architecture"]),
    }
    return Plan(settings, dataset, architecture, state, description), inherited


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _inheritance(
    settings: Settings, earlier: Restored | None, source: Restored | None
) -> dict[str, Any]:
    """Weights from elsewhere dictate the architecture, and --is_use_ckpt repeats earlier flags."""
    if earlier and earlier.description.get("inherits_architecture", True):
        source = earlier
    return {
        "repeated": resume.repeated_flags(earlier) if earlier and settings.is_use_ckpt else {},
        "architecture": source.architecture.settings() if source else {},
    }


def _refuse_unusable(settings: Settings) -> None:
    for name in settings.given:
        if reason := settings.why_unused(name):
            raise UserError(f"--{name} would have no effect: {reason}.")
    if settings.recipe == "finetune" and not settings.init_from:
        raise UserError("--recipe=finetune needs weights to start from. Give --init_from.")
    MODELS[settings.model].check(settings)


def _follow_plan(settings: Settings, description: dict[str, Any], state: Arrays) -> Plan:
    changes = resume.differences(description["settings"], settings)
    for name in changes:
        if settings.affects_result(name) or name in _SHARED_SETTINGS:
            raise UserError(
                f"Workers must have the same settings, but {name} is "
                f"{description['settings'][name]!r} on the chief "
                f"and {getattr(settings, name)!r} here."
            )
    settings = datasets.with_data_of_run(settings, description)
    dataset = datasets.load(settings, description["photos"])
    if dataset.fingerprint != description["fingerprint"]:
        raise UserError(f"The data in {settings.data_dir} differs from the chief's.")
    architecture = Architecture.from_json(description["architecture"])
    return Plan(settings, dataset, architecture, state, description)


def _continued_state(earlier: Restored, dataset: Dataset, num_replicas: int) -> Arrays:
    net, checkpoint = earlier.architecture, earlier.checkpoint
    state = dict(checkpoint.arrays)
    if not earlier.has_statistics:
        state |= restore.measure_statistics(
            net, earlier.checked_weights(), dataset.train, dataset.title
        )
    found = dataclasses.replace(checkpoint, arrays=state).weights
    weights.require(found, weights.shapes(net, training=True), checkpoint.source, net)
    if (before := earlier.description.get("replicas", 1)) != num_replicas:
        note(
            f"The run had {before} replica(s) and now has {num_replicas}. Batch norm works per "
            "replica, so the result will not be bit-identical to that of an unchanged run."
        )
    return state


def _first_weights(
    net: Architecture, source: Restored | None, dataset: Dataset, seed: int
) -> Arrays:
    shapes = weights.shapes(net, training=True)
    if not source:
        return weights.fresh(net, seed, list(shapes)) | net.row.weights_from_data(
            net, dataset.train
        )

    state, available = source.checked_weights(with_head=False), source.checkpoint.weights
    note(f"Starting from the weights of {source.checkpoint.source}.")
    for head in filter(None, (net.row.head, net.row.aux_head)):
        wanted = {name: shape for name, shape in shapes.items() if name.startswith(head)}
        offered = {name: array for name, array in available.items() if name.startswith(head)}
        if not offered:
            cause = "those weights have none"
        elif source.architecture.class_names != net.class_names:
            cause = "the classes differ"
        elif source.architecture.image_size != net.image_size and not _fits(offered, wanted):
            cause = "the image size differs"
        else:
            weights.require(offered, wanted, source.checkpoint.source, net)
            state |= offered
            continue
        note(f"The head {head}* starts afresh: {cause}.")
        state |= weights.fresh(net, seed, list(wanted))
    if not source.has_statistics:
        state |= restore.measure_statistics(net, state, dataset.train, dataset.title)
    return state


def _fits(arrays: Arrays, shapes: weights.Shapes) -> bool:
    return {name: np.shape(array) for name, array in arrays.items()} == shapes


def trained_names(net: Architecture, settings: Settings) -> set[str]:
    """The variables that are not frozen."""
    names = list(weights.shapes(net, training=True))
    if settings.recipe != "finetune":
        return set(names)
    if settings.trains_head_only:
        return {name for name in names if name.startswith(net.row.head)}
    end_points = [name.removeprefix(net.row.scope).split("/")[0] for name in names]
    if settings.unfreeze_from not in end_points:
        raise UserError(
            f"--unfreeze_from={settings.unfreeze_from} names no layer with weights in {net.title}. "
            f"Choose from {', '.join(dict.fromkeys(end_points))}."
        )
    return set(names[end_points.index(settings.unfreeze_from) :])
