"""Stock Keras's `fit` and `evaluate`, run on each client in turn, as the right answer."""

import keras
import numpy as np
import pytest

from tests.core.training.rig import Rig, assert_close, table


def numbers(sizes, shape=(3,), outputs=1):
    """Clients' (x, y) for a regression."""
    rng = np.random.default_rng(0)
    return [
        tuple(rng.normal(size=(size, *each)).astype(np.float32) for each in (shape, (outputs,)))
        for size in sizes
    ]


def rig_for(folder, model, clients, **sections):
    """Clients are (x, y), or (x, y, sample weights)."""
    tables = [table(**dict(zip("xyw", client, strict=False))) for client in clients]
    return Rig.of(folder, model, tables, **sections)


def assert_as_keras(folder, model, clients, path, class_weight=None, **sections):
    """One round of a compiled model gives the mean, by examples, of what `fit` gives."""
    rig = rig_for(folder, model, clients, **sections)
    notes = rig.computation.notes["training"]
    assert notes["path"] == path, notes["reason"]
    assert "not compared" not in notes["reason"]
    one_step = sections.get("training", {}).get("algorithm") == "fedsgd"
    start, sizes = model.get_weights(), [len(client[0]) for client in clients]
    model.run_eagerly = True
    model.optimizer.build(model.trainable_weights)
    fresh = [variable.numpy() for variable in model.optimizer.variables]

    def assert_scores(found, of_clients):
        for name in of_clients[0]:
            each = [np.array(scores[name]).item() for scores in of_clients]
            assert rig.outcomes.metrics[name] == pytest.approx(each, rel=1e-4, abs=1e-6), name
        assert found["loss"] == pytest.approx(np.average(rig.outcomes.metrics["loss"], 0, sizes))

    def arguments(x, y, weights=None):
        return {"x": x, "y": y, "sample_weight": weights, "verbose": 0}

    if "evaluation" in sections:
        scores = [model.evaluate(**arguments(*c), batch_size=4, return_dict=True) for c in clients]
        assert_scores(rig.evaluate(), scores)
    ends, scores = [], []
    for client, size in zip(clients, sizes, strict=True):
        model.set_weights(start)
        for variable, value in zip(model.optimizer.variables, fresh, strict=True):
            variable.assign(value)
        for layer in model.layers:
            if isinstance(layer, keras.layers.RNN):
                layer.reset_state()
        more = {"batch_size": size if one_step else 4, "class_weight": class_weight}
        scores.append(model.fit(**arguments(*client), shuffle=False, **more).history)
        ends.append(model.get_weights())
    model.set_weights(start)
    assert_scores(rig.train(), scores)
    mean = [np.average(values, 0, sizes) for values in zip(*ends, strict=True)]
    assert_close(rig.weights, mean, 1e-5)
    return rig
