"""The look that the studies' figures share."""

from typing import Any

#: Told apart by readers with any common colour blindness.
STANDARD, BAGGED = "#e08214", "#2166ac"
#: For bagged posteriors of several bootstrap sizes, from the largest.
SHADES = ("#08306b", "#2171b5", "#6baed6", "#b3cde3")


def panels(down: int, across: int, height: float = 2.7, **shared: Any) -> tuple[Any, Any]:
    """A figure as wide as a page, and its grid of panels."""
    import matplotlib.pyplot as plt

    figure, found = plt.subplots(
        down,
        across,
        figsize=(11, height * down + 0.6),
        squeeze=False,
        layout="constrained",
        **shared,
    )
    for panel in found.flat:
        panel.spines[["right", "top"]].set_visible(False)
    return figure, found


def legend(figure: Any, panel: Any) -> None:
    """Beneath the whole figure, for what this panel has labelled."""
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
