"""`dpclip plan`: a run's noise, its likely gain and what it takes, before anything is spent."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dpclip.cli.command import Report, TextReport
from dpclip.config import PlanConfig, flag
from dpclip.utils.errors import explaining
from dpclip.utils.tables import table

if TYPE_CHECKING:
    from dpclip.training.planning import Outlook

_Section = tuple[dict[str, Any], list[str]]  # its part of the JSON, and its lines
_MEANINGS = {
    "epsilon": "ε",
    "delta": "δ",
    "advantage": "membership advantage (true less false positives)",
    "units": "units (N)",
    "count": "how N is published",
    "batch_size": "expected units a step",
    "sampling_rate": "sampling rate (q)",
    "groups": "groups a step (K)",
    "clip_norm": "clip (C)",
    "noise_multiplier": "noise multiplier (σ)",
    "noise_std": "noise std on the sum",
    "adapter_steps": "steps in which the adapter trains",
    "sketch_noise_multipliers": "each sketch's noise multipliers",
    "spread_out": "weight of the spread-out regulariser",
    "selective_release": "selective release",
    "pairs": "units drawn in all",
}


@explaining(ArithmeticError, "A setting is too large or too small to plan with", "Give it a value nearer its default.")
def show_plan(config: PlanConfig) -> Report:
    """Report on the plan of `config`. Only with its `model` or `data` are the libraries for those imported."""
    if config.model or config.data:
        from dpclip.training.preview import preview

        outlook = preview(config)
    else:
        from dpclip.training import auto
        from dpclip.training.planning import given_sizes, without_model

        units, images, captions = given_sizes(config)
        outlook = without_model(auto.planned(config, units), config.image_size, images, captions)
    sections = [section(outlook) for section in (_plan, _account, _forecast, _advice)]
    sections += [_from_data(outlook)] if config.data else []
    values = {name: value for own, _ in sections for name, value in own.items()}
    return TextReport(values, "\n\n".join("\n".join(lines) for _, lines in sections if lines))


def _plan(outlook: "Outlook") -> _Section:
    from dpclip.privacy.advantage import advantage
    from dpclip.privacy.composition import total

    method, values = outlook.method, outlook.method.describe()
    if infinite := [name for name, value in values.items() if value == math.inf]:
        raise OverflowError(f"{infinite[0]} is infinite")
    if "advantage" not in values:
        values["advantage"] = advantage(total([*method.ancestors, method.planned_run()]))
    rows = [[_MEANINGS.get(name, name), _shown(value)] for name, value in values.items()]
    return values, [table(["plan", "value"], rows)]


def _account(outlook: "Outlook") -> _Section:
    payment, share = outlook.method.payment, outlook.method.share
    if payment is None:
        return {}, []
    account, fits = payment.account, payment.account.fits(share)
    verdict = "This job fits." if fits else "This job does NOT fit. Give it a smaller --share."
    values = {"account": account.cap.to_json(), "share": share, "left": account.left, "fits": fits}
    return values, [f"{payment.summary(share)} The ε and δ above are for the whole cap.", verdict]


def _forecast(outlook: "Outlook") -> _Section:
    import psutil

    from dpclip.training.gain import expected_gain
    from dpclip.training.planning import forecast_footprint, size
    from dpclip.training.timing import duration

    gain, footprint = expected_gain(outlook.method, outlook.has_text), forecast_footprint(outlook)
    lines = []
    if gain.units_needed is not None:
        lines.append(f"Gain: expect {gain.low:.0%} to {gain.high:.0%} of what tuning the head with no privacy gains.")
    if gain.units_needed and outlook.has_text:
        lines[0] += f" At this budget, a clear gain takes over {gain.units_needed:,} units, and often far more."
    lines += [f"  {caveat}" if lines else caveat for caveat in gain.caveats]
    device = "CPU" if outlook.device.type == "cpu" else "GPU, if the images are decoded as fast"
    memory = f"{size(footprint.memory)} of this machine's {size(psutil.virtual_memory().total)}"
    lines += [
        f"Time: for {outlook.model.name}, roughly {duration(outlook.seconds)} on this {device}.",
        f"Memory: {memory} for each process, besides activations.",
        f"Disk: {size(footprint.cache)} for the cache and {size(footprint.run_folder)} for the run. "
        "Images inside a table or archive may be copied, once each.",
    ]
    if skipped := footprint.cache_skipped:
        lines[-1] += f" A further {size(skipped)} of cache would pass --cache-limit, and is skipped."
    return {"forecast": gain.to_json() | {"seconds": outlook.seconds}, "bytes": asdict(footprint)}, lines


def _advice(outlook: "Outlook") -> _Section:
    from dpclip.training import auto

    if not outlook.method.release_noise:
        return {}, []
    settings, reasons = {own.name: own.value for own in outlook.recommended}, list(map(str, outlook.recommended))
    stops = [f"--method auto would stop. {refusal}" for refusal in auto.no_gain(outlook.method) if outlook.has_text]
    flags = " ".join(f"{flag(name)} {value}" for name, value in settings.items())
    lines = [f"Recommended: {flags}", "--method auto picks these:", *(f"  {why}" for why in reasons), *stops]
    return {"recommended": settings, "reasons": reasons, "too_small": bool(stops)}, lines


def _from_data(outlook: "Outlook") -> _Section:
    from dpclip.evaluation.assessment import describe

    scores = outlook.base_scores
    if scores is None:
        lines = ["For the base model's scores, add --model." if outlook.has_text else "There is no data to score on."]
    else:
        scored = "the held-out data" if scores["held_out"] else "training images, as none are held out"
        lines = [f"The base model's exact scores, on {scored}:", describe(scores, "base")]
    private = "PRIVATE: this plan has exact figures of --data, which no guarantee covers. It is for the owner alone."
    return {"private": True, "base_scores": scores}, [*lines, "", private]


def _shown(value: object) -> str:
    if value is None:
        return "no guarantee"
    if isinstance(value, dict):
        return f"with noise, for {value['epsilon']:g} of ε" if "epsilon" in value else value["kind"]
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
