# Classifies messages by their words. The model sets the length and the vocabulary's size.
#
#   python examples/text/make_inputs.py
#   fedbeam run examples/text/topics.yaml --output runs/topics
seed: 0
data: {files: messages.jsonl, partition: {column: user}}
model:
  keras: topics.keras
  features: text
  label: topic
  encode: [{columns: text, method: words}]
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
training:
  rounds: 40
  clients_per_round: 20
  batch_size: 8
  client_optimizer: {name: sgd, learning_rate: 1.0}
evaluation: {every: 5, held_out_clients: 0.2}
