"""What `evaluate` says of a file's rule for unknown images, on a random sample of a site.

python benchmarks/unknown.py MODEL.onnx FOLDER [--sample 600]
"""

import argparse

import numpy as np

from modekit.core.data.index import index_dataset
from modekit.core.evaluation.rules import unknown_scores
from modekit.core.predictions import predict_rows
from modekit.core.scores import UNLABELLED, auroc
from modekit.infer import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--sample", type=int, help="of the known images; the others all count")
    given = parser.parse_args()
    model = Predictor(given.model)
    dataset = index_dataset(given.folder, model_classes=model.card.classes)
    lacking = dataset.labels_among(model.card.classes) == UNLABELLED
    known = np.random.default_rng(0).permutation(np.flatnonzero(~lacking))[: given.sample]
    found = predict_rows(model, dataset, np.union1d(known, np.flatnonzero(lacking)), "Scoring")
    print(f"{len(known)} known images, accuracy {found.accuracy:.1%}")
    print(unknown_scores(model.card, found))
    doubt, lacks = -found.confidence, found.labels == UNLABELLED
    print(f"The AUROC of the confidence: {auroc(doubt[lacks], doubt[~lacks]):.3f}")


if __name__ == "__main__":
    main()
