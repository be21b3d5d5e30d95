"""Everything that is settled before the first step: settings, data, network and first weights."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

from cifar10_app import datasets, first_state, restore, resume, weights
from cifar10_app.models import MODELS, Architecture
from cifar10_app.restore import Restored
from hyper_parameters import Settings, UserError, resolve
from trainkit.checkpoints import NEXT_STEP, Arrays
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
    trained_names: set[str]  # The variables that are not frozen.
    description: dict[str, Any]  # Goes into each checkpoint.

    @property
    def steps(self) -> range:
        """Those that are still to run."""
        return range(int(self.state.get(NEXT_STEP, 0)), self.schedule.steps)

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
    _refuse_unusable(settings, num_replicas)

    previous = earlier or source
    dataset = datasets.load(settings, previous.description.get("photos") if previous else None)
    architecture = Architecture(
        **{name: getattr(settings, name) for name in ("model", "variant", "image_size")},
        **{name: getattr(settings, name) for name in MODELS[settings.model].size_settings},
        class_names=dataset.class_names,
        input_size=dataset.input_size,
        crop_fraction=dataset.crop_fraction,
    )
    trained_names = _trained_names(architecture, settings)
    if earlier:
        resume.check_data(earlier, dataset, settings, run)
        state = first_state.continued(earlier, dataset, num_replicas)
    else:
        state = first_state.new(architecture, source, dataset, settings.seed)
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
    return Plan(settings, dataset, architecture, state, trained_names, description), inherited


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


def _refuse_unusable(settings: Settings, num_replicas: int) -> None:
    for name in settings.given:
        if reason := settings.why_unused(name):
            raise UserError(f"--{name} would have no effect: {reason}.")
    if settings.recipe == "finetune" and not settings.init_from:
        raise UserError("--recipe=finetune needs weights to start from. Give --init_from.")
    if (batch_size := settings.train_batch_size) % num_replicas:
        raise UserError(
            f"{num_replicas} replicas cannot share --train_batch_size={batch_size} evenly."
        )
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
    trained_names = _trained_names(architecture, settings)
    return Plan(settings, dataset, architecture, state, trained_names, description)


def _trained_names(net: Architecture, settings: Settings) -> set[str]:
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
