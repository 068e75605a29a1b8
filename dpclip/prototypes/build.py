"""A whole run, from settings to a released classifier."""

import copy
import logging
import os
import shutil
import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError

from dpclip.config import DPConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.config.file import write_settings
from dpclip.data.overlap import record_units
from dpclip.data.sources import Data
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.metrics import Scores
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder, with_pinned_revision
from dpclip.models.tuning import Tuning
from dpclip.privacy.composition import Run
from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.prototypes import Examples, Members, guarantee, release
from dpclip.prototypes.classifier import Classifier, Probe, score, score_tags
from dpclip.prototypes.result import PrototypeResult
from dpclip.prototypes.sources import Labelled, read_sources
from dpclip.prototypes.variants import embed_candidates, embed_classes, planned_count, variant_of
from dpclip.release import lineage, record
from dpclip.release.export import export
from dpclip.release.push import check_destination, push
from dpclip.runs.accounts import Payment, place_of, refusing
from dpclip.training import identity
from dpclip.training.advice import far_count
from dpclip.training.run_folder import RunFolder
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.errors import UserError, first_line
from dpclip.utils.files import write_json
from dpclip.utils.hub import is_hub_id
from dpclip.utils.processes import World
from dpclip.utils.refusals import record_accepted
from dpclip.utils.tensor_files import save_filler

