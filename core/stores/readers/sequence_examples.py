"""A tf.train.SequenceExample as an Example, so that one parser serves both."""

from google.protobuf.message import DecodeError


def as_example(record: bytes) -> tuple[bytes, dict[str, list[int]]]:
    """Returns a record as protobuf writes an Example, with a feature for each feature list.

    Such a feature has the values of all steps in a row. The second result gives, by its name, the
    number of values in each step. Raises ValueError with the cause if the record does not parse.
    """
    from fedbeam.protos.example_pb2 import Example, SequenceExample

    try:
        example = Example.FromString(record)
    except DecodeError as error:
        raise ValueError("is not a tf.train.Example") from error
    example.DiscardUnknownFields()
    try:
        sequence = SequenceExample.FromString(record)
    except DecodeError:  # Its second field is something else, which an Example's reader skips.
        return example.SerializeToString(), {}
    features, lengths = example.features.feature, {}
    for name, steps in sequence.feature_lists.feature_list.items():
        kinds = {step.WhichOneof("kind") for step in steps.feature} - {None}
        if len(kinds) > 1:
            raise ValueError(f"is a SequenceExample whose list {name!r} mixes types")
        column = f"feature_lists.{name}" if name in features else name
        for kind in kinds:
            values = [getattr(step, kind).value for step in steps.feature]
            getattr(features[column], kind).value.extend(v for step in values for v in step)
            lengths[column] = list(map(len, values))
    return example.SerializeToString(), lengths
