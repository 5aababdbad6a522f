# The mean load time in each country, as the ratio of two private sums.
#
#   python examples/analytics/make_inputs.py
#   fedbeam run examples/analytics/means.yaml --output runs/means
#
# The mean is `ms / visits` in runs/means/result.
seed: 0
data: {files: visits.parquet, partition: {column: user}}
analytics:
  # Ten visits of each client at most, so that both sums are cut in the same way.
  client_sql: |
    SELECT country, COUNT(*) AS visits, SUM(min(load_ms, 2000)) AS ms
    FROM (SELECT * FROM examples ORDER BY random() LIMIT 10)
    GROUP BY country
  group_by: [country]
  sum: [visits, ms]
  privacy:
    epsilon: 1
    max_groups: 1
    bounds: {visits: {linf: 10}, ms: {linf: 20000}}
    domain: {country: [BR, DE, IN, JP, US]}
  errors: {epsilons: [0.1, 10]}
