"""Runs an aggregator's two halves on given updates, as a block and a round would."""

import dataclasses
import types

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import RunContext
from fedbeam.core.contracts.privacy_choices import PrivacyChoices
from fedbeam.core.stages.aggregator import Totals, build_aggregator
from fedbeam.core.stages.stage import Sender
from fedbeam.core.task.checks.aggregation_keys import check_aggregation
from fedbeam.core.task.yaml_proto import fill
from fedbeam.protos.task_pb2 import Task


class Server:
    def __init__(
        self, size, counts=(1,) * 10, cohort_size=None, dtype=np.float32, choices=None, **sections
    ):
        task = Task()
        fill(task, {"seed": 0, **sections})
        check_aggregation(task)
        population = types.SimpleNamespace(counts=np.array(counts))
        cohort_size = cohort_size or task.training.clients_per_round or len(counts)
        context = RunContext(task, population, None, "", cohort_size, task.privacy.noise_multiplier)
        context = dataclasses.replace(context, privacy_choices=choices or PrivacyChoices())
        self.aggregator = build_aggregator(context, size, dtype)
        self.state = self.aggregator.initial_state()
        self.dtype, self.rounds = dtype, 0

    def uploads(self, updates, examples=None, attackers=(), wrap=lambda function: function):
        state = {name: tf.constant(value) for name, value in self.state.items()}
        upload = wrap(
            lambda update, *sender: self.aggregator.upload(update, Sender(*sender), state)
        )
        return [
            upload(
                tf.constant(update, self.dtype),
                tf.constant(examples[i] if examples else 1, tf.float32),
                tf.constant([self.rounds, i]),
                tf.constant(i in attackers),
            )
            for i, update in enumerate(updates)
        ]

    def round(self, updates, examples=None, attackers=()):
        """The mean update, or None. The round's columns are left in `columns`."""
        self.rounds += 1
        totals = None
        if results := self.uploads(updates, examples, attackers):
            rows = np.stack([upload for upload, _ in results])
            sums = {name: sum(float(m[name]) for _, m in results) for name in results[0][1]}
            totals = Totals(rows if self.aggregator.stacks else rows.sum(0), sums, len(rows))
        conclusion = self.aggregator.conclude(self.state, totals, self.rounds)
        self.state, self.columns = conclusion.state, conclusion.metrics
        assert self.aggregator.columns is None or set(self.columns) <= set(self.aggregator.columns)
        return conclusion.aggregate.get("update")
