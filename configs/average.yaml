# Three models of the quickstart's counts. The one that ignores overdispersion has no chance; the
# question is whether the data can tell the other two apart.
task: average
data: quickstart/visits.csv
models:
  poisson: quickstart/model.py:poisson_regression
  geometric: average/models.py:geometric
  negative binomial: average/models.py:negative_binomial
num_bootstraps: 100
