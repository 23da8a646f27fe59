"""Textbook models on R's data sets, on their raw scales: the sampler's standing test."""

from benchmarks.corpus import as_written, formulas, models
from benchmarks.corpus.case import Case

CORPUS: dict[str, Case] = formulas.CASES | models.CASES | as_written.CASES
