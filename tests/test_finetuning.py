import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays_of, assert_same_run, description_of, events_of, settings_of

from trainkit.data.cache import FeatureCache
from trainkit.model.features import FrozenBody
from trainkit.training import ridge, transfer

RANDOM = np.random.default_rng(0)
LABELS = np.arange(30) % 3
FEATURES = np.float32(
    RANDOM.normal(size=(30, 40)) * RANDOM.uniform(1, 9, 40) + 2 * np.eye(40)[LABELS]
)
WEIGHTS = np.array([0.5, 1, 1.5])[LABELS]


@pytest.fixture
def finetune(command, trained, make_photos):
    make_photos("photos", count=30)
    flags = {"recipe": "finetune", "init_from": trained, "data_dir": "photos", "version": "a"}
    return lambda *words, **more: command(*words, **flags | more)


def by_least_squares(features, rows, penalty):
    """The regression's outputs for all images, from a fit on `rows`."""
    centred = features - np.average(features, 0, WEIGHTS)
    variance = np.mean(centred**2, axis=0)
    scaled = centred / np.sqrt((variance + 1e-3 * variance.mean()) * features.shape[1])
    design, roots = np.c_[scaled, np.ones(30)], np.sqrt(WEIGHTS[rows, None])
    left = np.r_[roots * design[rows], np.sqrt(penalty) * np.eye(design.shape[1])]
    right = np.r_[roots * (np.eye(3)[LABELS[rows]] - 1 / 3), np.zeros((design.shape[1], 3))]
    return design @ np.linalg.lstsq(left, right)[0]


def test_cross_validation_equals_fitting_without_each_family():
    families = np.r_[np.arange(20) // 4, 5:15]
    trial = ridge.cross_validate(FEATURES, LABELS, WEIGHTS, families)
    for family in np.unique(families):
        outputs = by_least_squares(FEATURES, families != family, trial.penalty)[families == family]
        np.testing.assert_allclose(
            trial.logits[families == family] / trial.sharpness, outputs, atol=1e-4
        )


@pytest.mark.parametrize("width", [40, 8])
def test_the_fit_equals_least_squares_with_more_features_or_more_images(width):
    features = FEATURES[:, :width]
    head = ridge.fit(features, LABELS, WEIGHTS, 3, ridge.Trial(0.1, 2.0, None, None, 0))
    logits = (features - head.mean) * head.scale @ head.weights + head.biases
    np.testing.assert_allclose(logits, 2 * by_least_squares(features, slice(None), 0.1), atol=1e-4)


def test_the_sample_is_bounded_and_holds_all_of_a_rare_class():
    labels = np.r_[np.zeros(9000, int), np.ones(20, int)]
    assert np.bincount(labels[transfer._sample(labels, 0)]).tolist() == [1980, 20]


def test_a_near_tie_goes_to_the_smaller_set_and_later_layers_are_left_out(
    finetune, command, trained, monkeypatch
):
    cross_validate = ridge.cross_validate

    def favouring_32_and_all(features, *more):
        losses = np.arange(len(features)) % 2 * (1 if features.shape[1] == 32 else -1) + 1.0
        offset = {32: 0.02, 192: 1}.get(features.shape[1], 5)
        return cross_validate(features, *more)._replace(losses=losses + offset)

    monkeypatch.setattr(ridge, "cross_validate", favouring_32_and_all)
    result = finetune()
    assert "Chose conv2_0," in result.err and "layers after conv2_0 are left out" in result.err
    source, tuned = arrays_of(trained), arrays_of("logs_a")
    assert not any(name.startswith(("conv3", "fc")) for name in tuned)
    assert all(np.array_equal(tuned[name], source[name]) for name in tuned if name[:4] == "conv")
    error = command("eval", "--json", version="a").json["top1_error"]
    assert error < 0.2 and f"error: {error:.2%}" in result.out
    assert "val_top1_error" in events_of("logs_a") and Path("logs_a/a_error.csv").exists()
    assert "finished" in finetune().out
    assert "[batch, 2]" in command("export", version="a", output="model").out

    monkeypatch.setattr(ridge, "cross_validate", cross_validate)
    assert "conv3" not in finetune(init_from="logs_a", version="again").err
    command(init_from="logs_a", dataset="shapes", train_steps=1, version="whole")
    assert arrays_of("logs_whole")["fitted_head/weights"].shape == (32, 10)


def test_unfreezing_starts_from_a_fitted_head_and_changes_only_later_layers(finetune, trained):
    result = finetune(unfreeze_from="conv3_0", is_full_validation=True)
    assert description_of("logs_a")["fields"]["head_inputs"][-1] == "fc"
    errors = [error for _, error in events_of("logs_a")["val_top1_error"]]
    assert errors[-1] <= errors[0] < 0.2 and "conv2_0  " not in result.err
    source, tuned = arrays_of(trained), arrays_of("logs_a")
    for name in description_of("logs_a")["weights"].keys() & source.keys():
        learns = name.startswith(("conv3_0/", "fc/")) and "moving" not in name
        assert np.array_equal(source[name], tuned[name]) != learns, name
    assert "conv2_0" in finetune(unfreeze_from="x", version="b", status=1).err


def test_only_new_photos_pass_through_the_body(finetune, make_photos, monkeypatch, during):
    run, passed = FrozenBody._run, []
    monkeypatch.setattr(FrozenBody, "_run", lambda self, x: passed.append(len(x)) or run(self, x))

    def images_passed(*words, **flags):
        passed.clear()
        finetune(*words, **flags)
        return sum(count for count in passed if count > 1)  # One image probes the network.

    flags = {"epochs": 3, "init_lr": 0.05}
    assert images_passed(**flags) == 60 and settings_of("a")["init_lr"] == 0.05

    def interrupt():
        raise KeyboardInterrupt

    during(2, interrupt)
    assert images_passed(**flags, version="b", status=130) == 0
    assert images_passed(**flags, version="b") == 0
    assert_same_run("a", "b")
    shutil.move("photos", "moved")
    make_photos("moved", ("disc", "rows", "plus"), count=30)
    assert images_passed(data_dir="moved", version="c") == 30
    assert images_passed(data_dir="moved", version="d", image_size=16) == 90
    assert images_passed(data_dir="moved", version="e", cache_gb=0) == 90


def test_the_cache_keeps_to_its_bound_and_a_damaged_one_does_no_harm(capsys):
    cache, row = FeatureCache(0.002), np.arange(10_000, dtype=np.float32)
    for start in range(0, 400, 8):
        cache.put({str(key): row + key for key in range(start, start + 8)})
    found = cache.get(["0", "399"])
    cache.close()
    assert list(found) == ["399"] and (found["399"] == row + 399).all()
    assert sum(path.stat().st_size for path in cache.folder.iterdir()) < 2.5e6
    (cache.folder / "cache.db").write_bytes(b"damaged" * 999)
    assert FeatureCache(1).get(["399"]) == {} and "not affected" in capsys.readouterr().err


def test_a_head_of_the_users_own_is_trained_and_not_replaced(train, command, make_photos):
    model = {"model": "toy:TwoHeads"}
    train(**model, num_residual_blocks=None, width=None)
    command(
        **model, recipe="finetune", init_from="logs_a", data_dir=make_photos("photos"), version="b"
    )
    assert arrays_of("logs_b")["head/weights"].shape == (6, 2)
    assert not description_of("logs_b")["fields"]["head_inputs"]
