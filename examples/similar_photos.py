"""Lists the photos most like one: python -m examples.similar_photos MODEL PHOTO FOLDER"""

import sys
from pathlib import Path

import numpy as np

import cifar10_train

location, photo, folder = sys.argv[1:]
model = cifar10_train.load(location)
files = [
    p for p in sorted(Path(folder).rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg", ".png")
]

features = model.features([photo, *files])
features -= features.mean(axis=0)  # What all the photos share says nothing about any of them.
features /= np.linalg.norm(features, axis=1, keepdims=True)
similarities = features[1:] @ features[0]

for index in np.argsort(-similarities)[:5]:
    print(f"{similarities[index]:.2f} {files[index]}")
