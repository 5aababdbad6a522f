# A private histogram of load times, in which each client spreads a weight of 1 over its buckets.
#
#   python examples/analytics/make_inputs.py
#   fedbeam run examples/analytics/histogram.yaml --output runs/histogram
seed: 0
data: {files: visits.parquet, partition: {column: user}}
analytics:
  client_sql: |
    SELECT min(CAST(load_ms / 200 AS INTEGER), 5) * 200 AS from_ms,
           1.0 / COUNT(*) OVER () AS weight
    FROM examples
  group_by: [from_ms]
  sum: [weight]
  privacy:
    epsilon: 0.5
    max_groups: 6
    bounds: {weight: {l1: 1}}
    domain: {from_ms: [0, 200, 400, 600, 800, 1000]}
