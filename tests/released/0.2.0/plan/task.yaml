seed: 0
data: {files: examples.pb, format: dataset}
plan: {file: plan.pb, checkpoint: initial.ckp}
training: {rounds: 2, clients_per_round: 3}
