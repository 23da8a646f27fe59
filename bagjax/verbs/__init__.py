"""The public verbs, each of which puts the parts below together."""
