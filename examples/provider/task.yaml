# Linear regression on the examples that sensors.py provides.
#
#   python examples/provider/sensors.py
#   fedbeam run examples/provider/task.yaml --output runs/sensors
seed: 0
data: {provider: "sensors:clients"}
model: {keras: model.keras, features: x, label: y, loss: mse}
training:
  rounds: 20
  clients_per_round: 10
  client_optimizer: {name: sgd, learning_rate: 0.05}
