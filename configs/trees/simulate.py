"""Write genes.fasta: two genes, in which b sides with a in one and with c in the other."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def evolve(tree: str | tuple, sequence: np.ndarray) -> dict[str, np.ndarray]:
    changes = rng.random(len(sequence)) < (0.1 if isinstance(tree, str) else 0.05)
    sequence = np.where(changes, rng.integers(4, size=len(sequence)), sequence)
    if isinstance(tree, str):
        return {tree: sequence}
    return evolve(tree[0], sequence) | evolve(tree[1], sequence)


if __name__ == "__main__":
    rest = (("d", "e"), "f")
    trees = ((("a", "b"), "c"), rest), (("a", ("b", "c")), rest)
    genes = [evolve(tree, rng.integers(4, size=600)) for tree in trees]
    lines = (
        f">{name}\n{''.join('ACGT'[state] for gene in genes for state in gene[name])}\n"
        for name in "fedcba"
    )
    Path(__file__).with_name("genes.fasta").write_text("".join(lines))
