import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.privacy import tree
from fedbeam.core.privacy.tree import level_bound, squared_sensitivity


def squares(turns, rounds):
    """Adds up, node by node, the square of the turns in it. Rounds count from 0."""
    nodes = collections.Counter((h, turn >> h) for turn in turns for h in range(12))
    return sum(count**2 for (h, index), count in nodes.items() if (index + 1) << h <= rounds)


def schedules(start, rounds, most, separation):
    yield ()
    for turn in range(start, rounds if most else 0):
        for rest in schedules(turn + separation + 1, rounds, most - 1, separation):
            yield (turn, *rest)


@pytest.mark.parametrize(
    ("participations", "separation", "rounds", "expected"),
    [(1, 7, 8, 4), (3, 3, 9, 11), (3, 2, 7, 9), (8, 2, 24, 88), (6, 313, 2000, 79)],
)
def test_published_sensitivities(participations, separation, rounds, expected):
    """From TensorFlow Privacy's tree aggregation tests; the last is Gboard's Spanish model."""
    assert squared_sensitivity(rounds, participations, separation) == expected


@pytest.mark.parametrize(
    ("separation", "longest"), [(0, 10), (1, 16), (2, 20), (3, 22), (4, 26), (6, 34), (10, 44)]
)
@pytest.mark.parametrize("most", [1, 2, 3, 100])
def test_it_is_the_worst_of_all_schedules(separation, longest, most):
    for rounds in range(longest + 1):
        worst = max(squares(turns, rounds) for turns in schedules(0, rounds, most, separation))
        assert squared_sensitivity(rounds, most, separation) == worst


@given(st.integers(1, 40), st.integers(33, 60), st.integers(0, 40))
def test_the_bound_for_many_participations_is_sound_and_close(separation, turns, extra):
    rounds = turns * (separation + 1) + extra
    bound = squared_sensitivity(rounds, turns, separation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "EXACT_UP_TO", 100)
        exact = squared_sensitivity(rounds, turns, separation)
    assert exact <= bound == level_bound(rounds, turns, separation) <= 1.15 * exact


def test_it_never_falls_from_one_round_to_the_next():
    values = [squared_sensitivity(rounds, 40, 20) for rounds in range(1200)]
    assert values == sorted(values)
