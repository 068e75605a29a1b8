"""`dpclip plan`: the noise, cost and recommended settings of a run, from the number of units alone."""

import math
from dataclasses import asdict

from dpclip.cli.command import Report, TextReport
from dpclip.config import PlanConfig, flag
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.tables import table

_MEANINGS = {
    "epsilon": "ε",
    "delta": "δ",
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
    """Report on the plan of `config`, with no data read."""
    if (units := config.units or config.declared_units) is None:
        raise UserError("Give the number of units (images, or people) with --units.")
    from dpclip.training import auto
    from dpclip.training.planning import forecast_footprint, recommend

    method = auto.planned(config, units)
    values = method.describe()
    if infinite := [name for name, value in values.items() if value == math.inf]:
        raise OverflowError(f"{infinite[0]} is infinite")
    rows = [[_MEANINGS.get(name, name), _shown(value)] for name, value in values.items()]
    footprint = forecast_footprint(method)
    values["bytes"] = asdict(footprint)
    lines = [table(["plan", "value"], rows), "", str(footprint)]
    if payment := method.payment:
        account, fits = payment.account, payment.account.fits(method.share)
        values |= {"account": account.cap.to_json(), "share": method.share, "left": account.left, "fits": fits}
        verdict = "This job fits." if fits else "This job does NOT fit. Give it a smaller --share."
        lines += ["", f"{payment.summary(method.share)} The ε and δ above are the cap's.", verdict]
    worth = payment.account.cap.epsilon_for_share(method.share) if payment else values["epsilon"]
    if epsilon := worth and (config.epsilon or worth):
        advice = recommend(values["units"], epsilon, config.delta)
        values |= {"recommended": advice.settings, "reasons": advice.reasons, "too_small": advice.too_small is not None}
        flags = " ".join(f"{flag(name)} {value}" for name, value in advice.settings.items())
        lines += ["", f"Recommended: {flags}", "--method auto picks these:", *(f"  {why}" for why in advice.reasons)]
        lines += filter(None, [advice.too_small])
    return TextReport(values, "\n".join(lines))


def _shown(value: object) -> str:
    if value is None:
        return "no guarantee"
    if isinstance(value, dict):
        return f"with noise, for {value['epsilon']:g} of ε" if "epsilon" in value else value["kind"]
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
