# FedAvg on Fashion-MNIST, over 100 clients that each see the classes in other proportions.
#
#   python examples/fashion_mnist/make_inputs.py
#   fedbeam run examples/fashion_mnist/task.yaml --output runs/fashion
seed: 0
data:
  files: train.parquet
  partition:
    dirichlet: {clients: 100, label: y, alpha: 0.5}
model:
  keras: model.keras
  features: x
  label: y
  encode: [{columns: x, divide_by: 255}]
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
training:
  rounds: 50
  clients_per_round: 10
  batch_size: 10
  client_optimizer: {name: sgd, learning_rate: 0.05}
evaluation: {every: 10, files: test.parquet}
thresholds:
  - {metric: eval_accuracy, min: 0.78}
