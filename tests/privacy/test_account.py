"""The cap, what each release costs at its order, and the account's books."""

import itertools
import json
import math
import multiprocessing
import os
import shutil
import stat
import tempfile
from pathlib import Path

import dp_accounting as dp
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp, softmax

from dpclip.privacy.account import Account, Book
from dpclip.privacy.account_files import checksum
from dpclip.privacy.accounting import Cap, Room, least_noise
from dpclip.privacy.composition import Run, overdrawn, total
from dpclip.privacy.count import Count
from dpclip.privacy.entries import Entry, Standing
from dpclip.privacy.events import Exponential, Gaussian, PlanError, PoissonGaussian, SelectiveGaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.tradeoff import best_true_positive_rates

CAP, STEP = Cap(8.0, 1e-5), PoissonGaussian(0.25, 2.0, 1)


def google_cost(event, order):
    accountant = dp.rdp.RdpAccountant([order])
    noise = dp.GaussianDpEvent(event.noise_multiplier)
    accountant.compose(dp.PoissonSampledDpEvent(event.sampling_rate, noise), event.steps)
    return accountant.rdp[0]


def divergence(log_first, log_second, order):
    """The larger of both directions, between two lists of log probabilities."""
    pairs = ((log_first, log_second), (log_second, log_first))
    return max(logsumexp(order * one + (1 - order) * other) for one, other in pairs) / (order - 1)


@pytest.fixture
def account(tmp_path):
    return Account.create(tmp_path / "account", CAP, None)


@pytest.mark.parametrize(
    ("epsilon", "delta", "order", "size", "noises"),
    [
        (8, 1e-5, 4, 4.91214, (1.3545, 0.6688)),
        (3, 1e-5, 8, 1.78589, (2.6906, 0.9484)),
        (1, 1e-6, 22, 0.53583, (7.4569, 1.6618)),
    ],
)
def test_the_designs_vectors(epsilon, delta, order, size, noises):
    room = Cap(epsilon, delta).room
    assert room.order == order and room.size == pytest.approx(size, abs=5e-6)
    for (rate, steps), expected in zip([(0.25, 40), (0.01, 1000)], noises, strict=True):
        assert room.holds([PoissonGaussian(rate, expected + 1e-4, steps)])
        assert not room.holds([PoissonGaussian(rate, expected - 1e-4, steps)])
        noise = least_noise(None, delta, lambda tried, q=rate, n=steps: [PoissonGaussian(q, tried, n)], room)
        assert expected - 1e-4 <= noise <= expected * 1.0011
    assert dp.rdp.compute_epsilon([order], [room.size], delta)[0] == pytest.approx(epsilon)


def test_gaussian_charges_agree_with_dp_accounting():
    random = np.random.default_rng(0)
    for _ in range(40):
        order, noise = int(random.integers(2, 257)), float(np.exp(random.uniform(-0.5, 3)))
        sampled = PoissonGaussian(float(10 ** random.uniform(-3, 0)), noise, int(random.integers(1, 2000)))
        for event in (sampled, Gaussian(noise)):
            assert Room(order, 1).cost([event]) == pytest.approx(google_cost(event, order), rel=1e-6)


@pytest.mark.parametrize(("order", "epsilon"), [*itertools.product([2, 4, 22, 256], [0.02, 0.16, 1.0])])
def test_a_count_costs_at_least_its_enumerated_divergence(order, epsilon):
    values = np.arange(-4000, 4001)
    first, second = (-epsilon * abs(values - true) - logsumexp(-epsilon * abs(values - true)) for true in (0, 1))
    true, charged = divergence(first, second, order), Room(order, 1).cost([], epsilon)
    assert true <= charged <= 1.7 * true


@pytest.mark.parametrize(("order", "epsilon"), [*itertools.product([2, 4, 22], [0.1, 1.0, 4.0])])
def test_an_exponential_draw_costs_at_least_its_enumerated_divergence(order, epsilon):
    def chances(gap, vote):
        return np.log(softmax(epsilon * np.array([vote, gap])))

    gaps = np.linspace(-8, 8, 161) / epsilon
    true = max(divergence(chances(gap, 0), chances(gap, 1), order) for gap in gaps)
    assert true <= Room(order, 1).cost([Exponential(epsilon)]) * (1 + 1e-9) <= 2 * true
    assert Room(order, 1).cost([Exponential(Room(order, epsilon).exponential_epsilon)]) == pytest.approx(epsilon)


