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
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import byte_inputs
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.loading import load_model, save_model
from fedbeam.core.stages.aggregator import build_aggregator
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.task.options import choice
from fedbeam.core.task.options.budgets import cache_bytes
from fedbeam.core.training import weights
from fedbeam.core.training.embeddings import Tables
from fedbeam.core.training.evaluation_phase import EvaluationPhase
from fedbeam.core.training.local import LocalTraining
from fedbeam.core.training.normalization import allow_padding
from fedbeam.core.training.objective import Objective
from fedbeam.core.training.probing import ModelFacts, probe_model
from fedbeam.core.training.recurrence import hoist_products
from fedbeam.core.training.training_phase import TrainingPhase
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)

_LEAST_SPARSE_TABLE = 1 << 17
_FLOPS_PER_DENSE_VALUE = 50
"""The time of a step's passes over one value of a table, as arithmetic."""


def build(context: RunContext) -> Computation:
    """Traces the programs, so a model that does not fit its task fails here, as an InputError."""
    task = context.task
    encoder = Encoder.from_json(context.encoder)
    model = load_model(task.model, encoder, task.seed)
    if choice.optimizes(task.options):
        hoist_products(model)
        allow_padding(model)
    tests = context.evaluation_population
    schemas = [each.schema for each in (context.population, tests) if each is not None]
    encoder, divisors = byte_inputs.as_bytes(encoder, schemas)
    objective = Objective(task.model, model, encoder, divisors)
    facts = probe_model(objective, training=True)
    transposes = choice.optimizes(task.options) and not task.training.client_step
    layout = weights.Layout(model, facts.assigned, transposes)
    if not layout.trained:
        raise InputError("model.keras: the model has no trainable weights")
    aggregator = build_aggregator(context, layout.size, layout.dtype)
    sparse = _sparse_tables(task, facts) if aggregator.linear else {}

    def cache_of(population: Population, share: float) -> ExampleCache:
        budget = int(cache_bytes(task.options) * share)
        trains = population is context.population
        expected = task.training.rounds * context.cohort_size if trains else 0
        return context.trial_cache.get(
            (trains, budget),
            lambda: ExampleCache(population, encoder.columns, encoder.encode, budget, expected),
        )

    apart = tests is not None and tests is not context.population
    cache = cache_of(context.population, 0.75 if apart else 1)
    flips = task.aggregation.attack.flip_labels
    local = LocalTraining(task.training, objective, layout, sparse, flips)
    training = TrainingPhase(context, cache, local, aggregator, facts)

    evaluation = None
    if tests is not None:
        tunes = task.evaluation.fine_tune_epochs > 0
        config = type(task.training)()
        config.CopyFrom(task.training)
        if config.algorithm != "fedprox":  # The others need the server, or take no local steps.
            config.algorithm = "fedavg"
        local = LocalTraining(config, objective, layout, sparse if tunes else {})
        if not (tunes or facts.pads):
            facts = dataclasses.replace(facts, pads=probe_model(objective, training=False).pads)
        evaluation = EvaluationPhase(
            context, tests, cache_of(tests, 0.25) if apart else cache, local, facts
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
            examples=training.reading.examples,
            flops_per_example=3 * facts.flops,
        ),
        save=functools.partial(_save, context),
        columns=() if aggregator.columns is None else [*training.columns, *aggregator.columns],
        notes={p.name: {"path": p.path.name, "reason": p.path.reason} for p in phases},
    )


def model_at(task: Task, state: Tensors, encoder: str = "") -> keras.Model:
    """The task's model with a state's weights. An unbuilt model needs the fitted `encoder`."""
    model = load_model(task.model, Encoder.from_json(encoder) if encoder else None, task.seed)
    names = weights.state_names(state)
    model.set_weights([state[names[weights.key(i)]] for i in range(len(names))])
    return model


def _save(context: RunContext, state: Tensors, folder: str) -> None:
    encoder = Encoder.from_json(context.encoder)
    save_model(
        model_at(context.task, state, context.encoder), encoder, files.join(folder, MODEL_FILE)
    )


def _sparse_tables(task: Task, facts: ModelFacts) -> Tables:
    """Those worth narrowing, provided that a row which a client never reads does not move."""
    config, optimizer = task.training, task.training.client_optimizer
    decays = optimizer.l2 or optimizer.weight_decay or optimizer.name == "adamw"
    dense = decays or config.client_step or config.algorithm == "scaffold"
    if dense or not choice.optimizes(task.options):
        return {}
    least = max(_LEAST_SPARSE_TABLE, facts.flops * config.batch_size / _FLOPS_PER_DENSE_VALUE)
    return {
        name: layer
        for name, layer in facts.tables.items()
        if np.prod(layer.weights[0].shape) >= least
    }
