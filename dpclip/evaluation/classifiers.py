"""The two classifiers of a probe. Each gives a score for every query and class."""

import math

import torch
from torch.nn import functional

from dpclip.evaluation.metrics import MAX_SCORES

_MOST_NEIGHBOURS = 20
_LEAST_DISTANCE = 1e-4  # below it, float32 cosines cannot tell
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
_SET_ASIDE = 5  # one example in so many
_MOST_ITERATIONS, _TOLERANCE = 200, 1e-6
_CURVATURE = 0.02  # the usual p(1 − p) of a fitted probe


def nearest_neighbours(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """By cosine similarity. A vote counts by the inverse of its distance."""
    # Distances between embeddings differ little, so with more voters the largest class would always win.
    neighbours = min(_MOST_NEIGHBOURS, math.isqrt(len(features)))
    features, votes = functional.normalize(features), []
    for some in functional.normalize(queries).split(max(1, MAX_SCORES // len(features))):
        cosines, places = (some @ features.T).topk(neighbours)
        weights = (2 - 2 * cosines).clamp(min=_LEAST_DISTANCE**2).rsqrt()
        votes.append(torch.zeros(len(some), int(labels.max()) + 1).scatter_add_(1, labels[places], weights))
    return torch.cat(votes)


def linear_probe(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Logistic regression on standardised features. Its penalty weakens while that helps on a fifth set aside."""
    spread, mean = torch.std_mean(features, dim=0, correction=0)
    features, queries = ((values - mean) / torch.where(spread > 0, spread, 1) for values in (features, queries))
    regression = Regression(features, int(labels.max()) + 1)
    checked, fitted = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tensor_split(
        [max(1, len(labels) // _SET_ASIDE)]
    )
    best, least_loss = _PENALTIES[0], torch.inf
    for penalty in _PENALTIES:
        regression.fit(features[fitted], labels[fitted], penalty)
        loss = float(functional.cross_entropy(regression.logits(features[checked]), labels[checked]))
        if loss > least_loss:
            break
        best, least_loss = penalty, loss
    regression.fit(features, labels, best)
    return regression.logits(queries)


class Regression:
    """Minimises Σ cross-entropy + penalty × ‖weights‖² / 2, as scikit-learn does with C = 1 / penalty.

    It searches in whitened coordinates. Embeddings are so correlated that plain L-BFGS stops far from the optimum,
    and furthest for an untrained network, which would flatter training.
    """

    def __init__(self, features: torch.Tensor, classes: int) -> None:
        variances, axes = torch.linalg.eigh((features.T @ features).double() / len(features))
        self._variances, self._axes = variances.float().clamp(min=0), axes.float()
        self._weights, self._bias = torch.zeros(len(axes), classes), torch.zeros(classes)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self._weights + self._bias

    def fit(self, features: torch.Tensor, labels: torch.Tensor, penalty: float) -> None:
        """Starts from the last fit."""
        decay, targets = penalty / len(labels), functional.one_hot(labels, len(self._bias)).T.contiguous().float()
        scales = (self._variances + decay / _CURVATURE).rsqrt()[:, None]
        by_feature = features.T.contiguous()  # both products are several times quicker with the classes first
        whitened, bias = self._axes.T @ self._weights / scales, self._bias
        search = torch.optim.LBFGS(
            [whitened, bias],
            max_iter=_MOST_ITERATIONS,
            tolerance_change=_TOLERANCE,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

        def loss() -> torch.Tensor:
            weights = self._axes @ (scales * whitened)
            log_chances = (weights.T.contiguous() @ by_feature + bias[:, None]).log_softmax(0)
            errors = (log_chances.exp() - targets) / len(labels)
            whitened.grad = scales * (self._axes.T @ ((errors @ features).T + decay * weights))
            bias.grad = errors.sum(1)
            return decay / 2 * weights.square().sum() - log_chances.gather(0, labels[None]).mean()

        search.step(loss)
        self._weights = self._axes @ (scales * whitened)
