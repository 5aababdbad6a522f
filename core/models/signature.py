"""What a Keras model takes and gives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder, Structure
from fedbeam.core.models.loading import symbolic_outputs


@dataclasses.dataclass(frozen=True)
class Slot:
    """An input or an output. The shape is one example's; None is what the model leaves open."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None


def _slots(tree: Any, leaves: Sequence[Slot], prefix: str) -> tuple[list[Slot], Structure]:
    """Names the leaves of a dict by their keys, and nests the arrays' names as `tree` is."""
    paths = [path for path, _ in keras.tree.flatten_with_path(tree)]
    slots = [
        dataclasses.replace(leaf, name=".".join(map(str, path)))
        if any(isinstance(step, str) for step in path)
        else leaf
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    return slots, keras.tree.pack_sequence_as(tree, [prefix + slot.name for slot in slots])


def input_slots(model: keras.Model) -> tuple[list[Slot], Structure] | None:
    """The inputs in their flat order, and their nesting. None for an unbuilt model."""
    if getattr(model, "inputs", None):
        tree = keras_api.functional_model(model).input
        leaves = [Slot(x.name, x.shape[1:], x.dtype) for x in keras.tree.flatten(tree)]
        if len(leaves) == 1 and not isinstance(tree, dict):
            return leaves, "x/" + leaves[0].name
        return _slots(tree, leaves, "x/")
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not model.built or not shapes:
        return None
    tree = keras.tree.map_shape_structure(keras.KerasTensor, keras.tree.lists_to_tuples(shapes))
    flat = keras.tree.flatten(tree)
    return _slots(tree, [Slot(f"input_{i}", x.shape[1:]) for i, x in enumerate(flat)], "x/")


def output_slots(model: keras.Model, encoder: Encoder) -> tuple[list[Slot], Structure]:
    """The outputs for the encoder's inputs, in their flat order, and their nesting."""
    return _name_outputs(model, symbolic_outputs(model, encoder))


def declared_outputs(model: keras.Model) -> list[str]:
    """The outputs' names, if the model tells them without being called."""
    if not getattr(model, "inputs", None):
        return []
    return [slot.name for slot in _name_outputs(model, keras_api.functional_model(model).output)[0]]


def _name_outputs(model: keras.Model, tree: Any) -> tuple[list[Slot], Structure]:
    flat = keras.tree.flatten(tree)
    names = getattr(model, "output_names", None) or []
    if len(set(names)) != len(flat):
        names = [f"output_{i}" for i in range(len(flat))]
    leaves = [Slot(name, y.shape[1:], y.dtype) for name, y in zip(names, flat, strict=True)]
    return _slots(tree, leaves, "y/")


def embedding_rows(model: keras.Model, encoder: Encoder) -> dict[str, np.ndarray]:
    """For each value of each input: the rows of the smallest Embedding that it indexes, or 0.

    The model is called on marked values, and each Embedding notes which of them reach it
    unchanged. So this holds for any model, however it slices and nests.
    """
    sizes = [sum(field.width for field in feed.fields) for feed in encoder.inputs]
    # Exact in float32, above any position, and spaced so that a shifted mark is no mark.
    marks = (1 << 22) + 3 * np.arange(sum(sizes))
    # An input of 8 or 16 bits has a single mark, which counts only where nothing else is seen.
    narrow = np.repeat([np.dtype(feed.dtype).itemsize <= 2 for feed in encoder.inputs], sizes)
    marks[narrow] = np.repeat(127 - np.arange(len(sizes)), sizes)[narrow]
    rows = np.zeros(len(marks), np.int64)
    cuts = np.cumsum(sizes)[:-1]
    layers = [x for x in keras_api.all_layers(model) if isinstance(x, keras.layers.Embedding)]

    def spy(layer: keras.layers.Embedding) -> Any:
        def call(ids: Any, *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("reverse"):
                distinct = np.unique(ids)
                seen = np.isin(marks, distinct) & (~narrow | (len(distinct) == 1))
                rows[seen & ((rows == 0) | (rows > layer.input_dim))] = layer.input_dim
            return type(layer).call(layer, tf.zeros_like(ids), *args, **kwargs)

        return call

    if layers:
        inputs = {
            feed.name: tf.constant(
                (part.astype(bytes) if feed.dtype == "object" else part).astype(feed.dtype),
                shape=(1, *feed.shape),
            )
            for feed, part in zip(encoder.inputs, np.split(marks, cuts), strict=True)
        }
        for layer in layers:
            layer.call = spy(layer)
        try:
            model(encoder.model_inputs(inputs))
        except Exception:  # Another layer refused a mark; what was seen until then holds.
            pass
        finally:
            for layer in layers:
                del layer.call
    return {f.name: part for f, part in zip(encoder.inputs, np.split(rows, cuts), strict=True)}


def reads_strings(model: keras.Model) -> bool:
    """For a model that declares no input types: whether a layer of it turns strings into ids."""
    readers = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing
    return any(isinstance(layer, readers) for layer in keras_api.all_layers(model))
