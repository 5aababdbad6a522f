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
sweep:
  grid:
    training.batch_size: [2, 4]
