# Variable selection among nearly collinear columns, with a correct (linear) or wrong (cubic) model.
seed: 0
data_sets: 50
num_bootstraps: 100
sizes: [N, N^0.95, N^0.75, N^0.55]
truths: [linear, cubic]
prior: {a: 2, b: 1, precision: 16}
designs:
  - {columns: 10, causal: 1, max_size: 1, rows: [50, 500, 5000, 50000]}
  - {columns: 10, causal: 1, max_size: 2, rows: [50, 500, 5000, 50000]}
  - {columns: 20, causal: 2, max_size: 2, rows: [100, 1000, 10000, 100000]}

quick:
  data_sets: 3
  num_bootstraps: 20
  designs:
    - {columns: 10, causal: 1, max_size: 2, rows: [50, 5000]}
