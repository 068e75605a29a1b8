"""`dpclip eval`: score a model, and word the result."""

from collections.abc import Iterator
from typing import Any

from dpclip.cli.command import Report, TextReport
from dpclip.config import EvalConfig
from dpclip.utils.tables import noisy_score_table


def score(task: str, config: EvalConfig) -> Report:
    """Score a model as `dpclip eval` does.

    Args:
        task: "retrieval", "zeroshot" or "probe".
        config: The model, the data and any budget.

    Returns:
        The scores, as a table and as the JSON of `evaluate_model`.
    """
    from dpclip.evaluation import evaluate_model
    from dpclip.evaluation.assessment import describe, verdict

    result = evaluate_model(task, config)
    if "privacy" in result:
        columns = {"baseline": result["baseline"]} if "baseline" in result else {}
        columns["model"] = result["metrics"]
        intervals = {"baseline": result.get("baseline_intervals"), "model": result["intervals"]}
        lines = [noisy_score_table(columns, intervals), "", *_about_noise(result)]
        return TextReport(result, "\n".join(lines), is_paid_for=True)
    paragraphs = [describe(result, "model" if "baseline" in result else result["split"]), result.get("note")]
    if result["trained_on"]:
        paragraphs.append("The model was trained on these units, so the scores flatter it. Score held-out ones.")
    elif "verdict" in result:
        paragraphs.append(verdict(result, "The model", "the baseline"))
    return TextReport(result, "\n\n".join(filter(None, paragraphs)))


def _about_noise(result: dict[str, Any]) -> Iterator[str]:
    from dpclip.release.record import unit_of

    privacy, gallery = result["privacy"], result["gallery_size"]
    yield f"Noisy scores of about {result['n']} units" + (f", in galleries of about {gallery}." if gallery else ".")
    if not privacy["private"]:
        yield "They have NO privacy guarantee."
        return
    beside = "with all else that the account pays for" if "account" in privacy else "and each repeat costs that again"
    unit = unit_of(privacy["unit_column"], privacy["image_key"])
    yield f"They have ε = {privacy['epsilon']} at δ = {privacy['delta']} for {unit}, {beside}."
    if together := privacy["with_models"]:
        figure = f"ε = {together['epsilon']} at δ = {together['delta']}" if together["private"] else "NO guarantee"
        earlier = " and the earlier scores in their runs' folders" if together["earlier_scores"] else ""
        yield f"Together with the dpclip models that were scored{earlier}, they have {figure}."
