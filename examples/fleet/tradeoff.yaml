# How large a cohort, and how small an epsilon? The simulation selects 50 clients a round, and
# adds the noise that the mean would have among 3 million phones. The report draws accuracy against
# the deployment's epsilon, with a line for each cohort.
#
#   python examples/fleet/make_inputs.py
#   fedbeam sweep examples/fleet/tradeoff.yaml --output runs/tradeoff
#   fedbeam report runs/tradeoff
seed: 0
data: {files: train.parquet, partition: {column: user}}
model: {keras: model.keras, features: x, label: y, loss: sparse_categorical_crossentropy}
training:
  rounds: 30
  clients_per_round: 50
  client_optimizer: {name: sgd, learning_rate: 0.2}
evaluation: {every: 10, files: test.parquet}
privacy:
  mechanism: blt
  clip_norm: 0.3
  target_epsilon: 1
  deployment: {population: 3000000, clients_per_round: 200, max_participations: 1}
sweep:
  grid:
    privacy.deployment.clients_per_round: [50, 200, 1000]
    privacy.target_epsilon: [0.03, 0.1, 0.3, 1]
  repeats: 2
