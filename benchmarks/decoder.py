"""What MODE-A's encoder and decoder alone cost a model, on its validation images.

python benchmarks/decoder.py ERM_RUN MODE_A_RUN
"""

import sys

import numpy as np
import torch

from modekit.train import load_run
from modekit.train.runs.images import RunImages

if __name__ == "__main__":
    model, explorer = load_run(sys.argv[1]), load_run(sys.argv[2]).explorer()
    assert explorer, "the second run must have a mechanism"
    mechanism, images = explorer.mechanism, RunImages(model.run, model.card.frame).required()
    with torch.no_grad():
        batches = map(model.tensor, images.batches(images.validation))
        logits = torch.cat([model.logits(mechanism.render(*mechanism.split(b))) for b in batches])
    accuracy = np.mean(logits.argmax(dim=1).cpu().numpy() == images.labels[images.validation])
    print(f"{model.card.validation_accuracy:.1%} as they are, {accuracy:.1%} encoded and decoded")
