seed: 0
data:
  files: train.parquet
  partition: {column: user}
model: {keras: linear.keras, features: x, label: y, loss: mse}
training:
  rounds: 2
  batch_size: 4
  shuffle: false
  client_optimizer: {learning_rate: 0.05}
  clients_per_round: 2
privacy: {clip_norm: 0.5, noise_multiplier: 0.3, mechanism: tree}
fleet: {min_separation: 1}
evaluation: {every: 1, held_out_clients: 0.25}
