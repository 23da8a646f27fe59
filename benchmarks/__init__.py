"""bagjax against other ways to fit B bootstrap posteriors. Run `python -m benchmarks`."""
