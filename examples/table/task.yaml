# A CSV table as it comes: numbers with gaps, categories, and a label that is text.
#
#   python examples/table/make_inputs.py
#   fedbeam run examples/table/task.yaml --output runs/table
#   python examples/table/predict.py runs/table/model.keras
seed: 0
data: {files: trips.csv, partition: {column: user}}
model:
  keras: model.keras
  features:
    trip: [distance_km, age, weather]
    city: city
  label: mode
  encode:
    - {columns: [distance_km, age], method: standardize, fill: mean}
    - {columns: weather, method: one_hot}
    - {columns: city, method: index}
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
training:
  rounds: 60
  clients_per_round: 20
  batch_size: 10
  client_optimizer: {name: sgd, learning_rate: 0.2}
evaluation: {every: 5, held_out_clients: 0.2}
thresholds:
  - {metric: eval_accuracy, min: 0.7}
