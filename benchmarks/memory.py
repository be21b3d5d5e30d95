"""Peak memory against the number of photos, for training and for predict. Linux only."""

import os
import tempfile
from pathlib import Path

import numpy as np
import product
from PIL import Image


def write_photos(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class_{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        colours = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
        colours.resize((400, 300), Image.Resampling.NEAREST).save(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for count in (100, 2000, 20000):
            write_photos(Path(str(count)), count)
        for count in (2000, 20000):
            flags = ["--dataset=folder", "--image_size=64", "--num_residual_blocks=1"]
            done = product.run(
                *flags, "--train_steps=60", f"--data_dir={count}", f"--version={count}"
            )
            print(f"train on {count:,} files: {done.peak_megabytes:.0f} MB", flush=True)
        for count, path in ((100, "100"), (10000, "20000/class_0")):
            done = product.run("predict", "--test_ckpt_path=pretrained:cifar10", path)
            print(f"predict {count:,} files: {done.peak_megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
