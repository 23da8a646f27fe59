"""From an unmodified NumPyro model to a density that takes bootstrap counts."""
