# A keyboard's language model: each character predicts the next.
#
#   python examples/text/make_inputs.py
#   fedbeam run examples/text/next_character.yaml --output runs/next-character
seed: 0
data: {files: messages.jsonl, partition: {column: user}}
model:
  keras: characters.keras
  next_token: text
  encode: [{columns: text, method: characters}]
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
training:
  rounds: 60
  clients_per_round: 10
  batch_size: 8
  client_optimizer: {name: sgd, learning_rate: 1.0}
  server_optimizer: {name: adam, learning_rate: 0.03}
evaluation: {every: 10, held_out_clients: 0.2}
