"""Weighted posteriors over the subsets of a linear regression's variables."""
