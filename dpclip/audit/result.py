"""What an audit reports."""

from dataclasses import asdict, dataclass
from typing import Any

from dpclip.privacy.audit import SIGNIFICANCE
from dpclip.utils.tables import table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class AuditResult:
    """What `run_audit` returns. It is as private as the data.

    Args:
        epsilon, delta, method, events: As the run states them. ε is None if the settings give no guarantee.
        epsilon_lower_bound: What the attack proves, at 95% confidence.
        ceiling: That bound if every guess were right.
        canary, canaries, guesses, right: The kind of canary, and how many were planted, guessed at and guessed right.

    Example:
        assert not run_audit(config).refuted
    """

    epsilon: float | None
    epsilon_lower_bound: float
    ceiling: float
    delta: float
    method: str
    canary: str
    canaries: int
    guesses: int
    right: int
    events: list[dict[str, Any]]

    @property
    def refuted(self) -> bool:
        return self.epsilon is not None and self.epsilon_lower_bound > self.epsilon

    def to_json(self) -> dict[str, Any]:
        verdict = {"refuted": self.refuted, "confidence": 1 - SIGNIFICANCE}
        return {"format_version": FORMAT_VERSION, **verdict, **asdict(self)}

    def __str__(self) -> str:
        rows = [
            ["stated ε", "no guarantee" if self.epsilon is None else str(self.epsilon)],
            [f"lower bound on ε, at {1 - SIGNIFICANCE:.0%} confidence", str(self.epsilon_lower_bound)],
            ["the bound if every guess were right", str(self.ceiling)],
            ["δ", f"{self.delta:.3g}"],
            [f"{self.canary} canaries", str(self.canaries)],
            ["right guesses", f"{self.right} of {self.guesses}"],
        ]
        privacy = "This result is as private as the data: no ε covers it."
        return "\n".join([table(["audit", "value"], rows), "", self._verdict(), privacy])

    def _verdict(self) -> str:
        if self.epsilon is None:
            return "These settings give no guarantee, so there is no claim to refute."
        if self.refuted:
            return (
                "The stated ε is REFUTED. Release nothing trained with these settings. Chance does this to a sound "
                f"run at most once in {1 / SIGNIFICANCE:.0f} audits, so repeat it, and report it if it recurs."
            )
        if self.ceiling <= self.epsilon:
            lower = "--epsilon 1, or with " if self.epsilon > 1 else ""
            return (
                "The stated ε stands, but this audit could not have refuted it. For one that can, "
                f"repeat it with {lower}a lower --delta and more --canaries and --guesses."
            )
        return "The stated ε stands. An audit can refute a claim, but never prove it."
