"""Your own client step: sharpness-aware minimisation, as in FedSAM (Qu et al., 2022).

fedbeam run examples/table/task.yaml --output runs/sam \\
    --set training.client_step=sam:sharpness_aware
"""

import tensorflow as tf

from fedbeam import Step

RADIUS = 0.05


def sharpness_aware(step: Step) -> list[tf.Tensor]:
    """Descends along the gradient at the worst point within RADIUS of the weights."""
    gradients = step.gradients(step.weights)
    scale = tf.math.divide_no_nan(RADIUS, tf.linalg.global_norm(gradients))
    worst = [w + scale * g for w, g in zip(step.weights, gradients, strict=True)]
    return step.apply(step.gradients(worst))
