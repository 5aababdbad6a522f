# Linear regression on the examples that sensors.py provides. Run that file first: it saves the model.
seed: 0
data: {provider: "sensors:clients"}
model: {keras: model.keras, features: x, label: y, loss: mse}
training:
  rounds: 20
  clients_per_round: 10
  client_optimizer: {name: sgd, learning_rate: 0.05}
