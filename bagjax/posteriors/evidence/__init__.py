"""The log evidence of weighted posteriors, with its error."""
