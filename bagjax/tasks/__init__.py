"""Carry out a config: read its files, call its verb, and fill the output folder."""
