"""The manual's Python examples run as they stand."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from modekit.core import InputError
from modekit.infer import Predictor
from modekit.train import explore, load_run


@pytest.fixture
def example(repository):
    def run(page, heading):
        section = (repository / "docs" / page).read_text().split(f"# {heading}\n")[1]
        names = {}
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
        return names

    return run


def test_plain_onnx_runtime(example, onnx_file, shapes):
    shutil.copy(onnx_file, "model.onnx")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(shapes / "paint/disc/0000.png").resize((900, 600)).save("photo.jpg", exif=exif)
    [expected] = Predictor("model.onnx", device="cpu").predict("photo.jpg")
    names = example("deployment.md", "From plain ONNX Runtime")
    np.testing.assert_allclose(names["probabilities"], expected.probabilities, atol=1e-6)


def test_the_chain_from_python(example, shapes):
    shutil.copytree(shapes, "modekit-demo/data")
    assert example("python.md", "The chain")["diagnosis"].bound > 0


def test_a_mechanism_of_ones_own(example, shapes):
    shutil.copytree(shapes, "modekit-demo/data")
    names = example("python.md", "A style mechanism of your own")
    assert names["diagnosis"].style == "ColourStyle"
    assert load_run(names["result"].run).card.method == "mode-f"
    with pytest.raises(InputError, match="mechanism ColourStyle"):
        explore(names["result"].run)


def test_the_mathematics_on_arrays(example):
    assert example("python.md", "The mathematics on arrays")["nearest"].distance < 3
