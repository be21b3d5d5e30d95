"""The weights that training starts from, if a checkpoint gives them, and which of them learn."""

import dataclasses
from collections.abc import Mapping

from hyper_parameters import Settings
from trainkit.console import note
from trainkit.data.dataset import Dataset
from trainkit.errors import UserError
from trainkit.model import classifier, loading
from trainkit.nn import weights
from trainkit.nn.network import Network
from trainkit.nn.weights import AUXILIARY, BODY, HEAD, Arrays, Weight
from trainkit.runs.checkpoint import Checkpoint
from trainkit.settings import trains_head_only


def continued(earlier: Checkpoint, declared: Mapping[str, Weight], dataset: Dataset) -> Arrays:
    classifier.require_weights(earlier, declared, BODY, AUXILIARY, HEAD)
    classifier.require_same_behaviour(earlier)
    if earlier.description.lacks_statistics:
        earlier = classifier.with_statistics(earlier, dataset)
    return earlier.weights


def taken_from(
    source: Checkpoint,
    network: Network,
    declared: Mapping[str, Weight],
    dataset: Dataset,
    settings: Settings,
) -> Arrays:
    """The weights of --init_from, with fresh heads where its own do not suit."""
    classifier.require_weights(source, declared, BODY)
    if source.description.behaviour:
        classifier.require_weights(source, weights.declare(source.description.network()), HEAD)
        classifier.require_same_behaviour(source)
    note(f"Starting from the weights of {source.source}.")
    if dataset.photos:
        loading.note_unknown_photos(source)
    arrays = source.part(BODY)
    is_resized = source.description.fields["image_size"] != network.image_size
    for part, title in ((HEAD, "The head"), (AUXILIARY, "The auxiliary head")):
        wanted = {name: weight for name, weight in declared.items() if weight.part == part}
        offered = source.part(part)
        if not offered:
            cause = "those weights have none"
        elif source.description.class_names != dataset.class_names:
            cause = "the classes differ"
        elif is_resized and any(weights.mismatches(offered, wanted)):
            cause = "the image size differs"
        else:
            classifier.require_weights(source, declared, part)
            arrays |= offered
            continue
        if wanted:
            if not (settings.freeze_body and network.has_plain_head()):  # Then it will be fitted.
                note(f"{title} starts afresh: {cause}.")
            arrays |= weights.fresh(wanted, settings.seed)
    if source.description.lacks_statistics:
        description = dataclasses.replace(
            source.description, fields=vars(network), input_size=dataset.input_size
        )
        arrays = classifier.with_statistics(Checkpoint("", description, arrays), dataset).weights
    return arrays


def require_unseen_validation(held: Checkpoint, dataset: Dataset, settings: Settings) -> None:
    """For --validation_size. Photos that the weights have seen are left out when they are read."""
    unseen = held.settings.get("validation_size", 0)
    if dataset.photos or settings.validation_size <= unseen:
        return
    if not held.settings and held.description.class_names == dataset.class_names:
        note(
            f"{held.source} does not record its training images. If, like the original, it "
            "trained on all of them, the validation error will be far too low."
        )
    is_same_data = held.description.fingerprint in ("", dataset.fingerprint)
    if held.settings.get("dataset") == settings.dataset and is_same_data:
        raise UserError(
            f"{held.source} has trained on images that --validation_size="
            f"{settings.validation_size} would hold out, so their error would be far too low.\n"
            f"Use --validation_size={unseen}, or weights from a run that held out as many."
        )


def trained_names(settings: Settings, declared: Mapping[str, Weight]) -> list[str]:
    trainable = {name: weight for name, weight in declared.items() if weight.trainable}
    if trains_head_only(settings):
        return [name for name, weight in trainable.items() if weight.part == HEAD]
    if settings.freeze_body:
        places = [weight.layer for weight in trainable.values()]
        if settings.unfreeze_from not in places:
            raise UserError(
                f"--unfreeze_from={settings.unfreeze_from} names no end point with weights. "
                f"Choose from {', '.join(dict.fromkeys(places))}."
            )
        return list(trainable)[places.index(settings.unfreeze_from) :]
    return list(trainable)
