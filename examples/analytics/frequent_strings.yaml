# The searches that many people make. Nobody knows them beforehand, so they are chosen privately.
#
#   python examples/analytics/make_inputs.py
#   fedbeam run examples/analytics/frequent_strings.yaml --output runs/frequent_strings
seed: 0
data: {files: visits.parquet, partition: {column: user}}
analytics:
  client_sql: SELECT DISTINCT search, 1 AS people FROM examples
  group_by: [search]
  sum: [people]
  privacy:
    epsilon: 1
    delta: 1.0e-7
    max_groups: 4
    choose_groups_by: sums  # The sum counts people, so no budget need go to a second count.
    bounds: {people: {linf: 1}}
  errors: {epsilons: [0.25, 4], draws: 20}
