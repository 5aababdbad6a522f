import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fedbeam.core.contracts.round_state import Progress, RoundState
from fedbeam.core.errors import InputError
from fedbeam.core.results.round_checkpoints import read_checkpoint, write_checkpoint

DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
SHAPES = hnp.array_shapes(min_dims=0, min_side=0)
TENSORS = st.sampled_from(DTYPES).flatmap(
    lambda name: hnp.arrays(name, SHAPES, elements={"allow_nan": False})
) | hnp.arrays(object, SHAPES, elements=st.binary())


@given(st.dictionaries(st.text(st.characters(codec="utf-8")), TENSORS, max_size=6))
def test_any_state_reads_back_exactly(tmp_path_factory, tensors):
    path = str(tmp_path_factory.mktemp("checkpoint") / "state.parquet")
    progress = Progress(True, 0.1, 2, "why")
    write_checkpoint(path, RoundState(3, tensors, {"clock": np.array(1.5)}, progress))
    state = read_checkpoint(path, 3)
    assert (state.progress, state.scheduler, list(state.server)) == (
        progress,
        {"clock": 1.5},
        list(tensors),
    )
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(state.server[name], tensor, strict=True)


def test_a_flipped_bit_is_noticed(tmp_path):
    path, values = tmp_path / "state.parquet", np.random.default_rng(0).random(1000)
    write_checkpoint(str(path), RoundState(1, {"w": values}, {}))
    content = bytearray(path.read_bytes())
    content[content.index(values[500].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot read the checkpoint"):
        read_checkpoint(str(path), 1)
