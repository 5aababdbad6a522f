"""Checks that a task's sections make sense together, from the task alone."""

from fedbeam.core.errors import InputError
from fedbeam.core.task import yaml_proto
from fedbeam.core.task.checks.aggregation_keys import check_aggregation
from fedbeam.core.task.checks.training_keys import check_algorithm
from fedbeam.core.task.optimizer_settings import resolve
from fedbeam.protos.task_pb2 import Task, Threshold

# What the round itself reads. The rest of `training` describes a Keras client or server.
_ROUND_KEYS = (
    "training.rounds",
    "training.clients_per_round",
    "training.sampling",
    "training.cohorts",
    "training.sampler",
    "training.early_stopping",
)


def check_consistency(task: Task) -> None:
    """Refuses what is missing, what conflicts, and any key that would have no effect."""
    if task.HasField("sweep"):
        raise InputError("the task has a sweep: use `fedbeam sweep`, or add --set sweep=null")
    if not task.data.ListFields():
        raise InputError("the task has no data: give data.files, data.store or data.provider")
    kinds = [kind for kind in ("model", "plan", "analytics") if task.HasField(kind)]
    if not kinds:
        raise InputError("the task has nothing to run: give model, plan or analytics")
    if "model" in kinds and len(kinds) > 1:
        raise InputError(f"give one of model, plan and analytics; found {' and '.join(kinds)}")
    if "model" in kinds:
        check_aggregation(task)
        check_algorithm(task.training)
        resolve(task.training.client_optimizer, "client")
        resolve(task.training.server_optimizer, "server")
    else:
        _refuse_keras_keys(task, kinds[-1])
    if "analytics" in kinds and task.HasField("privacy"):
        raise InputError("privacy is for training: an analytics task takes analytics.privacy")
    if task.data.collections and "plan" not in kinds:
        raise InputError("data.collections is for plans, which select among them: use data.files")
    if task.HasField("evaluation"):
        _check_evaluation(task)
    for index, threshold in enumerate(task.thresholds):
        _check_threshold(threshold, f"thresholds[{index}]")


def _refuse_keras_keys(task: Task, kind: str) -> None:
    unused: tuple[str, ...] = ("training.", "aggregation.", "evaluation.fine_tune")
    if kind == "analytics":
        unused += ("evaluation.",)
    for key, _, _ in yaml_proto.walk(task):
        if key.startswith(unused) and not key.startswith(_ROUND_KEYS):
            reason = "the plan decides that" if kind == "plan" else "nothing is trained"
            raise InputError(f"{key} has no effect with `{kind}`, as {reason}: remove it")


def _check_evaluation(task: Task) -> None:
    evaluation = task.evaluation
    sources = bool(evaluation.files) + evaluation.HasField("held_out_clients")
    if sources > 1 or not (sources or evaluation.HasField("plan")):
        raise InputError("evaluation needs either files or held_out_clients")
    if evaluation.fine_tune_epochs and evaluation.files:
        raise InputError("evaluation.fine_tune_epochs needs held_out_clients, in place of files")
    if evaluation.HasField("fine_tune_share") and not evaluation.HasField("fine_tune_epochs"):
        raise InputError("evaluation.fine_tune_share has no effect without fine_tune_epochs")
    if evaluation.HasField("plan") != task.HasField("plan"):
        raise InputError("a plan is evaluated by evaluation.plan, and a Keras model without one")


def _check_threshold(threshold: Threshold, key: str) -> None:
    ends = [getattr(threshold, end) for end in ("min", "max") if threshold.HasField(end)]
    if not ends:
        raise InputError(f"{key} needs min or max")
    if ends != sorted(ends):
        raise InputError(f"{key} can never be met, as its min is above its max")
    if threshold.HasField("precision") and not threshold.metric.startswith("tflite_"):
        raise InputError(f"{key}.precision has no effect, as its metric is not one of tflite_*")
