# Do intervals from two independent data sets meet as often as valid ones must? The regression has as
# many coefficients as rows, and is either correct (linear) or wrong (cubic).
seed: 0
rows: [100, 250, 500]
covariates: [independent, correlated]
truths: [linear, cubic]
pairs: 100
test_points: 100
levels: [0.5, 0.8, 0.9]
num_bootstraps: 100
prior: {a: 2, b: 1, precision: 1}

quick: {rows: [30], pairs: 5, num_bootstraps: 20}
