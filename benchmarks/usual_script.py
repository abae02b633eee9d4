"""The script that modekit's inference is measured against: ImageFolder and eager PyTorch.

python benchmarks/usual_script.py FOLDER WEIGHTS.pt OUT.csv
"""

import csv
import sys
from pathlib import Path

import torch
from torchvision import datasets, models, transforms

if __name__ == "__main__":
    folder, weights, out = sys.argv[1:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    state = torch.load(weights, weights_only=True)
    network = models.resnet18(num_classes=len(state["fc.bias"]))
    network.load_state_dict(state)
    network.to(device).eval()
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    images = datasets.ImageFolder(folder, steps)
    with torch.inference_mode():
        loader = torch.utils.data.DataLoader(images, batch_size=32, num_workers=2)
        best = [network(batch.to(device)).softmax(1).max(1) for batch, _ in loader]
    labels = torch.cat([found.indices for found in best]).tolist()
    confidences = torch.cat([found.values for found in best]).tolist()
    with Path(out).open("w", newline="") as file:
        csv.writer(file).writerows(
            zip((p for p, _ in images.samples), labels, confidences, strict=True)
        )
