"""Memory and time against the number of photos, and against their size. Linux only."""

import os
import tempfile
import time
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
            started = time.monotonic()
            product.run("check", f"--data_dir={count}")
            print(f"check {count:,} files: {time.monotonic() - started:.1f} s", flush=True)
            flags = ["--image_size=64", "--num_residual_blocks=1"]
            done = product.run(
                *flags, "--train_steps=60", f"--data_dir={count}", f"--version={count}"
            )
            print(f"train on {count:,} files: {done.peak_megabytes:.0f} MB", flush=True)
        for count, path in ((100, "100"), (10000, "20000/class_0")):
            done = product.run("predict", "--test_ckpt_path=pretrained:cifar10", path)
            print(f"predict {count:,} files: {done.peak_megabytes:.0f} MB", flush=True)
        Path("huge").mkdir()
        Image.new("L", (16500, 16500), 90).save("huge/0.png")
        for index in range(1, 8):
            os.link("huge/0.png", f"huge/{index}.png")
        done = product.run("predict", "--test_ckpt_path=pretrained:cifar10", "huge")
        print(f"predict 8 files of 272 million pixels: {done.peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
