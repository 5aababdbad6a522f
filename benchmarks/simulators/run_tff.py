"""FedAvg in TensorFlow Federated: its own algorithm, on its C++ runtime."""

import os
import signal

import networks
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_ops as ops
from trial import Trial


def main() -> None:
    trial, learning = Trial(), tff.learning
    tff.backends.native.set_sync_local_cpp_execution_context()
    slices = map(tf.data.Dataset.from_tensor_slices, trial.clients())
    datasets = [dataset.batch(trial.batch_size) for dataset in slices]

    @tf.function(autograph=False)
    def predict(weights: tuple, x: tf.Tensor, training: bool = True) -> tf.Tensor:
        return networks.logits(trial.network, ops, weights[0], x)

    process = learning.algorithms.build_weighted_fed_avg(
        learning.models.FunctionalModel(
            initial_weights=(tuple(trial.weights), ()),
            predict_on_batch_fn=predict,
            loss_fn=lambda output, label, sample_weight=None: ops.loss(label, output),
            input_spec=datasets[0].element_spec,
        ),
        client_optimizer_fn=learning.optimizers.build_sgdm(trial.learning_rate),
        server_optimizer_fn=learning.optimizers.build_sgdm(1.0),
        loop_implementation=learning.LoopImplementation.DATASET_ITERATOR,  # The faster of the two.
    )
    state = process.initialize()

    def weights() -> tuple:
        return state.global_model_weights.trainable

    trial.tick(weights)
    for cohort in trial.cohorts:
        state = process.next(state, [datasets[client] for client in cohort]).state
        trial.tick(weights)


if __name__ == "__main__":
    # TFF's worker process outlives it, and would keep the output open.
    os.setpgid(0, 0)
    try:
        main()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
    os._exit(0)  # An ordinary exit can hang after the last round.
