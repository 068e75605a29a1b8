"""The card: its figures, its metadata, its snippet, and users' text in it."""

import math
import random
import re

import dp_accounting as dp
import numpy as np
import pytest
import releases
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image
from releases import card_of, record_of
from scipy.stats import norm

from dpclip import DPConfig, UserError
from dpclip.privacy.composition import Run, total
from dpclip.privacy.events import Gaussian, PoissonGaussian
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release import record
from dpclip.release.card import write_card
from dpclip.release.verify import card_faults
from dpclip.training.result import TrainResult

release = releases.release  # a fixture

RATES = np.geomspace(1e-4, 1, 30)


def bounds_for(*events, delta=1e-5):
    return np.array(best_true_positive_rates(total([Run(True, None, False, delta, events)]), RATES))


@pytest.mark.parametrize("noise", [0.3, 1.0, 20.0])
def test_the_curve_lies_just_above_the_exact_gaussian_one(noise):
    exact = norm.sf(norm.isf(RATES) - 1 / noise)
    bounds = bounds_for(PoissonGaussian(1.0, 2 * noise, 2), Gaussian(math.sqrt(2) * noise))
    assert (exact <= bounds).all() and (bounds <= 1.05 * exact).all()


def test_the_curve_lies_just_above_that_of_an_independent_accountant():
    distribution = dp.pld.privacy_loss_distribution.from_gaussian_mechanism(
        1.2, sampling_prob=0.1, pessimistic_estimate=False, use_connect_dots=False, value_discretization_interval=2e-4
    ).self_compose(20)
    thresholds = np.linspace(-3, 6, 900)
    profile = distribution._pmf_remove.get_delta_for_epsilon(thresholds)
    lower = (profile + np.exp(thresholds) * RATES[:, None]).min(axis=1).clip(max=1)
    bounds = bounds_for(PoissonGaussian(0.1, 1.2, 20))
    assert (lower <= bounds).all() and (bounds <= 1.03 * lower).all()


def test_where_prv_is_not_trusted_the_curve_is_that_of_the_stated_point():
    guarantee = total([Run(True, None, False, 1e-14, (Gaussian(4.0),))])
    assert guarantee.worst.spent.accountant == "rdp"
    odds = math.exp(guarantee.epsilon)
    assert best_true_positive_rates(guarantee, [0.01, 0.5]) == pytest.approx([0.01 * odds, 1 - 0.5 / odds])
    assert (bounds_for(Gaussian(0.01)) == 1).all()


def test_the_card_says_what_a_privacy_officer_asks(release):
    stated, card = record_of(release), ModelCard(card_of(release))
    assert card.text.strip().startswith(f"**This model is (ε = {stated['epsilon']}, δ = 1e-05)-differentially private")
    bounds = best_true_positive_rates(record.guarantee_of([stated]), [0.01, 0.001])
    for label, bound in zip(["1%", r"0\.1%"], bounds, strict=True):
        [shown] = re.findall(rf"^\| {label} \| ([\d.]+)% \|$", card.text, re.MULTILINE)
        assert bound <= float(shown) / 100 < bound + 1e-4
    for phrase in ("one image with all of its captions", "Who is trusted", "Poisson", "| Sensitivity (L2 norm) | 0.2"):
        assert phrase in card.text
    for phrase in ("PRV", "opacus 1.", "own training data", "several settings", "different keys", "Floating-point"):
        assert phrase in card.text
    assert "by its exact bytes" in card.text and "The unit is the key as spelled" in card.text
    [picture] = re.findall(r"!\[.+\]\((.+)\)", card.text)
    assert Image.open(release / picture).format == "PNG" and picture in stated["files"]
    assert card.data.tags == ["dpclip", "differential-privacy"]
    assert (card.data.base_model, card.data.license, card.data.eval_results) == (None, None, None)


def test_a_licence_must_be_an_id():
    with pytest.raises(UserError, match="--license"):
        DPConfig(license="mit\nbase_model: x")


def card_for(folder, stated, **fields):
    runs = [record.runs_of(stated)[0] | fields] * 2
    changed = stated | record.statement(runs)
    write_card(folder, changed, {}, "dual", lower_case=False, has_bias=False, adapter_lacks_base=False)
    assert not list(card_faults(card_of(folder).encode(), changed))
    return ModelCard(card_of(folder))


def test_a_column_name_stays_text(release):
    def outline(card):
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens], card.data.to_dict()

    stated, chance = record_of(release), random.Random(0)
    plain = card_for(release, stated, unit_column="patient_id")
    assert "all rows that share one value of `patient_id`" in plain.text and "several images" not in plain.text
    assert "the key as spelled" in plain.text and "else by its path" in card_for(release, stated, image_key="path").text
    pieces = ["<script>", "`", "|", "\n\n---\n", "license: mit", "**", "[a](b)", "ε = 0.1", "{{ 7 }}", "\\", "\ud800"]
    for name in [*pieces, *("".join(chance.choices([*pieces, " ", "# "], k=5)) for _ in range(15))]:
        assert outline(card_for(release, stated, unit_column=name)) == outline(plain), name


def test_a_method_with_other_fields_and_events_is_shown_in_full(release):
    stated = record_of(release)
    events = [Gaussian(9.0).to_json(), *stated["events"]]
    text = card_for(release, stated, method="novel", groups=None, negatives="sketch", events=events).text
    assert "| Mechanism | `novel` |" in text and "| Negatives | `sketch` |" in text and "Groups" not in text
    assert text.count("**Another release**. Gaussian noise on all units, once: noise multiplier 9.0.") == 2
    text = card_for(release, stated, method="novel", mechanism="Each sign gets noise.").text
    assert "| Mechanism | `novel`: Each sign gets noise. |" in text and text.count("Each sign") == 1
    tracked = TrainResult(release, {"events": events}, None, None, False).public_values()
    assert (tracked["event_1/noise_multiplier"], tracked["event_2/noise_multiplier"]) == (9.0, 1.0)
