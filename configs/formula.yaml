# The quickstart's counts again, with no Python: a family that allows for their extra variance.
task: bag
data: quickstart/visits.csv
formula: visits ~ risk
family: negative-binomial
priors:
  risk: Normal(0, 1)
