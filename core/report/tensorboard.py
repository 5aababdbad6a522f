"""`rounds/` as an event file for TensorBoard."""

import datetime
import math
import struct

import google_crc32c
import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.report.views import RunView
from fedbeam.core.stores.readers import tfrecord
from fedbeam.protos.event_pb2 import Event

NAME = "events.out.tfevents.fedbeam"


def write_events(view: RunView, folder: str) -> None:
    """A scalar for each numeric column, with the round as its step. Replaces an earlier export."""
    numeric = (
        field.name
        for field in view.rounds.schema
        if pa.types.is_floating(field.type) or pa.types.is_integer(field.type)
    )
    columns = {name: view.values(name).tolist() for name in numeric if name != "round"}
    start = datetime.datetime.fromisoformat(view.record["started"]).timestamp()
    clock = start + np.nancumsum(view.values("seconds"))
    with files.writing(files.join(folder, NAME)) as draft, open(draft, "wb") as file:
        header = Event(wall_time=start, file_version="brain.Event:2")
        file.write(_record(header))
        for row, round in enumerate(view.values("round")):
            event = Event(wall_time=clock[row], step=int(round))
            for name, values in columns.items():
                if not math.isnan(values[row]):
                    event.summary.value.add(tag=name, simple_value=values[row])
            file.write(_record(event))


def _record(event: Event) -> bytes:
    """In TFRecord's framing: the length and then the content, each with its checksum."""
    content = event.SerializeToString()
    return b"".join(
        part + struct.pack("<I", tfrecord.mask(google_crc32c.value(part)))
        for part in (struct.pack("<Q", len(content)), content)
    )
