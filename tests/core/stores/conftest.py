import pytest

from fedbeam.core.stores.readers import parquet_files
from fedbeam.core.stores.sharding import building, pieces, planning


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Call it, and a few kilobytes go the way of a large input: many pieces, batches and parts."""

    def shrink():
        monkeypatch.setattr(building, "SMALL_INPUT_BYTES", 0)
        monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
        monkeypatch.setattr(parquet_files, "_BATCH_BYTES", 1500)
        monkeypatch.setattr(planning, "ONE_PART_BYTES", 0)
        monkeypatch.setattr(planning, "PART_BYTES", 6000)

    return shrink
