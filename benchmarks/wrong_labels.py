"""Changes 5% of a folder's training labels at random, and counts how many eval lists first."""

import argparse
import csv
import os
import random
import tempfile
from pathlib import Path

import product

LISTED = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=lambda path: Path(path).absolute(), help="It has train/.")
    files = sorted(parser.parse_args().photos.glob("train/*/*"))
    classes, chance = sorted({file.parent.name for file in files}), random.Random(0)
    changed = set(chance.sample(range(len(files)), round(0.05 * len(files))))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for number, file in enumerate(files):
            others = [name for name in classes if name != file.parent.name]
            folder = Path(
                "photos", chance.choice(others) if number in changed else file.parent.name
            )
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}{file.suffix}").symlink_to(file)
        product.run("--recipe=finetune", "--data_dir=photos")
        product.run("eval", "--output=report")
        rows = csv.DictReader(Path("report/suspect_labels.csv").read_text().splitlines())
        hits = [int(Path(row["path"]).stem) in changed for row in rows]
    print(f"{sum(hits[:LISTED])} of the first {LISTED} listed were changed.")
    print(f"All {len(hits)} listed hold {sum(hits)} of the {len(changed)} that were changed.")


if __name__ == "__main__":
    main()