@pytest.mark.parametrize(("order", "test_noise"), [*itertools.product([2, 4, 8], [2.0, 10.0])])
def test_a_selective_step_costs_at_least_its_integrated_divergence(order, test_noise):
    """The unit makes acceptance as much likelier as it can, and the rest of the batch shows whether that matters."""
    rate, noise, bias_noise, threshold = 0.1, 1.5, 4.0, 3.0
    shift, low, high = (
        math.hypot(1 / noise, 1 / bias_noise),
        *stats.norm.sf((threshold + np.array([2, 1])) / test_noise),
    )
    joint = np.array([[1 - rate, rate * high / low], [1 - rate, rate]])  # the rest's two kinds, by absent or present
    joint /= joint.sum()

    def moment(power):
        def ratio(x, kind):
            return (joint[kind, 0] + joint[kind, 1] * math.exp(shift * x - shift**2 / 2)) / 0.5

        parts = (integrate.quad(lambda x, k=k: 0.5 * stats.norm.pdf(x) * ratio(x, k) ** power, -20, 30) for k in (0, 1))
        return math.log(sum(value for value, _ in parts)) / (order - 1)

    charged = Room(order, 1).cost([SelectiveGaussian(rate, noise, bias_noise, threshold, test_noise, 1)])
    assert Room(order, 1).cost([PoissonGaussian(rate, noise, 1)]) < max(moment(order), moment(1 - order)) <= charged


def test_equal_shares_fill_an_account_exactly(account):
    for number in range(10):
        account.reserve(Entry(str(number), 0.1, None, {}))
    assert 10 * CAP.part(0.1).size < CAP.room.size and Account(account.folder).used == pytest.approx(1)
    with pytest.raises(PlanError, match=r"does not fit.*Nothing was spent"):
        account.reserve(Entry("more", 1e-6, None, {}))


@pytest.mark.parametrize("share", [0.01, 0.3, 1.0])
def test_the_epsilon_that_is_shown_for_a_share_fits_in_it(share):
    assert 0.9 * share < CAP.share_for_epsilon(CAP.epsilon_for_share(share)) <= share


def test_a_job_is_charged_within_its_reservation_and_gives_back_the_rest(account, tmp_path):
    account.reserve(Entry("job", 0.1, Count(100, "laplace", 0.2), {}))
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.link_account(Book(str(account.folder), "job", "run"))
    with pytest.raises(PlanError, match="would pass the job's reservation"):
        for _ in range(100):
            Ledger(tmp_path / "ledger.json", resume=True).charge(STEP)  # whoever opens it
    [event] = Ledger(tmp_path / "ledger.json", resume=True).events
    spent = google_cost(event, 4) + 4 * 0.2**2 / 2
    assert spent <= 0.1 * CAP.room.size < spent + google_cost(STEP, 4)
    assert Account(account.folder).used == 0.1
    account.close("job")
    assert account.used == pytest.approx(spent / CAP.room.size)
    with pytest.raises(PlanError, match="finished or was refunded"):
        Ledger(tmp_path / "ledger.json", resume=True).charge(Gaussian(1e6))


def test_a_ledger_and_its_book_each_catch_up_with_the_other(account, tmp_path):
    account.reserve(Entry("job", 0.5, None, {}))
    older, book = (account.folder / "account.json").read_bytes(), Book(str(account.folder), "job", "run")
    first, copy = (Ledger(tmp_path / f"{name}.json") for name in ("first", "copy"))
    for ledger in (first, copy):
        ledger.link_account(book)
    first.charge(STEP)
    with pytest.raises(PlanError, match="A copy of this run"):
        copy.charge(STEP)
    copy.link_account(book)
    assert copy.events == (STEP,)
    (account.folder / "account.json").write_bytes(older)
    first.link_account(book)
    assert book.events() == (STEP,)


def _reserve_many(folder, name):
    for number in range(12):
        try:
            Account(folder).reserve(Entry(f"{name}-{number}", 0.02, None, {}))
        except PlanError as error:
            assert "does not fit" in str(error)


