"""A corpus of images with judged queries, to be scored as trec_eval would score the whole ranking."""

import logging
from collections.abc import Set as AbstractSet
from itertools import islice
from typing import Any

import numpy as np
import torch

from dpclip.config import EvalConfig
from dpclip.data.keys import first_places
from dpclip.data.records import Records
from dpclip.evaluation.documents import Naming
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.judgements import Judgements, examples
from dpclip.evaluation.metrics import Judged, Outcome
from dpclip.evaluation.ranking import ONE_PROCESS, SelectedRows, document_ranks
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)


class JudgedSet(EvalSet):
    """The documents of `records`, which are the rows of `held_out` that may be scored. Its `cohort` is of queries.

    A document that dpclip leaves out, as trained on or past --eval-limit, takes its judgements with it. One that the
    data lacks, or that is unreadable, keeps them and is never found.
    """

    def __init__(self, records: Records, held_out: HeldOut, judgements: Judgements, config: EvalConfig) -> None:
        sides = [held_out.records, *filter(None, [held_out.training])]
        judged = {document for own in judgements.grades.values() for document in own}
        naming = Naming.choose(sides, judged, config.id_column)
        known = {document for side in sides for document in naming.ids(side)}
        relevant = {query: {x: own[x] for x in own if own[x] > 0} for query, own in judgements.grades.items()}
        wanted = {document for own in relevant.values() for document in own}
        _check_missing(wanted, known, naming, held_out, config)

        # Copies of a file are embedded once, so that they tie to the last bit.
        files = [digest or key for digest, key in zip(records.image_digests(), records.image_keys, strict=True)]
        first_rows = dict(islice(first_places(files).items(), config.eval_limit))
        super().__init__(records.subset(list(first_rows.values())), [])
        image_of = {file: image for image, file in enumerate(first_rows)}
        members = {(own, image_of[x]) for own, x in zip(naming.ids(records), files, strict=True) if x in image_of}
        # Ties go to the earlier document, and in trec_eval to the greater id.
        place_of = {own: place for place, own in enumerate(sorted({own for own, _ in members}, reverse=True))}
        self._members = torch.tensor(sorted((place_of[own], image) for own, image in members))

        left_out = known - place_of.keys()
        kept = {query: {x: own[x] for x in own if x not in left_out} for query, own in relevant.items()}
        kept = {query: own for query, own in kept.items() if own or not relevant[query]}
        if not wanted & place_of.keys():
            raise UserError(
                "Every relevant document is left out, as trained on or past --eval-limit. Judge held-out images, or "
                "raise the limit."
            )
        if dropped := len(wanted & left_out):
            logger.warning(
                f"{dropped} of {len(wanted)} relevant documents are trained on or past --eval-limit. They are left out "
                f"with their judgements, and so are {len(relevant) - len(kept)} queries that have no other."
            )
        if hopeless := sum(not own for own in kept.values()):
            logger.warning("%d queries have no relevant document, and score 0, as in trec_eval.", hopeless)
        self.cohort = Cohort.of_all(np.arange(len(kept)))
        self._query_texts = torch.tensor([self._text(judgements.texts[query]) for query in kept])
        self._judgements = torch.tensor(
            [(query, place_of.get(x, -1), grade) for query, own in enumerate(kept.values()) for x, grade in own.items()]
        )
        self.corpus: dict[str, Any] = {"documents": len(place_of), "ids": str(naming)}
        self.corpus |= {"missing": len(wanted - known), "left_out": dropped}

    def outcomes(self, embeddings: Embeddings, world: World = ONE_PROCESS) -> list[Outcome]:
        documents, images = self._members[embeddings.readable[self._members[:, 1]]].T
        gallery = SelectedRows(embeddings.images, (embeddings.readable.cumsum(0) - 1)[images])
        askers, wanted, grades = self._judgements.T
        queries = SelectedRows(embeddings.texts, self._query_texts)
        ranks = document_ranks(queries, gallery, documents, askers, wanted, world)
        return [Judged(np.arange(len(queries)), askers.numpy(), grades.numpy(), ranks.numpy())]


def _check_missing(
    wanted: AbstractSet[str], known: AbstractSet[str], naming: Naming, held_out: HeldOut, config: EvalConfig
) -> None:
    """A few relevant documents may have left the catalogue. More, or any that another split may have, are a mistake."""
    if not wanted:
        raise UserError("--qrels has no grade above 0, so nothing is relevant. Check its last column.")
    if not (missing := wanted - known):
        return
    records, splits = held_out.records, held_out.source.splits if held_out.source else ()
    fault = f"{len(missing)} of {len(wanted)} relevant documents, such as {examples(sorted(missing))}, are not in "
    fault += f"the split {held_out.split!r}" if len(splits) > 1 else "the data"
    whole = " To search all splits, list them in one table, with --split-column none." * (len(splits) > 1)
    if 2 * len(missing) > len(wanted):
        columns = (column for column in records.columns.header if column != records.columns.image)
        better = next((name for name in columns if 2 * len(missing & {*records.keys_in(name)}) > len(missing)), None)
        remedy = f"Try --id-column {better!r}" if better else "Name the ids' column with --id-column, or check --data"
        raise UserError(f"{fault}, where {naming} has {examples(filter(None, naming.ids(records)))}. {remedy}.{whole}")
    if whole and not config.split:
        raise UserError(f"{fault}. To count them as never found, name that split with --split.{whole}")
    logger.warning("%s. They count as never found, as in trec_eval.", fault)
