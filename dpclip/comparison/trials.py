"""The runs that a comparison asks for."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dpclip.config import DPConfig, flag
from dpclip.config.compare import CompareConfig
from dpclip.methods import METHODS
from dpclip.methods.base import SELECTION_SETTINGS, STEP_SETTINGS
from dpclip.utils.errors import UserError

PUBLIC_ALONE = "public data alone"
SELECTIVE = "+selective"  # after a method's name
_NEVER_TAKEN = {
    "max_advantage": "`dpclip plan --max-advantage` gives the ε of a risk",
    "selective_release": "Name such runs in --methods, as in gcl+selective",
    **dict.fromkeys(("push_to_hub", "blend", "private_scores"), "It exports no model, so train the one that you want"),
    **dict.fromkeys(("by", "public_eval_data"), "It gives each run one score, so use it with `dpclip train`"),
}
_REPLACED = _NEVER_TAKEN | {
    **dict.fromkeys(("epsilon", "noise_multiplier"), "Use --epsilons"),
    "insecure_seed": "Use --seeds",
}
_REFUSED_IF_PAID = _NEVER_TAKEN | {
    **dict.fromkeys(("epsilons", "noise_multiplier"), "Its candidates divide one --share equally"),
    "seeds": "Each candidate runs once",
    "units": "Which units it picks would depend on the others",
    "eval_public": "It adds noise to every score",
}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    label: str
    config: DPConfig
    rate_factor: float

    @property
    def name(self) -> dict[str, object]:
        """What tells it from the sweep's other trials."""
        config = self.config
        return {"label": self.label, "epsilon": config.epsilon, "rate": self.rate_factor, "seed": config.insecure_seed}

    @property
    def flags(self) -> str:
        """Those that `dpclip train` needs for this trial's settings, beside the ones that all trials share."""
        config = self.config
        words = ["--method", config.method, "--tune", config.tune, *["--selective-release"] * config.selective_release]
        words += ["--negatives", config.negatives] if config.negatives else []
        words += ["--rate-factor", f"{config.rate_factor:g}"] if METHODS[config.method].takes_steps else []
        return shlex.join(words)


def trials(config: CompareConfig) -> list[Trial]:
    """List the trials seed by seed, so that a sweep that is cut short still has every row."""
    for name, remedy in (_REFUSED_IF_PAID if config.account else _REPLACED).items():
        if getattr(config, name) != getattr(CompareConfig, name) and (name, getattr(config, name)) != ("seeds", 1):
            raise UserError(f"A comparison{' with --account' * bool(config.account)} takes no {flag(name)}. {remedy}.")
    seeds = [None] if config.account else range(config.seeds)
    found = [
        Trial(label, replace(settings, insecure_seed=seed, rate_factor=settings.rate_factor * factor), factor)
        for seed, (label, settings) in product(seeds, _settings(config))
        for factor in (dict.fromkeys(config.rate_factors) if METHODS[settings.method].takes_steps else [1.0])
    ]
    if not found:
        raise UserError("There is nothing to compare. Give --methods, --epsilons and --rate-factors a value each.")
    for trial in found:
        METHODS[trial.config.method].check(trial.config)
    return found


def _settings(config: CompareConfig) -> Iterator[tuple[str, DPConfig]]:
    given = config.as_a(DPConfig)
    is_paid, is_default = config.account is not None, config.methods == CompareConfig.methods
    for name in dict.fromkeys(config.methods):
        if is_paid and is_default and name == "nonprivate":
            continue
        if (method := name.removesuffix(SELECTIVE)) == "auto":
            raise UserError("A comparison's methods are named. Use moments, which auto picks as a rule.")
        variants = {name: _for_method(given, method, selective=name != method)}
        if METHODS[method].takes_negatives and config.negatives not in (None, "sketch"):
            source = "class" if config.negatives == "classes" else "public"
            variants[f"{name}, {source} negatives"] = replace(variants[name], negatives=config.negatives)
            if source == "public" and not is_paid:  # its gain may be the public data's own
                yield PUBLIC_ALONE, replace(_for_method(given, "nonprivate"), batch_size=None, views=0)
        epsilons = [config.epsilon] if is_paid else config.epsilons
        budgets = dict.fromkeys(epsilons if METHODS[method].takes_budget else [None])
        for (label, settings), epsilon in product(variants.items(), budgets):
            yield label, replace(settings, epsilon=epsilon)


def _for_method(given: DPConfig, name: str, *, selective: bool = False) -> DPConfig:
    """Without the settings that only other methods take."""
    config = replace(given, method=name, negatives=None, selective_release=selective)  # which checks the name
    method, dropped = METHODS[name], dict[str, Any]() if selective else dict.fromkeys(SELECTION_SETTINGS)
    if not method.takes_steps:
        dropped |= {name: getattr(DPConfig, name) for name in STEP_SETTINGS if name != "selective_release"}
    if not method.takes_negatives:
        dropped |= {"bank_size": None, "precondition": None}
    if method.takes_negatives or method.clips_cosines:
        dropped["views"] = 0
    if not method.clips_cosines:
        dropped["spread_out"] = 0.0
    return replace(config, **dropped)
