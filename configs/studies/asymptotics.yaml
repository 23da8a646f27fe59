# The limit laws of standard and bagged posteriors, and simulations at finite N beside them.
seed: 0
toy:  # Bernoulli data, and two models that are about equally wrong.
  truth: 0.501
  models: [0.2, 0.8]
  most_rows: 100000
  paths: 3
  rows: 10000
  data_sets: 100
two_models:
  rows: 1000
  effects: [0, 1, 2]
  sizes: [N, 0.25N, N^0.5]
  data_sets: 300
  num_bootstraps: 100
three_models:
  rows: 1000
  data_sets: 300
  num_bootstraps: 100
  points: 9  # On each curve of the limit.
regressions:  # Two NumPyro models with parameters to fit.
  rows: 1000
  data_sets: 60
  num_bootstraps: 100
covariance:
  rows: 2000
  data_sets: 20
  num_bootstraps: 100
coverage:
  data_sets: 100
  num_bootstraps: 100
overlap:
  rows: 200
  spreads: [1, 3]
  sizes: [N, 2N]
  pairs: 300
  level: 0.8

quick:
  toy: {most_rows: 1000, paths: 1, data_sets: 10}
  two_models: {data_sets: 20, num_bootstraps: 20}
  three_models: {data_sets: 20, num_bootstraps: 20, points: 2}
  regressions: {data_sets: 4, num_bootstraps: 10}
  covariance: {data_sets: 3, num_bootstraps: 20}
  coverage: {data_sets: 4, num_bootstraps: 20}
  overlap: {pairs: 10}
