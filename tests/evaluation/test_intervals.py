"""The intervals cover as often as they say, and the scores of several labels are scikit-learn's."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score

from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.metrics import Classification, MultiLabel, Retrieval
from dpclip.evaluation.ranking import first_hit_ranks

TRIALS = 2000
SIZES = pytest.mark.parametrize(("people", "copies"), [(300, 1), (100, 20)])


def noise(random, people, copies):
    """Standard normal, and nearly the same for one person's images."""
    return 0.98 * random.normal(size=people).repeat(copies) + 0.199 * random.normal(size=people * copies)


def cohort_of(people, copies):
    return Cohort.of_all(np.arange(people).repeat(copies)), np.arange(people * copies)


def assert_covers(intervals, truth):
    coverage = np.mean([low <= truth <= high for low, high in intervals])
    assert 0.93 <= coverage <= 0.97


@SIZES
def test_a_share_and_a_paired_difference(people, copies):
    random, (cohort, images), scores, differences = np.random.default_rng(0), cohort_of(people, copies), [], []
    low, high = norm.ppf([0.2, 0.3])
    for _ in range(TRIALS):
        base = noise(random, people, copies)
        tuned = 0.8 * base + 0.6 * noise(random, people, copies)
        before, after = cohort.share(images, base < low), cohort.share(images, tuned < high)
        scores.append(before.interval)
        differences.append([after.minus(before)[end] for end in ("low", "high")])
    assert_covers(scores, 0.2)
    assert_covers(differences, 0.1)


def test_intervals_by_image_would_not_cover():
    random, (_, images) = np.random.default_rng(0), cohort_of(100, 20)
    intervals = [Cohort.of_all(images).share(images, noise(random, 100, 20) < 0).interval for _ in range(200)]
    assert np.mean([low <= 0.5 <= high for low, high in intervals]) < 0.6


@pytest.mark.parametrize(("people", "copies"), [(150, 1), (40, 20)])
def test_recall_with_a_gallery_that_is_drawn_too(people, copies):
    random, (cohort, images), found = np.random.default_rng(0), cohort_of(people, copies), []
    for _ in range(TRIALS if copies == 1 else 600):
        own = random.normal(size=(people, 8))
        sides = [own + 0.7 * random.normal(size=own.shape) for _ in range(2)]
        sides = [side.repeat(copies, 0) + 0.05 * random.normal(size=(len(images), 8)) for side in sides]
        ranks = first_hit_ranks(*(torch.tensor(x).float() for x in sides), *[torch.tensor(images)] * 2)
        found.append(Retrieval("image", images, ranks.numpy()).estimates(cohort)["image_retrieval_recall@10"])
    assert_covers([one.interval for one in found], np.mean([one.value for one in found]))


@SIZES
def test_the_mean_recall_of_the_classes(people, copies):
    random, (cohort, images), intervals = np.random.default_rng(0), cohort_of(people, copies), []
    recalls = np.array([0.9, 0.7, 0.5, 0.4])
    thresholds = norm.ppf(recalls)
    for _ in range(TRIALS):
        labels = random.choice(4, people, p=[0.4, 0.3, 0.18, 0.12]).repeat(copies)
        ranks = noise(random, people, copies) > thresholds[labels]
        intervals.append(Classification(images, labels, ranks, labels, 4).estimates(cohort)["mean_per_class_recall"])
    assert_covers([one.interval for one in intervals], recalls.mean())


@SIZES
def test_auroc_and_average_precision(people, copies):
    def draw(people, copies):
        truth = (random.random(people) < 0.3).repeat(copies)
        return truth[:, None], (truth + noise(random, people, copies))[:, None]

    random, (cohort, images) = np.random.default_rng(0), cohort_of(people, copies)
    found = [MultiLabel(images, *draw(people, copies)).of_class(cohort, 0) for _ in range(1000)]
    assert_covers([one["auroc"].interval for one in found], norm.cdf(0.5**0.5))
    assert_covers([one["average_precision"].interval for one in found], average_precision_score(*draw(300_000, 1)))


@pytest.mark.parametrize("seed", range(5))
def test_several_labels_score_as_in_scikit_learn(seed):
    random, (cohort, images) = np.random.default_rng(seed), cohort_of(40, 1)
    truth, cosines = random.random((40, 4)) < 0.4, random.integers(0, 6, (40, 4)) / 6  # with ties
    truth[:, 3] = False
    found = MultiLabel(images, truth, cosines).estimates(cohort)
    assert found["mean_auroc"].value == pytest.approx(roc_auc_score(truth[:, :3], cosines[:, :3]))
    assert found["mean_average_precision"].value == pytest.approx(average_precision_score(truth[:, :3], cosines[:, :3]))


def test_a_few_units_that_agree_are_not_certain():
    cohort, images = cohort_of(3, 1)
    hit, missed = cohort.share(images, np.ones(3, bool)), cohort.share(images, np.zeros(3, bool))
    assert hit.interval[0] < 0.5 and hit.minus(missed)["low"] < 0 and hit.minus(hit)["high"] > 0.5