def test_no_reservation_is_lost_between_processes(account):
    jobs = [
        multiprocessing.get_context("fork").Process(target=_reserve_many, args=(account.folder, n)) for n in range(8)
    ]
    for action in ("start", "join"):
        for job in jobs:
            getattr(job, action)()
    assert [job.exitcode for job in jobs] == [0] * 8 and len(Account(account.folder).entries) == 50


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace("8.0", "9.0"),
        lambda text: json.dumps(json.loads(text) | {"entries": []}),
        lambda text: json.dumps(json.loads(text) | {"format_version": 3}),
    ],
)
def test_a_damaged_account_is_refused_and_left_as_it_is(account, damage):
    account.reserve(Entry("job", 0.5, None, {}))
    file = account.folder / "account.json"
    file.write_text(damaged := damage(file.read_text()))
    for attempt in (lambda: Account(account.folder), lambda: account.reserve(Entry("next", 0.1, None, {}))):
        with pytest.raises(PlanError, match=r"damaged.*Restore"):
            attempt()
    with pytest.raises(PlanError, match="never changed or reset"):
        Account.create(account.folder, CAP, None)
    assert file.read_text() == damaged


def test_the_stored_standing_follows_each_change_and_is_dropped_once_it_is_stale(account):
    account.reserve(Entry("job", 0.5, Count(90, "laplace", 0.1), {}))
    account.record("job", "run", [], [STEP])
    file = account.folder / "account.json"
    stale = json.loads(file.read_text())["standing"]
    assert Account(account.folder).standing.next_share == 0.5
    account.close("job")
    expected = Standing.of(CAP, account.entries)
    assert Account(account.folder).standing == expected and 0 < expected.spent[0] <= expected.used < 0.5
    stored = json.loads(file.read_text()) | {"standing": stale}  # as an earlier dpclip would leave it
    del stored["checksum"]
    file.write_text(json.dumps(stored | {"checksum": checksum(stored)}))
    assert Account(account.folder).standing == expected


def test_an_account_is_closed_to_other_users(account):
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in (account.folder, *account.folder.iterdir()))


def _as_user(user, action):
    def main():
        os.setgroups([60000])
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        action()

    job = multiprocessing.get_context("fork").Process(target=main)
    job.start()
    job.join()
    return job.exitcode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
@pytest.mark.parametrize("is_handed_over", [False, True])
def test_two_owners_in_one_group_take_turns(is_handed_over):
    with tempfile.TemporaryDirectory() as place:  # others may not enter `tmp_path`
        os.chown(place, -1, 60000)
        Path(place).chmod(0o770 if is_handed_over else 0o2770)
        folder = Path(place, "account")
        assert _as_user(60001, lambda: Account.create(folder, CAP, None)) == 0
        for path in (folder, *folder.iterdir()) if is_handed_over else ():  # chgrp -R
            os.chown(path, -1, 60000)
        for user in (60002, 60001, 60003):
            assert _as_user(user, lambda: Account(folder).reserve(Entry(str(os.getuid()), 0.1, None, {}))) == 0
        assert len(Account(folder).entries) == 3


def test_an_account_is_open_to_its_group_whatever_the_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        folder = Account.create(tmp_path / "account", CAP, None).folder
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o2770, 0o660, 0o660]


@pytest.mark.parametrize("linked", [["account.json"], ["account.json", "lock"], []])
def test_links_lead_to_one_account_and_one_lock(account, tmp_path, linked):
    other = tmp_path / "other"
    other.mkdir() if linked else other.symlink_to(account.folder)
    for name in linked:
        (other / name).symlink_to(account.folder / name)
    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=_reserve_many, args=([account.folder, other][n % 2], n)) for n in range(6)]
    for action in ("start", "join"):
        for job in jobs:
            getattr(job, action)()
    assert [job.exitcode for job in jobs] == [0] * 6
    assert Account(other).entries == Account(account.folder).entries and len(Account(other).entries) == 50


@pytest.mark.parametrize(("copy", "message"), [(os.link, "hard link"), (shutil.copy, "is a copy of the account")])
def test_a_second_file_of_an_account_cannot_spend_until_the_first_is_gone(account, tmp_path, copy, message):
    other = shutil.copytree(account.folder, tmp_path / "other", copy_function=copy)
    with pytest.raises(PlanError, match=message):
        Account(other).reserve(Entry("job", 0.9, None, {}))
    shutil.rmtree(account.folder)
    Account(other).reserve(Entry("job", 0.9, None, {}))
    assert Account(other).used == 0.9


