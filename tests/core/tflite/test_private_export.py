"""An export holds no client's data, and a private model's ranges come from public examples."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ai_edge_litert.interpreter import Interpreter

from fedbeam.core.errors import InputError
from fedbeam.core.models.features.encoder import Encoder, Feed
from fedbeam.core.models.features.fields import Field
from fedbeam.core.results.run import Run
from fedbeam.core.tflite.made_up import made_up_example
from fedbeam.pipelines import bench_tflite, cli, export, report, simulate
from tests import tiny

INT8 = {"metric": "tflite_max_error", "precision": "int8", "max": 1e9}
SEED = 2**127 + 12345


def private_task(folder, **sections):
    """One client holds 987,654. The public file has no label, and its values reach 0.01."""
    clients = tiny.population([3] * 8)
    clients["c003"][0][1, 2] = 987_654
    privacy = {"clip_norm": 0.01, "noise_multiplier": 1}
    task = tiny.write_task(folder, clients, privacy=privacy, **sections)
    rows = [[0.0, 0.01, 0.002], [0.01, 0.0, 0.01], [0.01, 0.0, 0.0], [0.0, 0.01, 0.0]]
    pq.write_table(pa.table({"x": rows}), folder / "public.parquet")
    pq.write_table(pa.table({"x": rows, "y": [0.0] * 4}), folder / "test.parquet")
    return task | {"seed": SEED}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    simulate(private_task(folder), folder / "run")
    return folder


def input_range(folder):
    tensors = Interpreter(str(folder / "model.tflite")).get_tensor_details()
    (scale,) = (each["quantization"][0] for each in tensors if each["name"] == "tfl.quantize")
    return 255 * scale


def test_other_data_with_the_same_weights_gives_the_same_files(folder, tmp_path, monkeypatch):
    tiny.write_table(tmp_path / "other.parquet", tiny.population([2, 9], 1))
    changes = {"data.files": tmp_path / "other.parquet", "seed": 1}
    other = simulate(Run(folder / "run").task, tmp_path / "run", changes)
    state = Run(folder / "run").state()
    monkeypatch.setattr(Run, "state", lambda *_: state)
    contents, losses = [], []
    for name, run in ("a", folder / "run"), ("b", other):
        out = tmp_path / name
        table = export(run, out, precision="all", public_files=folder / "public.parquet")
        losses.append(table["keras_loss"][0].as_py())
        contents.append({p.relative_to(out): p.read_bytes() for p in out.rglob("*.*")})
    assert len(contents[0]) == 16 and contents[0] == contents[1]
    assert losses[0] > 1000 * losses[1] > 0
    report(tmp_path / "a")
    assert "private examples, so not kept" in (tmp_path / "a" / "report.html").read_text()


def test_int8_takes_its_range_from_public_files(folder, tmp_path):
    flags = ["--precision", "int8", "--public-files", str(folder / "pub*.parquet")]
    assert cli.main(["export", str(folder / "run"), "--output", str(tmp_path), *flags]) == 0
    assert input_range(tmp_path) == pytest.approx(0.01)
    # The made-up example lies within that range, or the error would be near 0.3.
    assert bench_tflite(tmp_path, tmp_path)["max_error"][0].as_py() < 0.001


@pytest.mark.parametrize(
    ("precision", "name", "message"),
    [
        ("int8", None, "the model is private.* --public-files, or use float16"),
        ("all", None, "the model is private"),
        ("int8", "train.parquet", "train.parquet holds the clients' own examples"),
        ("int8", "absent.parquet", "--public-files: .*absent.parquet"),
        ("float32", "public.parquet", "--public-files has no effect"),
    ],
)
def test_an_export_without_public_examples_is_refused(folder, tmp_path, precision, name, message):
    with pytest.raises(InputError, match=message):
        export(
            folder / "run",
            tmp_path,
            precision=precision,
            public_files=[folder / name] if name else [],
        )
    assert not list(tmp_path.iterdir())


def test_the_test_set_is_public(tmp_path):
    task = private_task(tmp_path, evaluation={"files": str(tmp_path / "test.parquet")})
    run = simulate(task | {"thresholds": [INT8]}, tmp_path / "run")
    assert input_range(tmp_path / "run/device/int8") == pytest.approx(0.01)
    (row,) = run.table("device/int8/export").to_pylist()
    assert (row["examples"], row["max_error"]) == (4, run.record["thresholds"][0]["value"])


def test_a_threshold_needs_public_files_before_the_first_round(tmp_path):
    task = private_task(tmp_path, evaluation={"held_out_clients": 0.25})
    with pytest.raises(InputError, match="in the threshold's public_files"):
        simulate(task | {"thresholds": [INT8]}, tmp_path / "run")
    assert not (tmp_path / "run" / "rounds").exists()
    threshold = INT8 | {"public_files": str(tmp_path / "public.parquet")}
    run = simulate(task | {"thresholds": [threshold]}, tmp_path / "run")
    assert input_range(tmp_path / "run/device/int8") == pytest.approx(0.01)
    assert run.record["thresholds"][0]["met"]


def test_int8_weights_alone_need_no_public_examples(tmp_path):
    layers = [keras.layers.Reshape((3, 1)), keras.layers.GRU(1)]
    task = private_task(tmp_path, model={"keras": keras.Sequential([keras.Input((3,)), *layers])})
    assert simulate(task | {"thresholds": [INT8]}, tmp_path / "run").record["thresholds"][0]["met"]


def test_a_made_up_example_is_valid_for_each_kind_of_column():
    fields = [
        Field("words", "words", 50, vocabulary=["a", "b", "c"], first_id=2),
        Field("hashed", "index", 50, buckets=2, first_id=1),
        Field("category", "one_hot", 4),
        Field("id", bounds=[0, 0], whole=True),
        Field("number", width=5),
    ]
    feeds = [Feed(field.column, (field.width,), "float32", [field]) for field in fields]
    feeds.append(Feed("text", (), "object", [Field("text", "text")]))
    example = made_up_example(Encoder(feeds, None), {"number": -0.5})
    assert np.unique(example["words"]).tolist() == [2, 3, 4]
    assert np.unique(example["hashed"]).tolist() == [1, 2]
    assert sorted(example["category"][0]) == [0, 0, 0, 1]
    assert example["id"].tolist() == [[0]]
    assert ((example["number"] > -0.5) & (example["number"] < 0)).all()
    assert example["text"].tolist() == [b"text"]
