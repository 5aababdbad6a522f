import pytest

from fedbeam.core.errors import InputError
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from tests.core.sampling.harness import cohorts, play, scheduler


@pytest.fixture
def replay(tmp_path):
    def build(text, rounds=1, **sections):
        path = tmp_path / "cohorts.json"
        path.write_bytes(text.encode())
        training = {"cohorts": path, "rounds": rounds}
        return scheduler(4, [0, 1, 2], ["7", "007", "é", "held"], training=training, **sections)

    return build


def test_cohorts_are_replayed_by_id(replay):
    played = play(replay('\ufeff[["é", "7"], [], ["007"], [7], ["7"]]', rounds=4), 4)
    assert cohorts(played) == [[0, 2], [], [1], [0]]


def test_a_replayed_client_that_must_wait_is_not_eligible(replay):
    played = play(replay('[["7"], ["7", "é"], ["7"]]', 3, fleet={"min_separation": 1}), 3)
    assert cohorts(played) == [[0], [2], [0]]
    assert played[1].outcomes.result(0).error_status == FLRunnerResult.NOT_ELIGIBLE
    assert played[1].clients["retry_token"] == {0: "2:unavailable", 2: "2:reported"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[["7"], [], ["07"]]', "round 3 names client '07', which is not in the data"),
        ('[["7"], ["held"]]', "round 2 names client 'held', which is held out"),
        ('[["7"], ["é", 7, "7"]]', "round 2 names client '7' more than once"),
        ('[["7"]]', "cohorts for 1 rounds, but training.rounds is 2"),
        ('["7", "é"]', "round 1 is not a list"),
        ('{"1": ["7"]}', "must be a list of client-id lists"),
        ("[[7.0], [null]]", "round 1 has 7.0, which is not a client id"),
        ("[[], []]", "names no client"),
        ('[["\\ud800"], []]', "not valid text"),
        ('[["7"],', "not JSON.*line 1"),
        pytest.param("[" * 100_000, "not JSON", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(replay, text, message):
    with pytest.raises(InputError, match=f"cohorts.json.*{message}"):
        replay(text, rounds=2)
