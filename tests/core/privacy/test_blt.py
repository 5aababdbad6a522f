import itertools
import json

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from fedbeam.core.contracts.privacy_choices import Blt, PrivacyChoices
from fedbeam.core.privacy import blt
from tests.core.privacy.test_ledger import FIXED, accounts, ledger

# The parameters that Google's federated-compute tests its accounting with.
GBOARD = Blt(
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)


def matrix(parameters, rounds):
    return np.tril(scipy.linalg.toeplitz(blt.first_column(parameters, rounds)))


def test_the_columns_and_rho_are_the_published_ones():
    assert_allclose(blt.first_column(GBOARD, 4), [1, 0.49964493, 0.37974627, 0.31271353], 1e-7)
    inverse = blt.inverse_first_column(GBOARD, 300)
    assert_allclose(inverse[:4], [1, -0.49964493, -0.13010121, -0.05797082], 1e-6)
    assert_allclose(inverse, np.linalg.inv(matrix(GBOARD, 300))[:, 0], atol=1e-9)
    assert blt.squared_sensitivity(GBOARD, 100, 2, 50) / 2 == pytest.approx(3.17226586)


@pytest.mark.parametrize(("most", "gap"), [(3, 3), (1, 1), (4, 1), (9, 5), (2, 20)])
def test_the_sensitivity_is_that_of_the_worst_schedule(most, gap):
    for rounds in range(1, 14):
        strategy = matrix(GBOARD, rounds)
        worst = max(
            np.sum(strategy[:, turns].sum(1) ** 2)
            for count in range(1, min(most, 4) + 1)
            for turns in itertools.combinations(range(rounds), count)
            if (np.diff(turns) >= gap).all()
        )
        assert blt.squared_sensitivity(GBOARD, rounds, most, gap) == pytest.approx(worst)


@pytest.mark.parametrize(
    ("rounds", "gap", "most", "expected"), [(1280, 300, 4, 3.4583), (2350, 447, 5, 3.9303)]
)
def test_gboards_published_epsilons(rounds, gap, most, expected):
    fleet = {"min_separation": gap - 1, "max_participations": most}
    keys = {"mechanism": "blt", "noise_multiplier": 7.379, "delta": 1e-10}
    spent = ledger(FIXED, fleet, choices=PrivacyChoices(blt=GBOARD), **keys)
    assert spent.epsilon(rounds) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("rounds", "gap", "most", "best_known"),
    [
        (60, 21, 2, 3.71),
        (1000, 100, 10, 14.95),
        (2000, 314, 6, 10.85),
        (2052, 342, 6, 10.75),
        (2000, 2000, 1, 3.50),
        (100, 1, 100, 100),
    ],
)
def test_the_fit_is_as_good_as_the_best_known(rounds, gap, most, best_known):
    fitted = blt.fit(rounds, most, gap)
    assert sum(fitted.scales) <= 1 and all(0 < decay <= 1 for decay in fitted.decays)
    assert blt.noise_variances(fitted, rounds, most, gap)[-1] ** 0.5 < best_known * 1.01
    assert bool(fitted.decays) == (most < rounds)


def test_replayed_cohorts_give_their_own_limits(tmp_path):
    (path := tmp_path / "cohorts.json").write_text(json.dumps([["a"], ["b"], ["c"], ["a"], ["c"]]))
    replayed = accounts({"cohorts": path, "rounds": 5}, mechanism="blt")
    limits = {"min_separation": 1, "max_participations": 2}
    limited = accounts({"rounds": 5}, limits, mechanism="blt")
    assert replayed.choices.blt == limited.choices.blt
    assert replayed.ledger.epsilon(5) == limited.ledger.epsilon(5)
