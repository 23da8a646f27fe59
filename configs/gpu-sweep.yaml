# Twelve runs of 1000 replicates. Runs of one family and size share a compiled program, and the
# same command resumes after any interruption.
task: bag
device: gpu
data: quickstart/visits.csv
formula: visits ~ risk
family: poisson
num_bootstraps: 1000
sweep:
  family: [poisson, negative-binomial]
  bootstrap_size: [N, 2N]
  seed: [0, 1, 2]
