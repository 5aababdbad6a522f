seed: 0
data:
  files: words.parquet
  partition: {column: user}
plan: {file: plan.pb}
analytics: {client_sql: 'SELECT text AS word, SUM(times) AS count FROM examples GROUP BY text'}
training: {rounds: 2, clients_per_round: 3}