def test_a_linked_ledger_is_charged_where_it_lies(tmp_path):
    Ledger(tmp_path / "ledger.json")
    (tmp_path / "link.json").symlink_to("ledger.json")
    Ledger(tmp_path / "link.json", resume=True).charge(STEP)
    assert Ledger(tmp_path / "ledger.json", resume=True).events == (STEP,)


def test_a_job_must_fit_both_orders_and_each_order_has_its_own_sum(account):
    assert CAP.room.orders == [2, 4] and CAP.room.costs([Gaussian(1.0)]) == pytest.approx([2, 2])
    high = Cap(8.0, 1e-12)
    order, size = high.room.order, high.room.size
    assert order == 8 and Room(order, size).holds([Exponential(4.0)]) and not high.room.holds([Exponential(4.0)])
    assert high.room.cost([Exponential(high.room.exponential_epsilon)]) == pytest.approx(size)
    sampled = PoissonGaussian(0.01, 1.0, 100)
    account = Account.create(account.folder.with_name("high"), high, None)
    for name, event, share in (("draw", Exponential(1.5), 0.6), ("steps", sampled, 0.1)):
        account.reserve(Entry(name, share, None, {}))
        account.record(name, "run", (), [event])
        account.close(name)
    at_2 = (2 * 1.5**2 / 8 + google_cost(sampled, 2)) / (2 * size / order)
    assert account.used == pytest.approx(at_2) and at_2 > (1.5 + google_cost(sampled, order)) / size


@pytest.mark.parametrize("caps_order_2", [True, False])
def test_order_2_bounds_a_membership_test(caps_order_2):
    [bound] = best_true_positive_rates(total([run(("own", Cap(8.0, 1e-5, caps_order_2)), 100.0)]), [0.01])
    assert bound == pytest.approx(0.335, abs=5e-4) if caps_order_2 else bound > 0.993
    present, absent = np.log([bound, 1 - bound]), np.log([0.01, 0.99])
    assert not caps_order_2 or logsumexp(2 * present - absent) == pytest.approx(CAP.room.size / 2)


def run(account=None, noise=4.0, disjoint=False, held_out=()):
    return Run(True, None, disjoint, 1e-5, (Gaussian(noise),), Count(100, "laplace", 0.1), held_out, account)


def test_a_cap_counts_once_and_composes_with_what_it_did_not_pay_for():
    own, other = ("own", CAP), ("other", CAP)
    assert total([run(own)] * 1).epsilon == total([run(own), run(own), run(own)]).epsilon == 8
    for runs in ([run(), run(own)], [run(own), run()], [run(own), run(), run(own)]):
        assert total(runs).epsilon == pytest.approx(8 + google_cost(Gaussian(4.0), 4) + 0.1, abs=0.002)
    assert total([run(other), run(own)]).epsilon == pytest.approx(8 + CAP.room.size, abs=0.002)
    assert total([run(), run(own, disjoint=True)]).epsilon == 8
    assert overdrawn([run(own, 0.8), run(own, 0.8)]) and not overdrawn([run(own, 0.8), run(other, 0.8)])


def test_the_membership_bound_of_a_cap_holds_for_a_gaussian_that_fills_it():
    rates, shift = [1e-4, 1e-3, 0.01], math.sqrt(2 * CAP.room.size / CAP.room.order)
    bounds = best_true_positive_rates(total([run(("own", CAP), 100.0)]), rates)
    assert (stats.norm.cdf(stats.norm.ppf(rates) + shift) <= bounds).all() and bounds[1] < 0.25


def test_held_out_scores_stand_beside_their_run_and_after_its_ancestors():
    def epsilon(*runs):
        return total(runs).epsilon

    weak, strong = (Gaussian(5.0),), (Gaussian(1.0),)
    assert epsilon(run(held_out=weak)) == epsilon(run())
    assert epsilon(run(held_out=strong)) == pytest.approx(epsilon(run(noise=1.0)) - 0.1)
    for runs in ([run(), run(held_out=strong)], [run(held_out=strong), run()]):
        assert epsilon(*runs) == pytest.approx(epsilon(run(), run(noise=1.0)) - 0.1, abs=0.01)
    assert epsilon(run(held_out=strong), run(disjoint=True)) == epsilon(run(held_out=strong))
    many = total([run(held_out=weak) for _ in range(4)])
    assert len(many.exposures) == 8 and many.epsilon > epsilon(*(run() for _ in range(4)))
