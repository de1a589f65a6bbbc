import numpy as np
import pytest
from sklearn import metrics as reference

from wsi_training.evaluation.metrics import difference, score_answers, score_ranking


def width(estimate):
    return estimate.interval[1] - estimate.interval[0]


def test_the_final_matrix_of_hameeds_table_5():
    matrix = np.array([[48, 1, 0, 1], [1, 48, 1, 0], [0, 0, 227, 3], [0, 1, 1, 118]])
    truth, answers = np.divmod(np.repeat(np.arange(16), matrix.ravel()), 4)
    scores = score_answers(truth, answers, np.arange(450), ["benign", "in_situ", "invasive", "normal"])
    assert f"{scores.accuracy.value:.2%} {scores.kappa.value:.3f}" == "98.00% 0.969"
    assert [round(each.precision.value, 2) for each in scores.classes.values()] == [0.98, 0.96, 0.99, 0.97]
    assert [round(each.sensitivity.value, 2) for each in scores.classes.values()] == [0.96, 0.96, 0.99, 0.98]
    assert [round(each.f1.value, 2) for each in scores.classes.values()] == [0.97, 0.96, 0.99, 0.98]


def test_figures_equal_scikit_learns_when_some_have_no_answer():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=300)
    answers = np.where(rng.random(300) < 0.6, truth, rng.integers(4, size=300))
    scores = score_answers(truth, answers, np.arange(300), "abc")
    precision, recall, f1, _ = reference.precision_recall_fscore_support(truth, answers, labels=range(3))
    assert scores.confusion == reference.confusion_matrix(truth, answers)[:3].tolist()
    assert scores.kappa.value == pytest.approx(reference.cohen_kappa_score(truth, answers))
    assert scores.balanced_accuracy.value == pytest.approx(recall.mean())
    for index, each in enumerate(scores.classes.values()):
        assert (each.precision.value, each.f1.value) == pytest.approx((precision[index], f1[index]))
        assert each.specificity.value == pytest.approx(np.mean(~np.isin(answers[truth != index], [index, 3])))


def test_copies_within_a_group_add_no_certainty():
    truth, answers = np.zeros(100, int), (np.arange(100) < 30).astype(int)
    single = score_answers(truth, answers, np.arange(100), "ab").accuracy
    assert width(single) == pytest.approx(2 * 1.96 * np.sqrt(0.7 * 0.3 / 100), rel=0.1)
    copies = truth.repeat(25), answers.repeat(25)
    assert score_answers(*copies, np.arange(100).repeat(25), "ab").accuracy == single
    assert width(score_answers(*copies, np.arange(2500), "ab").accuracy) < width(single) / 4


def test_what_the_data_cannot_say_is_left_unsaid():
    truth = np.zeros(20, int)
    perfect = score_answers(truth, truth, np.arange(20), "ab")
    assert (perfect.accuracy.value, perfect.accuracy.interval) == (1, None)
    assert perfect.kappa.value is perfect.classes["b"].sensitivity.value is None
    assert score_answers(truth, (np.arange(20) < 3).astype(int), np.arange(20) // 5, "ab").accuracy.interval is None
    assert score_ranking(truth == 0, np.linspace(0, 1, 20), np.arange(20)) is None


@pytest.mark.parametrize("decimals", [1, 6], ids=["ties", "binned"])
def test_intervals_of_areas_equal_a_plain_bootstrap(decimals):
    rng = np.random.default_rng(1)
    groups = np.arange(30).repeat(50)
    positive = groups % 3 == 0
    probability = (positive + rng.normal(size=30)[groups] + rng.normal(size=1500)).round(decimals)
    ranking = score_ranking(positive, probability, groups)
    rng = np.random.default_rng(0)
    weights = [np.bincount(rng.integers(30, size=30), minlength=30)[groups] for _ in range(1000)]
    for estimate, area in (
        (ranking.roc_auc, reference.roc_auc_score),
        (ranking.average_precision, reference.average_precision_score),
    ):
        areas = [area(positive, probability, sample_weight=each) for each in weights[::2]]
        assert estimate.interval == pytest.approx(np.percentile(areas, [2.5, 97.5]), abs=0.03)
    assert reference.auc(*ranking.roc) == pytest.approx(ranking.roc_auc.value, abs=0.005)


def test_a_difference_has_a_paired_interval():
    """Two models that err alike differ surely, though their own intervals overlap."""
    truth, groups = np.zeros(100, np.int64), np.arange(100)
    better, worse = (score_answers(truth, (groups < wrong) * 1, groups, "ab").accuracy for wrong in (30, 38))
    assert better.interval[0] < worse.interval[1]
    gain = difference(better, worse)
    assert gain.value == pytest.approx(0.08) and gain.interval == pytest.approx((0.03, 0.135), abs=0.011)
