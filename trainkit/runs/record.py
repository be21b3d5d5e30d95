"""A run's small history, without its weights. It is all that `compare` needs."""

import dataclasses
import json
from typing import Any

from hyper_parameters import FLAGS
from trainkit.errors import UserError
from trainkit.runs import history
from trainkit.runs.checkpoint import FORMAT_VERSION, Checkpoint

FILE = "history.json"


@dataclasses.dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # Those that affect the result, and facts that work like them.
    given: list[str]
    data: str  # Equal for runs that were scored on the same images.
    data_name: str
    scored_on: str  # "test" or "validation".
    steps_done: int
    error: float | None  # On every image. None until the run has finished.
    parameters: int | None
    flops: int | None
    seconds: float | None
    curve: list[history.Point]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Record":
        held, every = checkpoint.description, checkpoint.settings
        matter = {k for k in every if k not in FLAGS.declared or FLAGS.declared[k].affects_result}
        settings = {k: v for k, v in every.items() if k in matter or k == "train_steps"}
        fields = {k: v for k, v in held.architecture().items() if k not in FLAGS.declared}
        facts = {
            "first weights": held.first_weights or every.get("init_from"),
            "precision": held.arithmetic or every["precision"],
            "num_replicas": held.replicas,
            "changed on the way": "; ".join(held.changes),
            "network code": held.cost.get("graph"),
            "training code": held.code,
        }
        is_held_out = every.get("validation_size") or "validation" in held.split
        closing = history.closing_row(checkpoint.state)
        return cls(
            settings | fields | facts,
            held.given,
            f"{held.fingerprint} {every.get('validation_size', 0)}",
            every.get("data_dir", "photos") if every["dataset"] == "folder" else every["dataset"],
            "validation" if is_held_out else "test",
            checkpoint.next_step,
            closing.validation_error if closing else None,
            held.cost.get("parameters"),
            held.cost.get("flops"),
            held.seconds,
            history.curve_of(checkpoint.state),
        )

    def to_json(self) -> bytes:
        stored = {"cifar10_train_format": FORMAT_VERSION, **vars(self), "curve": None}
        rows = ",\n".join(f"  {json.dumps(point._asdict())}" for point in self.curve)
        return (
            json.dumps(stored, indent=1)
            .replace('"curve": null', f'"curve": [\n{rows}\n ]')
            .encode()
        )

    @classmethod
    def from_json(cls, content: bytes, name: str) -> "Record":
        try:
            stored = json.loads(content)
            if stored.pop("cifar10_train_format") > FORMAT_VERSION:
                raise UserError(f"{name} was written by a newer release. Upgrade to open it.")
            return cls(**stored | {"curve": [history.Point(**point) for point in stored["curve"]]})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{name} is no run's {FILE}, or it is damaged. Name the run's checkpoint instead."
            ) from error
