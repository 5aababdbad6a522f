seed: 0
data:
  files: words.parquet
  partition: {column: user}
analytics:
  client_sql: SELECT text AS word, SUM(times) AS count FROM examples GROUP BY text
  group_by: [word]
  sum: [count]
  privacy:
    epsilon: 5
    max_groups: 2
    bounds:
      count: {linf: 6}
    domain:
      word: [x, y, z]
training: {rounds: 2, clients_per_round: 3}
