"""How well labels can be read from frozen image embeddings, by a linear probe and by nearest neighbours."""

from dataclasses import dataclass
from itertools import compress

import torch

from dpclip.data.keys import is_held_out
from dpclip.data.records import Records
from dpclip.evaluation.classifiers import linear_probe, nearest_neighbours
from dpclip.evaluation.estimates import Places
from dpclip.evaluation.outcomes import Classification, Outcome
from dpclip.evaluation.ranking import ALONE
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World

NOT_PRIVATE = (
    "A probe fitted on private images or labels is not itself private, and nor are these scores: "
    "a model's ε covers neither. For a private classifier, use `dpclip prototypes`."
)
_SCORED_SHARE = 0.25  # of the units, where one split has to serve for both fitting and scoring
_LARGEST_FEATURE = 1e12


@dataclass(frozen=True)
class Examples:
    features: torch.Tensor
    labels: list[str]
    images: Places  # as a cohort numbers them

    def where(self, chosen: list[bool]) -> "Examples":
        mask = torch.tensor(chosen, dtype=torch.bool)
        return Examples(self.features[mask], list(compress(self.labels, chosen)), self.images[mask.numpy()])


class ProbeSet(EvalSet):
    """Labelled images. Alone, it fits the probes on some of its units and scores them on the others."""

    def __init__(self, records: Records, limit: int | None = None, by: str | None = None) -> None:
        super().__init__(records, [], limit, by=by)
        self._labels = [label or "" for label in records.label_names()]

    def examples(self, embeddings: Embeddings) -> Examples:
        labels = [self._labels[row] for row in self.readable_rows(embeddings)]
        # A model that has diverged gets a poor score, and still its export.
        features = embeddings.images.float().nan_to_num(0).clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
        return Examples(features, labels, embeddings.readable.nonzero()[:, 0].numpy()).where(list(map(bool, labels)))

    def require_scorable(self, embeddings: Embeddings) -> None:
        self._probed(embeddings)

    def outcomes(self, embeddings: Embeddings, world: World = ALONE) -> list[Outcome]:
        """The main process fits the probes, and the others get none."""
        found = list[Outcome]()
        world.on_main(lambda: found.extend(self._probed(embeddings)))
        return found

    def _probed(self, embeddings: Embeddings) -> list[Outcome]:
        examples = self.examples(embeddings)
        keys = [self.records.unit_keys[row] for row in self.readable_rows(embeddings) if self._labels[row]]
        # By a hash of its own: under --eval-fraction, the usual one is low for all of these.
        scored = [is_held_out(key, _SCORED_SHARE, b"probe") for key in keys]
        return probe_outcomes(examples.where([not is_scored for is_scored in scored]), examples.where(scored))


def probe_outcomes(fitted: Examples, scored: Examples) -> list[Outcome]:
    """A class that `fitted` lacks is always missed."""
    places = {label: place for place, label in enumerate(sorted(set(fitted.labels)))}
    if len(places) < 2 or not scored.labels:
        raise UserError(
            f"A probe needs two classes to fit and an image to score, and has {len(places)} and "
            f"{len(scored.labels)}. Give more labelled images, or check --label-column and --eval-limit."
        )
    labels, targets = (
        torch.tensor([places.setdefault(label, len(places)) for label in examples.labels])
        for examples in (fitted, scored)
    )
    return [
        Classification.of_scores(scored.images, classify(fitted.features, labels, scored.features), targets, prefix)
        for prefix, classify in (("", linear_probe), ("knn_", nearest_neighbours))
    ]
