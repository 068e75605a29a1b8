"""A whole run, from settings to a released classifier."""

import copy
import logging
import shutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dpclip.config import DPConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.data.keys import digest
from dpclip.data.sources import Data
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.metrics import Scores
from dpclip.models.loading import load_encoder, with_pinned_revision
from dpclip.models.tuning import Tuning
from dpclip.privacy.composition import Run
from dpclip.privacy.count import Count
from dpclip.privacy.prototypes import Examples, Members, release
from dpclip.prototypes.classifier import Classifier, Probe, PrototypeResult, score, score_tags
from dpclip.prototypes.sources import Labelled, Sources, read_sources
from dpclip.prototypes.variants import embed_candidates, embed_classes, planned_count, variant_of
from dpclip.release import lineage, record
from dpclip.runs.accounts import refusing
from dpclip.runs.ancestors import with_image_key
from dpclip.runs.fingerprints import require_alike
from dpclip.runs.folder import RunFolder
from dpclip.runs.job import ModelJob
from dpclip.training.datasets import far_count
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.hub import hub_id_of
from dpclip.utils.launch import start_accelerator, world_of
from dpclip.utils.processes import World
from dpclip.utils.tensor_files import save_filler

logger = logging.getLogger(__name__)
_CARD_BYTES = 1 << 20  # generous, with its plot and the JSON files


@refusing()
def build_prototypes(
    model: Any = None,
    args: PrototypeConfig | None = None,
    train_dataset: Data | None = None,
    eval_dataset: Data | None = None,
    processing_class: Any = None,
    candidates: Data | None = None,
) -> PrototypeResult:
    """Release a private classifier of the public classes, score it, and export it to `OUTPUT/model`.

    A mistake raises `UserError` before any budget is spent. With several processes, all make this call.

    Args:
        model, train_dataset, eval_dataset, processing_class: As for `DPTrainer`.
        args: The settings. `output` and a budget are needed.
        candidates: Public images as a `Dataset` or a source, in place of `args.candidates`.

    Returns:
        The scores and the guarantee.

    Example:
        args = PrototypeConfig(labels=["cat", "dog"], epsilon=1, output="runs/pets")
        print(build_prototypes("google/siglip-base-patch16-224", args, "labelled/"))
    """
    if args is None or args.output is None:
        raise UserError("Name a folder for the run with --output, or with args=PrototypeConfig(output=...).")
    model = args.model if model is None else model
    train_data = args.data if train_dataset is None else train_dataset
    eval_data = args.eval_data if eval_dataset is None else eval_dataset
    candidates = args.candidates if candidates is None else candidates
    if train_data is None:
        raise UserError("Name the labelled data with --data, or with train_dataset.")
    if (candidates is None) == (args.variant == "public"):
        raise UserError("--variant public draws from public images, which --candidates names. Give both, or neither.")
    world = world_of(start_accelerator())
    folder = RunFolder.checked(args.output, world, resume=None)
    encoder = load_encoder(model, processing_class, args.image_size, any_kind=True, how=args)
    if encoder.peft_model is not None:
        raise UserError("Prototypes train no adapter. Pass the model that merge_and_unload() gives.")
    args = with_image_key(with_pinned_revision(args, model, encoder), lineage.ancestors_of(encoder))
    job = ModelJob("prototypes", args, encoder, folder, world)
    try:
        cache_dir = args.cache_folder or folder.scratch
        sources = read_sources(
            args, train_data, eval_data, candidates, cache_dir, job.base_run, partial(job.admit, world=world)
        )
        encoder.model.to(world.device)
        builder = _Builder(args, job, sources, Tuning(encoder), world)
        result = builder.spend(hub_id_of(eval_data))
    finally:
        job.unlock()
        folder.remove_scratch()
    return job.push_if_asked(result)


