"""Which banks and sketches the settings ask for."""

from dpclip.config import BudgetConfig


def kind_of_negatives(config: BudgetConfig) -> str:
    """Return "sketch", "classes" or "public". That may be published, which the path in --negatives may not."""
    return {None: "sketch", "sketch": "sketch", "classes": "classes"}.get(config.negatives, "public")


def banked_sides(config: BudgetConfig) -> list[str]:
    """Return the sides that have a bank. One tower that trains with no head meets the other's bank alone."""
    if config.negatives == "classes":
        return ["text"]
    return [config.freeze] if config.freeze and not config.trains_head else ["image", "text"]


def sketched_sides(config: BudgetConfig) -> list[str]:
    """Return the sides whose private embeddings are sketched. With classes, preconditioning needs the images'."""
    by_kind = {"sketch": banked_sides(config), "classes": ["image"] if config.preconditions else [], "public": []}
    return by_kind[kind_of_negatives(config)]
