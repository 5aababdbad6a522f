seed: 0
data:
  files: words.csv
  partition: {column: user}
analytics:
  client_sql: SELECT word, SUM(times) AS count FROM examples GROUP BY word
  group_by: [word]
  sum: [count]
training: {rounds: 2}
