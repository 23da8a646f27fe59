"""The kinds of weighted posterior. Each meets `execute.WeightedPosterior`."""
