"""Kills one run twenty times at random moments, and compares its end with an unbroken run's."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import product
import tensorflow as tf

FLAGS = ["--dataset=shapes", "--num_residual_blocks=1", "--train_batch_size=16", "--report_freq=7"]
FLAGS += ["--train_steps=400"]


def main() -> None:
    moments = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        product.run(*FLAGS, "--version=whole")
        killed, resumed, during_save = [*FLAGS, "--version=killed", "--checkpoint_secs=0.05"], 0, 0
        for _ in range(20):
            process = subprocess.Popen(
                [*product.COMMAND, *killed], stderr=subprocess.PIPE, text=True
            )
            assert process.stderr
            next(line for line in process.stderr if "steps of" in line)  # Start-up is over.
            time.sleep(moments.uniform(0, 1.5))
            process.kill()
            resumed += "Continuing" in process.stderr.read()
            assert process.wait() == -9, "The run finished before it was killed."
            during_save += Path("logs_killed/.saving").exists()
        product.run(*killed)

        first, second = (tf.train.load_checkpoint(f"logs_{name}") for name in ("whole", "killed"))
        names = first.get_variable_to_shape_map().keys() - {"description"}
        same = all(
            np.array_equal(first.get_tensor(name), second.get_tensor(name)) for name in names
        )
        curves = {Path(f"logs_{name}/{name}_error.csv").read_text() for name in ("whole", "killed")}
        print(f"20 kills: {resumed} had resumed, and {during_save} left a save unfinished.")
        print(f"Same checkpoint: {same}. Same CSV: {len(curves) == 1}.")
        sys.exit(not same or len(curves) != 1)


if __name__ == "__main__":
    main()