logger = logging.getLogger(__name__)
_CARD_BYTES = 1 << 20  # generous, with its plot and the JSON files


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

    Example:
        args = PrototypeConfig(labels=["cat", "dog"], epsilon=1, output="runs/pets")
        print(build_prototypes("google/siglip-base-patch16-224", args, "labelled/"))
    """
    if args is None or args.output is None:
        raise UserError("Name a folder for the run with --output, or with args=PrototypeConfig(output=...).")
    train_data = args.data if train_dataset is None else train_dataset
    if train_data is None:
        raise UserError("Name the labelled data with --data, or with train_dataset.")
    eval_data = args.eval_data if eval_dataset is None else eval_dataset
    candidates = args.candidates if candidates is None else candidates
    if (candidates is None) == (args.variant == "public"):
        raise UserError("--variant public draws from public images, which --candidates names. Give both, or neither.")
    world = world_of(start_accelerator())
    folder = RunFolder(args.output, scratch_name=world.on_main(lambda: uuid.uuid4().hex))
    world.on_main(lambda: _check_output(folder))
    try:
        model = args.model if model is None else model
        encoder = load_encoder(model, processing_class, args.image_size, any_kind=True, how=args)
        args = lineage.with_image_key(args, ancestors := lineage.ancestors_of(encoder))
        if repo := args.push_to_hub:
            world.on_main(partial(check_destination, repo, public=args.public, accept=args.accept, ancestors=ancestors))
        run = _Run(
            with_pinned_revision(args, model, encoder), folder, world, encoder, train_data, eval_data, candidates
        )
        privacy, metrics, zero_shot = world.on_main(run.spend)
    except PlanError as error:
        raise UserError(str(error)) from error
    finally:
        folder.remove_scratch()
    result = run.result(privacy, metrics, zero_shot)
    if repo is None:
        return result
    try:
        send = partial(push, folder.model, repo, public=args.public, accept=args.accept)
        return replace(result, pushed=world.on_main(lambda: send().to_json()))
    except UserError as error:
        raise UserError(f"{error}\n\nThe classifier itself is finished.\n{result}") from error


class _Run:
    """Building one checks everything and encodes the images, and spends nothing."""

    def __init__(self, args: PrototypeConfig, folder: RunFolder, world: World, encoder: Encoder, *data: Any) -> None:
        self._args, self._folder, self._encoder = args, folder, encoder
        train_data, eval_data, candidates = data
        self._scored_on = eval_data if isinstance(eval_data, str) and is_hub_id(eval_data) else None
        if self._encoder.peft_model is not None:
            raise UserError("Prototypes train no adapter. Pass the model that merge_and_unload() gives.")
        self._ancestors, self._base_run = lineage.ancestors_of(encoder), lineage.run_of(encoder)
        world.on_main(lambda: lineage.check_base(encoder, args))
        self._payment = Payment.of(args)
        sources = self._sources = read_sources(
            args, train_data, eval_data, candidates, args.cache_folder or folder.scratch, self._base_run
        )
        self._encoder.model.to(world.device)
        tuning = Tuning(self._encoder)
        self._embedder = Embedder(
            tuning, world, args.micro_batch_size, DPConfig(cache_dir=args.cache_dir), long_text=args.long_text
        )
        if world.size > 1:
            inputs = tuning.base_fingerprint, self._encoder.image_processor.to_json_string(), sources.identity()
            identity.require_alike(world, {"inputs": identity.digest(inputs)})  # or one person could stand in two units
        self._texts = embed_classes(self._embedder, sources.private.records, sources.classes)
        public = None if sources.candidates is None else embed_candidates(self._embedder, sources.candidates)
        shape = len(sources.classes), encoder.width
        self._variant = partial(variant_of, args, sources.units, self._texts, public, shape=shape)
        self._count = planned_count(args, sources.units)
        self._announce()
        self._held_out = None if sources.held_out is None else self._embed_held_out(sources.held_out)
        private = sources.private
        self._members: Any = (
            Examples.of_rows(self._embed(private), sources.owners, private.targets)
            if args.variant == "probe"
            else Members.of_rows(self._embed(private), sources.owners, private.labels.tolist(), len(sources.classes))
        )
        world.on_each(partial(tuning.require_frozen_unchanged, "Nothing was spent."))
        world.on_each(private.records.require_reachable)  # or the budget would go to empty units

    def _announce(self) -> None:
        args, sources, columns = self._args, self._sources, self._sources.private.records.columns
        units = f"units by {columns.unit!r}" if columns.unit else "images"
        logger.info("Data: %d %s, with %d classes in %r.", sources.units, units, len(sources.classes), columns.label)
        if far := far_count(self._count, sources.units):
            logger.warning("%s", far)
        variant, payment = self._variant(), self._payment
        planned = guarantee(variant.plan, args.insecure_seed, self._count)
        if payment:
            payment.require_small_delta(sources.units)
            payment.account.require_room(variant.share)
            logger.info("%s", payment.summary(variant.share))
        elif planned["private"]:
            logger.info("Privacy: about ε = %(epsilon)s at δ = %(delta).3g.", planned)
        else:
            logger.warning("This run will have NO privacy guarantee.")
        account = payment.name if payment else None
        run = Run(True, None, False, variant.plan.delta, variant.plan.events, self._count, account=account)
        if not (planned["private"] and lineage.check_composition(self._ancestors, args, run)) and args.push_to_hub:
            raise UserError("This run would have NO privacy guarantee, so it cannot be pushed. Drop --push-to-hub.")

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

    def spend(self) -> tuple[record.Record, Scores | None, Scores | None]:
        """In the main process alone."""
        lock = self._folder.claim(resume=False)
        try:
            with refusing(), ExitStack() as at_the_end:
                return self._release(at_the_end)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write to {self._folder.root} ({first_line(error)}), so nothing was released. Free some "
                "space, and choose another --output."
            ) from error
        finally:
            lock.release()

    def _release(self, at_the_end: ExitStack) -> tuple[record.Record, Scores | None, Scores | None]:
        args, folder, classes = self._args, self._folder, self._sources.classes
        self._require_room()
        count, payment = self._count.drawn(args.insecure_seed), self._payment
        if payment:
            entry = payment.reserve(self._variant().share, "prototypes", place_of(folder.root), count)
            at_the_end.callback(payment.account.close, entry)
        write_settings(args, folder.config)
        record_accepted(folder.private, args.accept)
        record_units(folder.private, [self._sources.private.records], self._base_run)
        ledger = Ledger(folder.ledger, count=count)
        if payment:
            ledger.link_account(payment.book(entry))
        variant = self._variant(count)
        drawn, statement = release(variant.plan, self._members, folder.ledger, args.insecure_seed, counted=True)
        classifier = variant.classifier(drawn)
        statement |= variant.describe() | (payment.statement() if payment else {})
        statement |= {"classes": len(classes), "class_names_from": "--labels" if args.labels else "ClassLabel"}
        privacy = record.statement([*self._ancestors, record.run_record(args, statement)])
        zero_shot = None if self._texts is None else self._score(Classifier.of_texts(self._texts))
        outcome = privacy, self._score(classifier), zero_shot
        result = self.result(*outcome)
        model = self._encoder.model = copy.copy(self._encoder.model)
        model.config = copy.deepcopy(model.config)  # it gets the ledger, and the caller's model has learnt nothing
        details: dict[str, Any] = {"kind": "prototypes", "classes": classes, "model_type": model.config.model_type}
        with folder.staging_model() as draft:
            classifier.save(draft, classes)
            scores = {"scores": result.public_scores()}
            export(self._embedder.tuning, privacy, draft, args.license, scores, **details)
            write_json(folder.result, result.to_json())
        return outcome

    def _require_room(self) -> None:
        """One release cannot be resumed, so an export that failed would have spent the budget for nothing."""
        encoder, room = self._encoder, self._folder.room
        prototypes = 4 * len(self._sources.classes) * (self._args.top_k or 1) * encoder.width
        try:
            encoder.processor.save_pretrained(room)
            weights = sum(tensor.nbytes for tensor in encoder.model.state_dict().values())
            save_filler(weights + prototypes + _CARD_BYTES, room / "weights")
        except Exception as error:  # the tokenizers' errors have no class of their own
            raise UserError(
                f"There is no room for the release in {self._folder.root} ({first_line(error)}), so nothing was "
                "spent. Free some space, and repeat the command."
            ) from error
        finally:
            shutil.rmtree(room, ignore_errors=True)

    def result(self, privacy: record.Record, metrics: Scores | None, zero_shot: Scores | None) -> PrototypeResult:
        return PrototypeResult(self._folder.model, privacy, metrics, zero_shot, self._args.eval_public, self._scored_on)

    def _score(self, classifier: Classifier | Probe) -> Scores | None:
        if self._held_out is None:
            return None
        embeddings, labels = self._held_out
        if self._args.multi_label:
            return score_tags(classifier.scores(embeddings), labels)
        return score(classifier.predict(embeddings), labels, self._members.class_sizes)


def _check_output(folder: RunFolder) -> None:
    # The folder's own message offers --resume, and one release cannot be resumed.
    if any(map(os.path.exists, (folder.config, folder.ledger))):
        raise UserError(
            f"{folder.root} already holds a run, and nothing is overwritten. Another --output would spend the budget "
            "again: the ε of all releases from the same units add up."
        )
    folder.check(resume=False)
