"""Builds one model of several cases, and compares fedbeam's round on it with `fit`."""

import math

import keras
import numpy as np
import pytest
from keras import layers

from fedbeam.core.internals import keras_api
from fedbeam.core.training.keras_phase import BlockClients
from fedbeam.core.training.local import step_seed
from fedbeam.core.training.objective import seed_values
from tests.core.training.rig import ON_KERAS, PLAIN, STEPWISE, Rig, table
from tests.keras_classes.cases import CASES

ROWS = 7
"""One client's: a full batch of 4, and a partial one."""
SEED = np.array([5, 11], np.int32)
PATHS = {
    "compiled_block": {},
    "compiled_step": {"options": STEPWISE},
    "plain": {"options": PLAIN},
    "keras": {"notes": ON_KERAS},
}

_random = np.random.default_rng(0)
_classes = np.array([0, 1, 1, 2, 2, 0, 2])
INPUTS = {
    "x": _random.normal(size=(ROWS, 4)).astype(np.float32),
    "ids": _random.integers(5, size=(ROWS, 2), dtype=np.int32),
    "words": np.array(list("abcabba"), object)[:, None],
}
# For each kind of label: its values, the head's shape and activation, and the usual loss.
LABELS = {
    "number": (_random.uniform(1, 2, (ROWS, 3)).astype(np.float32), (3,), "softplus", "mse"),
    "binary": (np.float32(_random.random((ROWS, 3)) > 0.5), (3,), "sigmoid", "binary_crossentropy"),
    "one_hot": (np.eye(3, dtype=np.float32)[_classes], (3,), "softmax", "categorical_crossentropy"),
    "class": (_classes, (3,), "softmax", "sparse_categorical_crossentropy"),
    "group": (_classes, (3,), "tanh", None),
    "transcript": (_random.integers(1, 3, (ROWS, 2)), (4, 3), None, None),
}


def build(names):
    """A compiled model with an output for each case, and its inputs and labels."""
    keras.utils.set_random_seed(0)
    cases, inputs, outputs = list(dict.fromkeys(CASES[name] for name in names)), {}, []
    for index, case in enumerate(cases):
        source = case.shape if isinstance(case.shape, str) else "x"
        if source not in inputs:
            dtype = "string" if source == "words" else INPUTS[source].dtype.name
            inputs[source] = keras.Input(INPUTS[source].shape[1:], dtype=dtype, name=source)
        x = inputs[source]
        if source == "x":
            x = layers.Dense(math.prod(case.shape), "sigmoid", trainable=case.differentiable)(x)
            x = layers.Reshape(case.shape)(x) if len(case.shape) > 1 else x
        _, shape, activation, _ = LABELS[case.labels]
        x = layers.Flatten()(keras.ops.cast(case.layer(x), "float32"))
        name = next(name for name in names if CASES[name] is case).replace(".", "_")
        if len(shape) > 1:
            x = layers.RepeatVector(shape[0])(x)
        outputs.append(layers.Dense(shape[-1], activation, name=f"{index:02}_{name}")(x))
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.SGD(0.02),
        [case.loss() if case.loss else LABELS[case.labels][3] for case in cases],
        metrics=[[case.metric()] if case.metric else [] for case in cases],
        run_eagerly=False,
    )
    return model, {name: INPUTS[name] for name in inputs}, [LABELS[c.labels][0] for c in cases]


def rig_of(folder, model, x, y, **sections):
    labels = {f"y{index}": values for index, values in enumerate(y)}
    columns = {name: values[:, 0] if name == "words" else values for name, values in x.items()}
    keys = {"features": {name: name for name in x}, "label": list(labels)}
    return Rig.of(folder, model, [table(**columns, **labels)], model_=keys, **sections)


class SameDraws(keras.callbacks.Callback):
    """Seeds the layers before each step, as a client whose seed is SEED does."""

    def on_train_batch_begin(self, batch, logs=None):
        weights = {id(weight) for weight in self.model.weights}
        states = [v for v in self.model.variables if id(v) not in weights]
        states.append(keras_api.global_seed_state())
        for state, value in seed_values(states, step_seed(SEED, batch)):
            state.assign(value)


def assert_matches_fit(folder, monkeypatch, names, fastest):
    """The cases take the path `fastest`, and match `fit` on it and on each one after it."""
    seeds = property(lambda clients: np.tile(SEED, (len(clients.clients), 1)))
    monkeypatch.setattr(BlockClients, "graph_seeds", seeds)
    model, x, y = build(names)
    found = {}
    for path in list(PATHS)[list(PATHS).index(fastest) :]:
        # On the first, the run chooses and checks. On the others it is told, as a worker is.
        told = {"notes": {"training": {"path": path}, "client_optimizer": ""}}
        sections = {} if path == fastest else PATHS[path] | told
        if path == "keras" and sections:
            sections["notes"] |= ON_KERAS
        rig = rig_of(folder, model, x, y, **sections)
        notes = rig.computation.notes["training"]
        assert notes["path"] == path, notes["reason"]
        assert "Keras" not in notes["reason"]
        found[path] = rig.train(), rig.weights
        assert rig.outcomes.succeeded.all(), rig.outcomes.messages
    model.run_eagerly = True
    fitted = model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[SameDraws()])
    for path, (scores, weights) in found.items():
        for name, (value,) in fitted.history.items():
            assert scores[name] == pytest.approx(value, rel=1e-4, abs=1e-6), (path, name)
        for weight, variable in zip(weights, model.weights, strict=True):
            where = f"{path}: {variable.path}"
            np.testing.assert_allclose(weight, variable.numpy(), 1e-4, 2e-6, err_msg=where)
