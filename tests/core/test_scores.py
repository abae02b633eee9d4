import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from modekit.cli import by_class
from modekit.core import Card, InputError, evaluate, scores
from modekit.core.files import replacing, write_text
from modekit.core.loading import map_ahead
from modekit.core.spreadsheet import cell, uncell


def test_scores_of_a_worked_case():
    labels, predicted = np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])
    confidence, correct = np.array([0.9, 0.9, 0.9, 0.55]), labels == predicted
    assert scores.class_scores(predicted, labels, "abc") == {
        "a": scores.ClassScore(3, 1.0, 2 / 3, scores.clopper_pearson(2, 3), "b", 1),
        "b": scores.ClassScore(1, 0.5, 1.0, scores.clopper_pearson(1, 1)),
        "c": scores.ClassScore(0, None, None),
    }
    assert scores.group_accuracies(correct, labels).mean() == pytest.approx(5 / 6)
    assert scores.calibration_error(confidence, correct) == pytest.approx((0.7 + 0.45) / 4)
    by_threshold = {row.min_confidence: row for row in scores.coverage(confidence, correct)}
    assert by_threshold[0.8] == scores.Coverage(0.8, 0.75, 2 / 3)
    assert by_threshold[0.99] == scores.Coverage(0.99, 0, None)


def test_a_class_that_is_mostly_missed_is_named(capsys):
    labels = np.repeat([0, 1, 2, 3, -1], [24, 10, 1, 4, 3])
    predicted = np.repeat([0, 1, 2, 1, 0, 3, 0, 1], [1, 20, 3, 10, 1, 2, 2, 3])
    found = scores.class_scores(predicted, labels, ["monocyte", "lymphocyte", "rare", "half"])
    assert scores.mostly_missed(found) == ["monocyte"]
    assert found["lymphocyte"].precision == 10 / 30
    by_class.show_classes(found)
    by_class.name_missed(found)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == "monocyte 24 25.0% 4.2% 0.1% to 21.1% lymphocyte (20)"
    assert lines[-1] == "It misses most of monocyte: 23 of 24 images, 20 of them as lymphocyte."


class AlwaysDog:
    card = Card(classes=("cat", "dog"), size=(8, 8), fit="squash", method="", backbone="")

    def probabilities(self, images):
        return np.tile(np.float32([0.2, 0.8]), (len(images), 1))


def test_evaluation_matches_classes_by_name(put, tmp_path):
    root = put("ant/1.png", "Dog/1.png", "Dog/2.png", "cat/=1.png")
    (root / "Dog/0.png").touch()
    result = evaluate(AlwaysDog(), root, confusion="matrix.png", mistakes="wrong.csv")
    assert (result.images, result.accuracy, result.balanced_accuracy) == (3, 2 / 3, 0.5)
    assert result.unknown_classes == {"ant": 1}
    assert [failure.path for failure in result.failures] == [f"{root}/Dog/0.png"]
    assert (
        (tmp_path / "wrong.csv")
        .read_text()
        .splitlines()[1]
        .startswith(f"{root}/cat/=1.png,cat,dog")
    )
    assert (tmp_path / "matrix.png").stat().st_size
    with pytest.raises(InputError, match="none of the model's classes"):
        evaluate(AlwaysDog(), put("0/1.png", "1/1.png", root=tmp_path / "other"))


@given(st.text("='+-@\t a1", max_size=5))
def test_cells_are_never_formulas_and_read_back(text):
    assert uncell(cell(text)) == text
    assert not cell(text).lstrip(" ").startswith(("=", "+", "@", "\t"))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(OSError, match="a.txt"), replacing(tmp_path / "a.txt") as partial:
        partial.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_failed_write_names_the_file_asked_for(tmp_path):
    with pytest.raises(OSError) as caught, replacing(tmp_path / "a.txt") as partial:
        partial.read_text()
    assert caught.value.filename == str(tmp_path / "a.txt")


def test_map_ahead_keeps_order_and_reads_little_ahead():
    source = iter(range(1000))
    results = map_ahead(lambda n: n * n, source, workers=2)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(source) == 6


@pytest.mark.parametrize("hits", [0, 1, 13, 20])
def test_clopper_pearson_agrees_with_scipy(hits):
    expected = binomtest(hits, 20).proportion_ci(0.9, method="exact")
    assert scores.clopper_pearson(hits, 20, 0.9) == pytest.approx(tuple(expected))


def test_auroc_counts_pairs_and_halves_ties():
    assert scores.auroc(np.array([2.0, 4.0]), np.array([3.0, 2.0, 1.0])) == 4.5 / 6
