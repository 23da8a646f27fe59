# Variable selection on four public data sets: the whole of each, against random splits of it.
seed: 0
num_bootstraps: 100
sizes: [N, N^0.95, N^0.75]
prior: {a: 2, b: 1, precision: 1}
expected_size: 3  # Each variable's prior probability is this over the number of variables.
# The paper splits each data set once. Doing so again gives the disagreement a Monte Carlo error.
data:
  california: {splits: 5, repeats: 10, mismatch: 1.00}
  boston: {splits: 3, repeats: 10, mismatch: 0.62}
  diabetes: {splits: 3, repeats: 10, mismatch: 0.03}
  residential: {splits: 3, repeats: 5, max_size: 3}
mismatch_bootstraps: 4000
# Read off the paper's figure: the standard inclusion probability, and the bagged one at M = N.
published:
  boston: {chas: [0.76, 0.56], black: [0.89, 0.63]}
  diabetes: {sex: [0.95, 0.64]}

quick:
  num_bootstraps: 20
  mismatch_bootstraps: 50
  data:
    california: {repeats: 2}
    boston: {repeats: 2}
    diabetes: {repeats: 2}
    residential: {repeats: 2, max_size: 1}
