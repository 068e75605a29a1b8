"""What a run knows of how its cosines moved, from public or released values alone."""

from typing import Any

from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.models import calibration
from dpclip.models.tuning import Tuning
from dpclip.training.engine import Engine
from dpclip.training.run_folder import RunFolder, read_own
from dpclip.training.scoring import Scorer
from dpclip.utils.files import write_json

FORMAT_VERSION = 1
_PUBLIC, _BANK = "public data", "the bank of negatives"


def note_cosines(engine: Engine, folder: RunFolder, run_id: str) -> None:
    """Before a sitting's first step and after its last. A later sketch replaces the one that shows the base model."""
    if isinstance(engine.objective, ClosedForm) and engine.objective.cosines:
        solved = {**engine.objective.cosines, "source": "the released moments"}
        write_json(folder.cosines, solved | {"format_version": FORMAT_VERSION, "run_id": run_id})
    sketches, is_done = engine.objective.sketches, engine.steps_done == engine.method.steps
    if not (engine.tuning.calibration_start and engine.config.trains_head and len(sketches) == 2):
        return  # with no head, the towers go on moving after the last sketch
    noted = read_own(folder.cosines, FORMAT_VERSION, run_id)
    if engine.steps_done == 0 or not engine.config.trained_towers:
        noted["base"] = calibration.of_sketches(sketches, {})
    if is_done:
        noted["tuned"] = calibration.of_sketches(sketches, dict(engine.tuning.head_maps.items()))
    write_json(folder.cosines, noted | {"format_version": FORMAT_VERSION, "run_id": run_id})


def fitted(engine: Engine, folder: RunFolder, run_id: str, blend: float, held_out: Scorer | None) -> dict[str, Any]:
    """The field of the run's statement, if it has one. The model stands at `blend`."""
    if (start := engine.tuning.calibration_start) and blend and held_out and engine.config.eval_public:
        base, tuned = (calibration.of_embeddings(own.images, own.texts) for own in (held_out.before, held_out.after))
        return calibration.refit(start, base, tuned, _PUBLIC)
    return _without_data(engine.tuning, read_own(folder.cosines, FORMAT_VERSION, run_id), blend)


def fitted_again(
    tuning: Tuning, folder: RunFolder, run_id: str, blend: float, statement: dict[str, Any] | None
) -> dict[str, Any]:
    """The same for the export of a checkpoint. `statement` is the run's own, if it has ended with that checkpoint."""
    if statement is None:
        return _without_data(tuning, {}, blend)
    earlier, own_blend = statement.get(calibration.FIELD), statement.get("blend", 1.0)
    if earlier and blend == own_blend:
        return {calibration.FIELD: earlier}
    if tuning.calibration_start and earlier and earlier["source"] == _PUBLIC and 0 < blend < own_blend:
        cosines = earlier["cosines_before"], earlier["cosines_after"]
        return calibration.refit(tuning.calibration_start, *cosines, _PUBLIC, blend / own_blend)
    return _without_data(tuning, read_own(folder.cosines, FORMAT_VERSION, run_id), blend)


def _without_data(tuning: Tuning, noted: dict[str, Any], blend: float) -> dict[str, Any]:
    if (start := tuning.calibration_start) is None or blend == 0:  # the base model keeps every bit, on any device
        return {}
    if noted.get("base") and noted.get("tuned"):
        return calibration.refit(start, noted["base"], noted["tuned"], noted.get("source", _BANK), blend)
    moved = calibration.of_synthetic_inputs(start, tuning.encoder, tuning.apply_head)
    return calibration.refit(start, *moved, "made-up inputs") if moved else {}
