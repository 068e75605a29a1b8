"""`dpclip eval`"""

from dpclip.cli.command import Command, Report, TextReport
from dpclip.config import EvalConfig
from dpclip.tables import percent, table


def score(task: str, config: EvalConfig) -> Report:
    from dpclip.evaluation import evaluate_model

    result = evaluate_model(task, config)
    rows = [[name, percent(value)] for name, value in result["metrics"].items()]
    scores = table(["score (%)", result["split"]], rows)
    return TextReport(result, f"{scores}\n\n{result['note']}" if "note" in result else scores)


COMMAND = Command(
    "eval",
    "Score a model on retrieval, on zero-shot classification, or by probes on its image embeddings.",
    score,
    EvalConfig,
    {"task": {"choices": ("retrieval", "zeroshot", "probe")}},
)
