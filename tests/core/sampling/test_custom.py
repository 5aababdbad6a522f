import numpy as np
import pytest

from fedbeam.core.errors import InputError
from tests.core.sampling.harness import cohorts, play, scheduler


def largest(candidates):
    return np.argsort(-candidates.example_counts)[: candidates.size]


@pytest.mark.parametrize("sampler", [largest, "tests.core.sampling.test_custom:largest"])
def test_a_sampler_chooses_among_those_who_may_be_selected(sampler):
    training = {"sampler": sampler, "clients_per_round": 2}
    built = scheduler(
        [9, 1, 5, 7, 3, 2], range(1, 6), training=training, fleet={"min_separation": 1}
    )
    assert cohorts(play(built, 3)) == [[2, 3], [4, 5], [2, 3]]


def test_each_token_is_handed_back_after_its_delay():
    seen = []

    def first_two(candidates):
        facts = zip(candidates.retry_tokens, candidates.participations, strict=True)
        seen.append((candidates.time, dict(zip(candidates.ids, facts, strict=True))))
        return [0, 1]

    fleet = {"pause_seconds": 10, "retry": {"after_success_seconds": 15}}
    built = scheduler(3, ids=list("abc"), training={"sampler": first_two}, fleet=fleet)
    played = play(built, 3, failing=[1])
    assert played[0].clients["retry_token"] == {0: "1:reported", 1: "1:failed"}
    assert seen == [
        (0, {"a": ("", 0), "b": ("", 0), "c": ("", 0)}),
        (10, {"b": ("1:failed", 0), "c": ("", 0)}),
        (20, {"a": ("1:reported", 1), "b": ("2:failed", 0)}),
    ]


def test_a_sampler_may_select_nobody():
    assert cohorts(play(scheduler(3, training={"sampler": lambda _: []}), 1)) == [[]]


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda _: [0, 2, 0], "returned 0 more than once"),
        (lambda _: [3], "returned 3; .* among the 3 candidates"),
        (lambda _: [-1], "returned -1"),
        (lambda _: None, "returned None"),
        (lambda _: [[0], [1, 2]], "distinct positions"),
        (lambda candidates: candidates.ids, "distinct positions"),
        (lambda candidates: candidates.example_counts > 0, "distinct positions"),
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_answer_is_one_error_that_names_the_round(sampler, message):
    with pytest.raises(InputError, match=f"(?s)training.sampler: in round 1, .*{message}"):
        play(scheduler(3, training={"sampler": sampler}), 1)
