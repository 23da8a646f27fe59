"""What the verbs return: labels, summaries, plots, export and saving."""
