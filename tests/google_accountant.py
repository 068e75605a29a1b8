"""Holding a stated ε to Google's dp-accounting, which covers both adding and removing a unit."""

from dp_accounting.pld import privacy_loss_distribution

from dpclip.privacy.accounting import compose

GRID = 1e-4


def google_epsilon(events, delta):
    """An upper bound that is tight to within `GRID` or so."""
    total = privacy_loss_distribution.identity(GRID)
    for event in events:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            event.noise_multiplier, sampling_prob=event.sampling_rate, value_discretization_interval=GRID
        )
        total = total.compose(step.self_compose(event.steps))
    return total.get_epsilon_for_delta(delta)


def assert_true_and_tight(events, delta):
    spent, google = compose(events, delta), google_epsilon(events, delta)
    assert spent.accountant == "prv"
    assert google - GRID <= spent.epsilon <= google + max(0.02, 0.02 * google)
