"""Extra tests on public data sets. MODEKIT_TEST_DATA names the folder that has them."""

from modekit.core.data.dataset import Split
from modekit.core.data.index import index_dataset
from modekit.train import train


def test_pacs_with_its_official_splits(real_data):
    pacs = index_dataset(real_data / "pacs")
    assert pacs.counts().sum(axis=1).tolist() == [2048, 2344, 1670, 3929]
    assert ((pacs.splits & Split.VALIDATION) > 0).sum() == 1014
    assert len(pacs.classes) == 7 and not pacs.problems


def test_mode_learns_digits(real_data):
    recipe = {"backbone": "convnet", "steps": 250, "lr": 3e-3, "settings": {"augment.flip": False}}
    assert train(real_data / "digits", target="mnist_m", **recipe).validation_accuracy > 0.85
