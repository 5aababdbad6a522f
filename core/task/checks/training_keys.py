"""Refuses the keys of `training` that would have no effect under its algorithm."""

from fedbeam.core.errors import InputError
from fedbeam.protos.task_training_pb2 import Training


def check_algorithm(config: Training) -> None:
    algorithm = config.algorithm
    if config.HasField("mu") != (algorithm == "fedprox"):
        raise InputError(
            "training.mu is needed for fedprox"
            if algorithm == "fedprox"
            else f"training.mu has no effect under {algorithm}: set training.algorithm to fedprox"
        )
    if config.straggler_share and config.epochs == 1:
        raise InputError("training.straggler_share has no effect unless training.epochs is above 1")
    many_steps = {
        "epochs": config.epochs > 1,
        "client_step": config.client_step,
        "client_optimizer.momentum": config.client_optimizer.momentum,
    }
    if algorithm == "fedsgd" and (key := next(filter(many_steps.get, many_steps), None)):
        raise InputError(f"training.{key} has no effect under fedsgd, which takes one step")
