# Two simulated genes with different histories, analysed as one. Neither tree is the true one.
task: trees
data: trees/genes.fasta
model: JC
outgroup: f
