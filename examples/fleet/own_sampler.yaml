# Cohorts chosen by the function in second_chance.py.
#
#   python examples/fleet/make_inputs.py
#   fedbeam run examples/fleet/own_sampler.yaml --output runs/own-sampler
seed: 0
data: {files: train.parquet, partition: {column: user}}
model: {keras: model.keras, features: x, label: y, loss: sparse_categorical_crossentropy}
training:
  rounds: 30
  clients_per_round: 100
  sampler: second_chance:sample
  client_optimizer: {name: sgd, learning_rate: 0.2}
evaluation: {every: 10, files: test.parquet}
fleet:
  examples_per_second: {median: 1, sigma: 0.8}
  jitter: 0.5
  dropout: 0.1
  deadline_seconds: 30
  retry: {after_failure_seconds: 120}
