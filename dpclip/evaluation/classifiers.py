"""The two classifiers of a probe. Each gives a score for every query and class."""

import math

import numpy as np
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

_MOST_NEIGHBOURS = 20
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
_SET_ASIDE = 5  # one example in so many
_TOLERANCE = 3e-5


def nearest_neighbours(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """By cosine similarity. A vote counts by the inverse of its distance."""
    # Distances between embeddings differ little, so with more voters the largest class would always win.
    voters = KNeighborsClassifier(min(_MOST_NEIGHBOURS, math.isqrt(len(features))), weights="distance")
    voters.fit(functional.normalize(features).numpy(), labels.numpy())
    return torch.tensor(voters.predict_proba(functional.normalize(queries).numpy())).float()


def linear_probe(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Logistic regression on standardised features. Its penalty weakens while that helps on a fifth set aside."""
    scaler = StandardScaler()
    rows, targets = scaler.fit_transform(features.numpy()), labels.numpy()
    # Embeddings are so correlated that L-BFGS stops far from the optimum, and furthest for an untrained network.
    model = LogisticRegression(solver="newton-cg", tol=_TOLERANCE, warm_start=True)
    penalty = _best_penalty(clone(model), rows, targets)
    _fit(model, rows, targets, penalty)
    return torch.tensor(model.predict_proba(scaler.transform(queries.numpy()).astype(float))).float()


def _best_penalty(model: LogisticRegression, rows: np.ndarray, targets: np.ndarray) -> float:
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).numpy()
    checked, fitted = np.split(order, [max(1, len(rows) // _SET_ASIDE)])
    checked = checked[np.isin(targets[checked], targets[fitted])]
    best, least_loss = _PENALTIES[0], math.inf
    if not len(checked) or len(set(targets[fitted])) < 2:
        return best
    for penalty in _PENALTIES:
        _fit(model, rows[fitted], targets[fitted], penalty)
        loss = log_loss(targets[checked], model.predict_proba(rows[checked]), labels=model.classes_)
        if loss > least_loss:
            break
        best, least_loss = penalty, loss
    return best


def _fit(model: LogisticRegression, rows: np.ndarray, targets: np.ndarray, penalty: float) -> None:
    """Two classes share one row of weights, which counts for half as much as a row for each."""
    model.set_params(C=(2 if len(set(targets)) == 2 else 1) / penalty).fit(rows, targets)
