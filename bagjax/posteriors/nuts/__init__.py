"""Weighted posteriors as NUTS draws."""
