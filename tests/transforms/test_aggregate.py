import pickle

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from fedbeam.transforms.aggregate import AggregateUploads
from tests.core.aggregation.configs import config, spec

SUM = [config("federated_sum", [spec("x", shape=[8])], [spec("sum", shape=[8])])]


def aggregate(folder, uploads, configs=SUM, **arguments):
    def keep(value, name):
        (folder / name).write_bytes(pickle.dumps(value))

    with beam.Pipeline(FnApiRunner()) as pipeline:
        result, rejected = pipeline | beam.Create(uploads) | AggregateUploads(configs, **arguments)
        result | "Result" >> beam.Map(keep, "result")
        rejected | beam.combiners.ToList() | "Rejected" >> beam.Map(keep, "rejected")
    return [pickle.loads((folder / name).read_bytes()) for name in ("result", "rejected")]


def test_the_order_of_uploads_does_not_change_a_bit(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 5, (200, 8)).astype(np.float32)
    uploads = [(f"c{i}", {"x": row}) for i, row in enumerate(values)]
    forward, _ = aggregate(tmp_path, uploads, shards=4)
    backward, rejected = aggregate(tmp_path, [("bad", {}), *uploads[::-1]], shards=4)
    assert forward["sum"].tobytes() == backward["sum"].tobytes()
    np.testing.assert_allclose(forward["sum"], values.sum(0, np.float64), rtol=1e-5)
    assert rejected == [("bad", "the upload has no tensor 'x'")]


def test_no_upload_still_gives_a_result(tmp_path):
    assert aggregate(tmp_path, [])[0]["sum"].tolist() == [0] * 8


def test_a_repeated_id_is_an_error(tmp_path):
    with pytest.raises(Exception, match="'a' has more than one upload"):
        aggregate(tmp_path, [("a", {"x": np.ones(8, np.float32)})] * 2)
