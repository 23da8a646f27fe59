# Huggins and Miller's phylogenies of 13 whales and a hippopotamus, with their overlaps in percent.
seed: 0
num_bootstraps: 100
sizes: [N, N^0.95]
# Each fit is a model and a part of the alignment: all of it, or the half S1 or S2.
# A pair has its standard overlap, and then the 80% interval of the bagged one at each size.
published:
  JC all, HKY all: [0.2, [31, 41], [29, 39]]
  JC all, GTR all: [0, [38, 51], [38, 50]]
  JC all, mixed all: [0, [39, 52], [38, 50]]
  JC all, mtmam all: [0, [3.1, 8.4], [8.9, 16]]
  HKY all, GTR all: [29, [38, 50], [45, 56]]
  HKY all, mixed all: [25, [45, 59], [51, 64]]
  HKY all, mtmam all: [56, [32, 42], [27, 36]]
  GTR all, mixed all: [99, [79, 89], [78, 88]]
  GTR all, mtmam all: [0, [9.3, 16], [16, 23]]
  mixed all, mtmam all: [0, [14, 22], [22, 30]]
  JC S1, JC S2: [0, [21, 32], [24, 35]]
  JC all, JC S1: [0, [25, 36], [33, 45]]
  JC all, JC S2: [97, [51, 65], [50, 63]]
  HKY S1, HKY S2: [9, [26, 35], [29, 38]]
  HKY all, HKY S1: [13, [43, 55], [44, 55]]
  HKY all, HKY S2: [36, [52, 63], [52, 62]]
  GTR S1, GTR S2: [38, [36, 44], [36, 44]]
  GTR all, GTR S1: [38, [44, 54], [46, 56]]
  GTR all, GTR S2: [90, [58, 68], [54, 63]]
  mtmam S1, mtmam S2: [0, [0.3, 1.5], [0.9, 2.3]]
  mtmam all, mtmam S1: [0.2, [10, 16], [7.9, 13]]
  mtmam all, mtmam S2: [28, [17, 25], [13, 18]]
models: [JC, HKY, GTR, mtmam, mixed]
parts: [all, S1, S2]
# The error of a standard overlap near one half, in percent. Towards 0 or 1 it falls to a quarter.
standard_error: 2
# The most that MrBayes runs on a replicate that is too diffuse for the JAX engine.
max_generations: 20000
# For the mixed model, which MrBayes runs. The paper's chains had a million generations.
mrbayes: {num_bootstraps: 40, max_generations: 10000, standard_generations: 40000}

quick:
  num_bootstraps: 4
  models: [JC, mixed]
  parts: [all, S1]
  mrbayes: {num_bootstraps: 2, max_generations: 1000, standard_generations: 1000}
