"""How well labels can be read from frozen image embeddings, by a linear probe and by nearest neighbours."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler, normalize

from dpclip.data.keys import is_held_out
from dpclip.data.records import Records
from dpclip.errors import UserError
from dpclip.evaluation.metrics import Scores, class_accuracies
from dpclip.evaluation.tasks import Embeddings, EvalSet

NOT_PRIVATE = (
    "A probe fitted on private images or labels is not itself private, and nor are these scores: "
    "a model's ε covers neither. For a private classifier, use `dpclip prototypes`."
)
_SCORED_SHARE = 0.25  # of the units, where one split has to serve for both fitting and scoring
_NEIGHBOURS = 20
_INVERSE_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_MOST_ITERATIONS = 200
_FOLDS = 5


@dataclass(frozen=True)
class Examples:
    features: NDArray[np.float32]
    labels: NDArray[Any]

    def __getitem__(self, chosen: NDArray[np.bool_] | slice) -> "Examples":
        return Examples(self.features[chosen], self.labels[chosen])


class ProbeSet(EvalSet):
    """Labelled images. Alone, it fits the probes on some of its units and scores them on the others."""

    def __init__(self, records: Records, limit: int | None = None) -> None:
        super().__init__(records, [], limit)
        self._labels = records.label_names()

    def examples(self, embeddings: Embeddings) -> Examples:
        return self._examples(embeddings, self.readable_rows(embeddings))[0]

    def score(self, embeddings: Embeddings) -> Scores:
        examples, rows = self._examples(embeddings, self.readable_rows(embeddings))
        # By a hash of its own: under --eval-fraction, the usual one is low for all of these.
        scored = np.array([is_held_out(self.records.unit_keys[row], _SCORED_SHARE, b"probe") for row in rows], bool)
        return probe_scores(examples[~scored], examples[scored])

    def _examples(self, embeddings: Embeddings, rows: Sequence[int]) -> tuple[Examples, list[int]]:
        places = [place for place, row in enumerate(rows) if self._labels[row]]
        labelled = [rows[place] for place in places]
        # A model that has diverged gets a poor score, and still its export.
        features = embeddings.images[places].float().nan_to_num(0, 0, 0).numpy()
        return Examples(features, np.array([self._labels[row] for row in labelled], str)), labelled


def probe_scores(fitted: Examples, scored: Examples) -> Scores:
    if len(set(fitted.labels)) < 2 or not len(scored.labels):
        raise UserError(
            f"A probe needs two classes to fit and an image to score, and has {len(set(fitted.labels))} and "
            f"{len(scored.labels)}. Give more labelled images, or check --label-column and --eval-limit."
        )
    nearest = nearest_neighbours(fitted, scored)
    return linear_probe(fitted, scored) | {f"knn_{name}": nearest[name] for name in ("acc1", "mean_per_class_recall")}


def linear_probe(fitted: Examples, scored: Examples) -> Scores:
    """Logistic regression on standardised features. The penalty is chosen within `fitted`."""
    scaler = StandardScaler().fit(fitted.features.astype(np.float64))
    fitted = Examples(scaler.transform(fitted.features), fitted.labels)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe = LogisticRegression(C=_best_inverse_penalty(fitted), max_iter=_MOST_ITERATIONS)
        probe.fit(fitted.features, fitted.labels)
    return _accuracies(probe, scaler.transform(scored.features), scored.labels)


def nearest_neighbours(fitted: Examples, scored: Examples) -> Scores:
    """By cosine similarity. Nearer ones count for more, so that a small class can win."""
    voters = KNeighborsClassifier(min(_NEIGHBOURS, len(fitted.labels)), weights="distance", algorithm="brute")
    voters.fit(normalize(fitted.features), fitted.labels)
    return _accuracies(voters, normalize(scored.features), scored.labels)


def _best_inverse_penalty(examples: Examples) -> float:
    """Weakens the penalty for as long as that helps on a fifth that is set aside."""
    set_aside = np.random.default_rng(0).permutation(len(examples.labels)) % _FOLDS == 0
    fitted, checked = examples[~set_aside], examples[set_aside]
    if len(set(fitted.labels)) < 2:
        return 1.0
    probe = LogisticRegression(max_iter=_MOST_ITERATIONS, warm_start=True)
    best, best_accuracy = 1.0, -1.0
    for probe.C in _INVERSE_PENALTIES:
        accuracy = probe.fit(fitted.features, fitted.labels).score(checked.features, checked.labels)
        if accuracy < best_accuracy:
            break
        best, best_accuracy = probe.C, accuracy
    return best


def _accuracies(classifier: Any, features: NDArray[np.float32], labels: NDArray[Any]) -> Scores:
    """A class that it was not fitted on is always missed."""
    places = {label: place for place, label in enumerate(classifier.classes_)}
    known = len(places)
    targets = torch.tensor([places.setdefault(label, len(places)) for label in labels])
    return class_accuracies(torch.tensor(classifier.predict_proba(features)).float(), targets, torch.eye(known))
