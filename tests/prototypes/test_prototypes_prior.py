"""The text prior, the centre and the scores, on made-up embeddings."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from dpclip import PrototypeConfig
from dpclip.privacy.prototypes import Members
from dpclip.privacy.randomness import RandomStream
from dpclip.prototypes.classifier import Classifier, score
from dpclip.prototypes.prior import with_prior
from dpclip.prototypes.variants import variant_of

SIZES, WIDTH = torch.tensor([1200, 600, 300, 150, 60, 30, 15, 0]), 256


@pytest.fixture(scope="module")
def world():
    """Images in a narrow cone, with a long tail of classes, and texts that tell them apart only roughly."""
    generator = torch.Generator().manual_seed(0)

    def directions(count):
        return functional.normalize(torch.randn(count, WIDTH, generator=generator), dim=1)

    shared, offsets = directions(1), directions(len(SIZES))
    private, held_out = torch.arange(len(SIZES)).repeat_interleave(SIZES), torch.arange(len(SIZES)).repeat(100)
    rows, images = (shared + 0.2 * offsets[labels] + 0.4 * directions(len(labels)) for labels in (private, held_out))
    texts = functional.normalize(0.3 * offsets + directions(len(SIZES)), dim=1)
    return Members.of_rows(rows, range(len(rows)), private.tolist(), len(SIZES)), texts, images, held_out


def test_the_prior_beats_both_of_its_parts_and_the_centre_helps(world):
    members, texts, images, labels = world

    def accuracy(classifier):
        return score(classifier.predict(images), labels, SIZES)["balanced_accuracy"]

    def private(**settings):
        config = PrototypeConfig(variant="mean", noise_multiplier=4, **settings)
        variant = variant_of(config, len(members.labels), texts, None)
        draws = (variant.plan.draw(members, RandomStream("", seed)) for seed in range(3))
        return np.mean([accuracy(variant.classifier(drawn)) for drawn in draws])

    plain, leaning = private(prior=False), private()
    assert leaning > max(plain, accuracy(Classifier.of_texts(texts))) + 0.15
    assert private(prior=False, centre=True) > plain + 0.05 and private(centre=True) > leaning


def test_without_noise_a_prototype_is_the_mean_and_an_empty_class_follows_its_text(world):
    members, texts, *_ = world
    sums = torch.stack([vectors.sum(0) for vectors in members.by_class()])
    prototypes = torch.from_numpy(with_prior(sums.numpy(), 0.0, texts.double().numpy()))
    assert torch.allclose(prototypes[:-1], functional.normalize(sums[:-1], dim=1), atol=1e-6)
    assert ((prototypes[-1] - prototypes.mean(0)).float() @ texts.T).argmax() == len(SIZES) - 1


@pytest.mark.parametrize("noise", [0.0, 1e-9, 1.0, 1e6])
@pytest.mark.parametrize("full_classes", [0, 1, 3])
@pytest.mark.parametrize("alike", [False, True])
def test_any_release_gives_finite_prototypes(noise, full_classes, alike):
    random = np.random.default_rng(0)
    sums = 1e5 * random.normal(size=(3, 8)) * (np.arange(3) < full_classes)[:, None] + random.normal(0, noise, (3, 8))
    prototypes = with_prior(sums, noise, np.ones((3, 8)) if alike else random.normal(size=(3, 8)))
    assert prototypes.shape == (3, 8) and np.isfinite(prototypes).all()


def test_scores_weigh_classes_alike_and_take_rarity_from_the_private_data():
    labels, predictions = torch.tensor([0, 0, 0, 0, 1, 1, 2, 3, 4, 4]), torch.tensor([0, 0, 0, 1, 1, 0, 2, 3, 5, 5])
    scores = score(predictions, labels, torch.tensor([1, 2, 50, 60, 70, 0]))
    assert scores == pytest.approx({"balanced_accuracy": 0.65, "rarest_quarter_accuracy": 0.625, "accuracy": 0.6})