class _Builder:
    """Making one checks everything and embeds the images, and spends nothing."""

    def __init__(self, args: PrototypeConfig, job: ModelJob, sources: Sources, tuning: Tuning, world: World) -> None:
        self._args, self._job, self._sources, self._tuning, self._world = args, job, sources, tuning, world
        encoder, private, classes = tuning.encoder, sources.private, sources.classes
        cached = DPConfig(cache_dir=args.cache_dir)
        self._embedder = Embedder(tuning, world, args.micro_batch_size, cached, long_text=args.long_text)
        if world.size > 1:  # or one person could stand in two units
            inputs = tuning.base_fingerprint, encoder.image_processor.to_json_string(), sources.identity()
            require_alike(world, {"inputs": digest(inputs)})
        self._texts = embed_classes(self._embedder, private.records, classes)
        public = None if sources.candidates is None else embed_candidates(self._embedder, sources.candidates)
        shape = len(classes), encoder.width
        self._variant = partial(variant_of, args, sources.units, self._texts, public, shape=shape)
        self._check()
        self._held_out = None if sources.held_out is None else self._embed_held_out(sources.held_out)
        self._members: Any = (
            Examples.of_rows(self._embed(private), sources.owners, private.targets)
            if args.variant == "probe"
            else Members.of_rows(self._embed(private), sources.owners, private.labels.tolist(), len(classes))
        )
        world.on_each(partial(tuning.require_frozen_unchanged, "Nothing was spent."))
        world.on_each(private.records.require_reachable)  # or the budget would go to empty units

    def _check(self) -> None:
        sources, columns = self._sources, self._sources.private.records.columns
        units = f"units by {columns.unit!r}" if columns.unit else "images"
        logger.info("Data: %d %s, with %d classes in %r.", sources.units, units, len(sources.classes), columns.label)
        self._count, forecast = planned_count(self._args, sources.units), self._variant()
        if far := far_count(self._count, sources.units):
            logger.warning("%s", far)
        self._share = forecast.share
        planned = Run(True, None, False, forecast.plan.delta, forecast.plan.events, self._count)
        self._job.check_run(planned, self._share, sources.units, {})

    def _embed(self, data: Labelled) -> torch.Tensor:
        embeddings, _ = self._embedder.images(data.records, data.rows)
        if unusable := (~embeddings.isfinite().all(1)).nonzero()[:, 0].tolist():
            places = "; ".join(data.records.place(data.rows[place]) for place in unusable[:10])
            logger.warning("%d images are unreadable and left out, as at: %s.", len(unusable), places)
        return embeddings

    def _embed_held_out(self, data: Labelled) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = self._embed(data)
        if not (usable := embeddings.isfinite().all(1)).any():
            raise UserError("No readable image of the evaluation data has one of the classes. Check its labels.")
        return embeddings[usable], (data.targets if self._args.multi_label else data.labels)[usable]

    def spend(self, scored_on: str | None) -> PrototypeResult:
        """Release and export the classifier. `scored_on` is the held-out data's Hub id, if it has one."""
        job = self._job
        blank = PrototypeResult(job.folder.model, {}, None, None, self._args.eval_public, scored_on)
        try:
            count = job.open(self._share, self._count, [self._sources.private.records], self._require_room)
            return replace(blank, **self._world.on_main(lambda: self._release(count, blank)))
        except BaseException:
            if self._world.is_main and job.entry:  # it cannot be resumed, so it holds on to no share
                job.close(is_finished=False)
            raise

    def _require_room(self) -> None:
        """One release cannot be resumed, so an export that failed would have spent the budget for nothing."""
        encoder, folder = self._tuning.encoder, self._job.folder
        prototypes = 4 * len(self._sources.classes) * (self._args.top_k or 1) * encoder.width
        weights = sum(tensor.nbytes for tensor in encoder.model.state_dict().values())
        remedy = "So nothing was spent. Free some space, and repeat the command."
        # The tokenizers' errors have no class of their own.
        with explaining(Exception, f"There is no room for the release in {folder.root}", remedy):
            encoder.processor.save_pretrained(folder.room)
            save_filler(weights + prototypes + _CARD_BYTES, folder.room / "weights")
        shutil.rmtree(folder.room)

    def _release(self, count: Count, blank: PrototypeResult) -> dict[str, Any]:
        args, job, classes = self._args, self._job, self._sources.classes
        with job.folder.writing():
            variant = self._variant(count)
            drawn, statement = release(variant.plan, self._members, job.folder.ledger, args.insecure_seed, counted=True)
        classifier = variant.classifier(drawn)
        statement |= variant.describe()
        statement |= {"classes": len(classes), "class_names_from": "--labels" if args.labels else "ClassLabel"}
        outcome: dict[str, Any] = {
            "privacy": record.statement(job.records(statement)),
            "metrics": self._score(classifier),
            "zero_shot": None if self._texts is None else self._score(Classifier.of_texts(self._texts)),
        }
        model = self._tuning.encoder.model = copy.copy(self._tuning.encoder.model)
        model.config = copy.deepcopy(model.config)  # it gets the ledger, and the caller's model has learnt nothing
        card = {"kind": "prototypes", "classes": classes, "model_type": model.config.model_type}
        result = job.export(self._tuning, replace(blank, **outcome), partial(classifier.save, classes=classes), **card)
        return outcome | {"privacy": result.privacy}

    def _score(self, classifier: Classifier | Probe) -> Scores | None:
        if self._held_out is None:
            return None
        embeddings, labels = self._held_out
        if self._args.multi_label:
            return score_tags(classifier.scores(embeddings), labels)
        return score(classifier.predict(embeddings), labels, self._members.class_sizes)
