import pytest

from fedbeam.core.contracts.round_state import Progress
from fedbeam.core.task import stopping
from fedbeam.core.task.reading import load_task
from fedbeam.core.task.resolving import resolve


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        ("eval_loss", 1),
        ("eval_mae_client_mean", 1),
        ("kl_divergence", 1),
        ("squared_hinge", 1),
        ("false_negatives", 1),
        ("eval_accuracy", 3),
        ("auc", 3),
    ],
)
def test_a_metric_improves_in_its_own_direction(metric, best):
    task = resolve(load_task({"training": {"early_stopping": {"metric": metric}}}))
    progress = Progress()
    for value in 2, 1, 3:
        progress = stopping.watch(task, progress, {"round": 1, metric: value})
    assert progress.best == best
