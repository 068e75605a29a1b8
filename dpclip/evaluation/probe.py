"""How well labels can be read from frozen image embeddings, by a linear probe and by nearest neighbours."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import functional

from dpclip.data.keys import is_held_out
from dpclip.data.records import Records
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.intervals import Places
from dpclip.evaluation.metrics import Classification, Outcome
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World

if TYPE_CHECKING:  # scikit-learn is slow to import, and most runs fit no probe
    from sklearn.linear_model import LogisticRegression

NOT_PRIVATE = (
    "A probe fitted on private images or labels is not itself private, and nor are these scores: "
    "a model's ε covers neither. For a private classifier, use `dpclip prototypes`."
)
_SCORED_SHARE = 0.25  # of the units, where one split has to serve for both fitting and scoring
_LARGEST_FEATURE = 1e12
_MOST_NEIGHBOURS = 20
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)


@dataclass(frozen=True)
class Examples:
    """Image embeddings with their labels."""

    features: torch.Tensor
    labels: list[str]
    images: Places  # as a cohort numbers them


class ProbeSet(EvalSet):
    """Labelled images. The probes are fitted on the rows of `fit_on`, or else on units that are then not scored."""

    def __init__(
        self, records: Records, limit: int | None = None, by: str | None = None, fit_on: Records | None = None
    ) -> None:
        super().__init__(records, [], limit, by=by)
        names = records.label_names()
        self._labels = [names[row] or "" for row in self._image_rows]
        self._fit_on = None if fit_on is None else ProbeSet(fit_on, limit)
        if self._fit_on:
            self._is_scored = [True] * len(self._labels) + [False] * len(self._fit_on._labels)
            self._labels += self._fit_on._labels
        else:  # by a hash of its own: under --eval-fraction, the usual one is low for all of these
            self._is_scored = [is_held_out(records.unit_keys[row], _SCORED_SHARE, b"probe") for row in self._image_rows]

    def embed_images(self, embedder: Embedder) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of `fit_on` follow this set's own."""
        sets = [self, self._fit_on] if self._fit_on else [self]
        images, readable = zip(*(EvalSet.embed_images(own, embedder) for own in sets), strict=True)
        return torch.cat(images), torch.cat(readable)

    def require_scorable(self, embeddings: Embeddings) -> None:
        _require_examples(self._examples(embeddings, scored=False), self._examples(embeddings, scored=True))

    def outcomes(self, embeddings: Embeddings, world: World = ONE_PROCESS) -> list[Outcome]:
        """Fit and score the probes in the main process. The others get no outcome."""
        found: list[Outcome] = []
        sides = (self._examples(embeddings, scored=scored) for scored in (False, True))
        world.on_main(lambda: found.extend(probe_outcomes(*sides)))
        return found

    def _examples(self, embeddings: Embeddings, *, scored: bool) -> Examples:
        """Return the readable images with a label that are scored, or those that are fitted."""
        images = embeddings.readable.nonzero()[:, 0].numpy()
        kept = [place for place, x in enumerate(images) if self._labels[x] and self._is_scored[x] == scored]
        # A model that has diverged gets a poor score, and still its export.
        features = embeddings.images[kept].float().nan_to_num(0).clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
        return Examples(features, [self._labels[image] for image in images[kept]], images[kept])


def _require_examples(fitted: Examples, scored: Examples) -> None:
    classes = len(set(fitted.labels))
    if classes < 2 or not scored.labels:
        raise UserError(
            f"A probe needs two classes to fit and an image to score, and has {classes} and "
            f"{len(scored.labels)}. Give more labelled images, or check --label-column and --eval-limit."
        )


def probe_outcomes(fitted: Examples, scored: Examples) -> list[Outcome]:
    """Fit both classifiers, and return how each does on `scored`. A class that `fitted` lacks is always missed."""
    _require_examples(fitted, scored)
    places = {label: place for place, label in enumerate(sorted(set(fitted.labels)))}
    labels = torch.tensor([places[label] for label in fitted.labels])
    targets = torch.tensor([places.setdefault(label, len(places)) for label in scored.labels])
    return [
        Classification.of_scores(scored.images, classify(fitted.features, labels, scored.features), targets, prefix)
        for prefix, classify in (("", linear_probe), ("knn_", nearest_neighbours))
    ]


def nearest_neighbours(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Return each query's votes for each class, from its nearest by cosine, each by the inverse of its distance."""
    from sklearn.neighbors import KNeighborsClassifier

    # Distances between embeddings differ little, so with more voters the largest class would always win.
    voters = KNeighborsClassifier(min(_MOST_NEIGHBOURS, math.isqrt(len(features))), weights="distance")
    voters.fit(functional.normalize(features).numpy(), labels.numpy())
    return torch.tensor(voters.predict_proba(functional.normalize(queries).numpy())).float()


def linear_probe(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Return each query's probability of each class, by logistic regression on standardised features."""
    from sklearn.base import clone
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    rows = scaler.fit_transform(features.numpy())
    # Embeddings are so correlated that L-BFGS stops far from the optimum, and furthest for an untrained network.
    model = LogisticRegression(solver="newton-cg", tol=3e-5, warm_start=True)
    _fit(model, rows, labels.numpy(), _best_penalty(clone(model), rows, labels.numpy()))
    return torch.tensor(model.predict_proba(scaler.transform(queries.numpy()).astype(float))).float()


def _best_penalty(model: "LogisticRegression", rows: np.ndarray, targets: np.ndarray) -> float:
    """Weaken the penalty while that helps on a fifth of the rows, which are set aside."""
    from sklearn.metrics import log_loss

    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).numpy()
    checked, fitted = np.split(order, [max(1, len(rows) // 5)])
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


def _fit(model: "LogisticRegression", rows: np.ndarray, targets: np.ndarray, penalty: float) -> None:
    """Two classes share one row of weights, which counts for half as much as a row for each."""
    model.set_params(C=(2 if len(set(targets)) == 2 else 1) / penalty).fit(rows, targets)
