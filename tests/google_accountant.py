"""Holding a stated ε to Google's dp-accounting, which covers both adding and removing a unit."""

from dp_accounting.pld import privacy_loss_distribution

from dpclip.privacy.accounting import compose

TOLERANCE = 1e-4


def google_epsilon(events, delta):
    """A tight upper bound. The grid's error grows with the steps, and a fine grid takes ten times as long."""
    grid = 1e-4 if sum(event.steps for event in events) >= 1000 else 1e-3
    total = privacy_loss_distribution.identity(grid)
    for event in events:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            event.noise_multiplier, sampling_prob=event.sampling_rate, value_discretization_interval=grid
        )
        total = total.compose(step.self_compose(event.steps))
    return total.get_epsilon_for_delta(delta)


def assert_true_and_tight(events, delta):
    spent, google = compose(events, delta), google_epsilon(events, delta)
    assert spent.accountant == "prv"
    assert google - TOLERANCE <= spent.epsilon <= google + max(0.02, 0.02 * google)
