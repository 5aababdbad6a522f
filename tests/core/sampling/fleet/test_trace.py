import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeam.core.errors import InputError
from tests.core.sampling.harness import cohorts, play, scheduler

IDS = ["7", "007"]


@pytest.fixture
def traced(tmp_path):
    def build(text, name="devices.csv", clients=2, **fleet):
        (tmp_path / name).write_bytes(text.encode())
        ids = IDS if clients == 2 else None
        return scheduler(clients, ids=ids, fleet={"trace": tmp_path / name, **fleet})

    return build


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "client_id,model,examples_per_second\n007,x,2.5\n8,y,1\n7,z,5\n"),
        ("a.csv", "Devices\r\n\r\nClient ID;Examples per second\r\n007;2,5\r\n7;5\r\n\r\n"),
        (
            "a.jsonl",
            '{"client_id": "007", "examples_per_second": 2.5}\n'
            '{"client_id": "7", "examples_per_second": 5}\n',
        ),
    ],
)
def test_rows_go_to_their_clients_and_keys_fill_in_the_rest(traced, name, text):
    (round,) = play(traced(text, name, upload_mbps={"median": 4}), 1)
    assert round.clients["simulated_seconds"] == {0: 2 + 1, 1: 4 + 1}


def test_whole_number_ids_in_parquet_match_their_text(tmp_path):
    pq.write_table(pa.table({"client_id": [1, 0], "dropout": [0, 1]}), tmp_path / "a.parquet")
    assert cohorts(play(scheduler(2, fleet={"trace": tmp_path / "a.parquet"}), 2)) == [[1], [1]]


def test_without_ids_each_client_draws_a_whole_row(traced):
    (round,) = play(traced("download_mbps,upload_mbps\n8,4\n1,1\n", clients=1000), 1)
    seconds, counts = np.unique([*round.clients["simulated_seconds"].values()], return_counts=True)
    assert seconds.tolist() == [1 + 1, 8 + 4]
    assert counts.min() > 430


def test_the_server_waits_until_windows_overlap_enough(traced):
    built = traced(
        "client_id,start_hour,hours\n7,22,5\n007,2,6\n", pause_seconds=3600, min_reports=2
    )
    played = play(built, 2)
    assert cohorts(played) == [[0, 1], [0, 1]]
    assert [round.row["simulated_seconds"] / 3600 for round in played] == [2, 26]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client_id,dropout\n7,0\n", "no row for client '007'"),
        ("client_id,dropout\n7,0\n7,1\n", "more than one row for client '7'"),
        ("model,dropout\na,0\nb,5\n", "device 2 has dropout 5, which must be from 0 to 1"),
        ("model,upload_mbps\na,0\n", "device 1 has upload_mbps 0"),
        ("model,upload_mbps\na,1\nb,\n", "device 2 has no upload_mbps"),
        ("model,upload_mbps\na,1\nb,fast\n", "upload_mbps must hold numbers.*fast"),
        ("model;upload_mbps\na;1.250\n", "can be read in two ways; set data.decimal"),
        ("dropout,upload_mbs\n0,1\n", "did you mean 'upload_mbps'"),
        ("model,speed\na,1\n", "none of the columns"),
        ("model,hours\na,1\n", "both start_hour and hours"),
        ("dropout,upload_mbps\n", "no rows"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(traced, text, message):
    with pytest.raises(InputError, match=f"devices.csv.*{message}"):
        traced(text)


def test_a_key_that_the_trace_overrides_is_refused(traced):
    with pytest.raises(InputError, match=r"fleet\.dropout has no effect"):
        traced("model,dropout\na,0\n", dropout=0.5)
