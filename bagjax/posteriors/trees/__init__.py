"""Weighted posteriors over the unrooted topologies of an alignment."""
