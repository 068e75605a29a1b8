"""One score for a model, split by image, so that two models can be compared in pairs."""

import torch

from dpclip.evaluation.ranking import ONE_PROCESS, SelectedRows, first_hit_ranks, retrieval_ranks
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.utils.processes import World


def score_name(data: EvalSet, embeddings: Embeddings) -> str:
    return "mean recall@1" if "retrieval" in data.links(embeddings) else "zero-shot accuracy"


def image_scores(data: EvalSet, embeddings: Embeddings, world: World = ONE_PROCESS) -> torch.Tensor:
    """A number for each scored image. Their mean is recall@1 over both directions or, with no captions, accuracy."""
    links = data.links(embeddings)
    images, targets = links.get("retrieval") or links["zeroshot"]
    scored, owners = images.unique(return_inverse=True)

    def by_image(ranks: torch.Tensor) -> torch.Tensor:
        return owners.bincount((ranks < 1).double()) * len(scored) / len(owners)

    if "retrieval" not in links:
        queries, classes = SelectedRows(embeddings.images, images), data.class_embeddings(embeddings)
        return by_image(first_hit_ranks(queries, classes, targets, torch.arange(len(classes)), world))
    ranks = retrieval_ranks(SelectedRows(embeddings.texts, targets), embeddings.images, images, world)
    return (by_image(ranks["image"]) + (ranks["text"] < 1)) / 2
