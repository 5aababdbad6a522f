# DP-FTRL on phones that are slow, asleep or gone.
#
#   python examples/fleet/make_inputs.py
#   fedbeam run examples/fleet/private.yaml --output runs/private
seed: 0
data: {files: train.parquet, partition: {column: user}}
model: {keras: model.keras, features: x, label: y, loss: sparse_categorical_crossentropy}
training:
  rounds: 60
  clients_per_round: 650  # 30% more than the report goal
  client_optimizer: {name: sgd, learning_rate: 0.2}
evaluation: {every: 10, files: test.parquet}
privacy: {mechanism: blt, clip_norm: 0.3, target_epsilon: 4}
fleet:
  trace: devices.csv  # speeds and dropout rates; each client draws a row
  jitter: 0.3
  availability: {start_hour: 21, hours: 7, spread_hours: 18}
  min_examples: 3
  deadline_seconds: 90
  report_goal: 500
  min_reports: 470
  pause_seconds: 1200
  # The fleet rules out amplification by sampling, so these two are what keep epsilon low.
  min_separation: 20
  max_participations: 2
  retry: {after_success_seconds: 21600, after_failure_seconds: 1800, after_ineligible_seconds: 86400}
