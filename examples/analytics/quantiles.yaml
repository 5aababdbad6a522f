# The median and the 95th percentile of clients' mean load times in each country, from three
# rounds of samples.
#
#   python examples/analytics/make_inputs.py
#   fedbeam run examples/analytics/quantiles.yaml --output runs/quantiles
seed: 0
data: {files: visits.parquet, partition: {column: user}}
training: {rounds: 3, clients_per_round: 2000}
fleet: {dropout: 0.1}
analytics:
  client_sql: SELECT country, AVG(load_ms) AS load_ms FROM examples GROUP BY country
  group_by: [country]
  quantiles:
    - {column: load_ms, quantile: 0.5}
    - {column: load_ms, quantile: 0.95}
  privacy:
    epsilon: 1
    max_groups: 1
    domain: {country: [BR, DE, IN, JP, US]}
