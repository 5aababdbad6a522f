"""Builds a Keras task's computation."""

import dataclasses
import functools
import logging

import keras
import numpy as np

from fedbeam.core import files
from fedbeam.core.contracts.computation import Computation, RunContext, Tensors, Workload
from fedbeam.core.contracts.names import MODEL_FILE
from fedbeam.core.contracts.population import Population
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import byte_inputs
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.loading import load_model, save_model
from fedbeam.core.stages.aggregator import build_aggregator
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.task.options import choice
from fedbeam.core.task.options.budgets import cache_bytes
from fedbeam.core.training import weights
from fedbeam.core.training.embeddings import EmbeddingTables
from fedbeam.core.training.evaluation_phase import EvaluationPhase
from fedbeam.core.training.local import LocalTraining
from fedbeam.core.training.normalization import allow_padding
from fedbeam.core.training.objective import Objective
from fedbeam.core.training.paths import TRAINING_PASSES
from fedbeam.core.training.probing import ModelFacts, probe_model
from fedbeam.core.training.recurrence import hoist_products
from fedbeam.core.training.training_phase import TrainingPhase
from fedbeam.protos.task_pb2 import Task
from fedbeam.protos.task_training_pb2 import Training

_log = logging.getLogger(__name__)

_MIN_SPARSE_TABLE = 1 << 17
"""In values."""
_FLOPS_PER_DENSE_VALUE = 50
"""A step spends as long on each value of a table that it trains whole as on this many flops."""


def build(context: RunContext) -> Computation:
    """Traces the programs, so a model that does not fit its task fails here, as an InputError."""
    task = context.task
    encoder = Encoder.from_json(context.encoder)
    model = load_model(task.model, encoder, whole_seed(task))
    if choice.optimizes(task.options):
        hoist_products(model)
        allow_padding(model)
    evaluated = context.evaluation_population
    schemas = [each.schema for each in (context.population, evaluated) if each is not None]
    encoder, divisors = byte_inputs.as_bytes(encoder, schemas)
    objective = Objective(task.model, model, encoder, divisors)
    facts = probe_model(objective, training=True)
    # A custom step is given the weights in Keras's own shapes.
    transposes = choice.optimizes(task.options) and not task.training.client_step
    layout = weights.Layout(model, facts.assigned, transposes)
    if not layout.trained:
        raise InputError("model.keras: the model has no trainable weights")
    aggregator = build_aggregator(context, layout.size, layout.dtype)
    sparse_tables = _sparse_tables(task, facts) if aggregator.linear else {}

    def cache_of(population: Population, share: float) -> ExampleCache:
        """A cache that takes `share` of the memory which the options allow."""
        budget = int(cache_bytes(task.options) * share)
        is_training_set = population is context.population
        reads = task.training.rounds * context.cohort_size if is_training_set else 0
        return context.trial_cache.get(
            (is_training_set, budget),
            lambda: ExampleCache(population, encoder.columns, encoder.encode, budget, reads),
        )

    has_test_set = evaluated is not None and evaluated is not context.population
    cache = cache_of(context.population, 0.75 if has_test_set else 1)
    flips = task.aggregation.attack.flip_labels
    local = LocalTraining(task.training, objective, layout, sparse_tables, flips)
    training = TrainingPhase(context, cache, local, aggregator, facts)

    evaluation = None
    if evaluated is not None:
        fine_tunes = task.evaluation.fine_tune_epochs > 0
        config = _fine_tuning_config(task.training)
        local = LocalTraining(config, objective, layout, sparse_tables if fine_tunes else {})
        if not (fine_tunes or facts.can_pad):  # Padding may still be harmless outside training.
            facts = dataclasses.replace(
                facts, can_pad=probe_model(objective, training=False).can_pad
            )
        evaluation = EvaluationPhase(
            context, evaluated, cache_of(evaluated, 0.25) if has_test_set else cache, local, facts
        )

    phases = [phase for phase in (training, evaluation) if phase]
    for phase in phases:
        _log.debug("%s takes the path %s %s", phase.name, phase.path.name, phase.path.reason)
    vector_bytes = layout.trained_size * layout.dtype.itemsize
    control_bytes = vector_bytes if task.training.algorithm == "scaffold" else 0
    return Computation(
        initial_state=training.initial_state,
        training=training,
        evaluation=evaluation,
        workload=Workload(
            download_bytes=sum(v.nbytes for v in layout.initial_state().values()) + control_bytes,
            upload_bytes=aggregator.upload_bytes + control_bytes,
            examples=training.batching.examples,
            flops_per_example=TRAINING_PASSES * facts.flops,
        ),
        save=functools.partial(_save, context),
        columns=() if aggregator.columns is None else [*training.columns, *aggregator.columns],
        notes={p.name: {"path": p.path.name, "reason": p.path.reason} for p in phases},
    )


def model_at(task: Task, state: Tensors, encoder: str = "") -> keras.Model:
    """The task's model with a state's weights. An unbuilt model needs the fitted `encoder`."""
    model = load_model(
        task.model, Encoder.from_json(encoder) if encoder else None, whole_seed(task)
    )
    names = weights.state_names(state)
    model.set_weights([state[names[weights.key(i)]] for i in range(len(names))])
    return model


def _save(context: RunContext, state: Tensors, folder: str) -> None:
    encoder = Encoder.from_json(context.encoder)
    save_model(
        model_at(context.task, state, context.encoder), encoder, files.join(folder, MODEL_FILE)
    )


def _fine_tuning_config(training: Training) -> Training:
    """How an evaluated client fine-tunes: by FedProx under FedProx, and else by FedAvg.

    SCAFFOLD needs the server's state, and FedSGD takes no local steps.
    """
    config = Training()
    config.CopyFrom(training)
    if config.algorithm != "fedprox":
        config.algorithm = "fedavg"
    return config


def _sparse_tables(task: Task, facts: ModelFacts) -> EmbeddingTables:
    """The embedding tables of which a client is to train only the rows that it looks up.

    That is right only if the other rows would not move, and it pays only for a large table.
    """
    config, optimizer = task.training, task.training.client_optimizer
    decays = optimizer.l2 or optimizer.weight_decay or optimizer.name == "adamw"
    moves_every_row = decays or config.client_step or config.algorithm == "scaffold"
    if moves_every_row or not choice.optimizes(task.options):
        return {}
    min_size = max(_MIN_SPARSE_TABLE, facts.flops * config.batch_size / _FLOPS_PER_DENSE_VALUE)
    return {
        name: layer
        for name, layer in facts.tables.items()
        if np.prod(layer.weights[0].shape) >= min_size
    }
