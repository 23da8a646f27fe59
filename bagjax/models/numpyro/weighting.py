"""Find how to apply counts to a model, so that they give its density on the resampled data.

With counts w, that is usually log p(theta) + sum_n w_n log p(y_n | theta), but not if the model has
a latent for each row or computes a statistic such as `X.mean()`. Three methods are tried in turn,
each by running the model on altered rows and comparing every site with the run on the given data:

- GATHER weights the drawn rows and skips the rest. On a few random rows alone, each must keep its
  log-likelihood, and the prior its density.
- REPEAT runs the model on the drawn rows, repeats included. Permuting the rows, and their latents
  with them, must only permute the pointwise log-likelihood. A model that needs its data's values is
  run anew on each arrangement.
- IN_PLACE weights all the rows, where N is built into the model or the rows are a series. Changing
  some rows must leave the others' log-likelihoods alone, unless the user chose sites or blocks.

These tests are bagjax's own. They run at three random parameter values, so they miss a dependence
between rows that shows only at others.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.attribution import Shares
from bagjax.models.numpyro.binding import BoundModel, Evaluation, close, finite_points, take_rows
from bagjax.models.numpyro.extremes import with_late_extremes
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.lead import first_of_each_level
from bagjax.models.numpyro.pointwise.terms import rewrite_in
from bagjax.models.numpyro.pointwise.totals import InEqualShares
from bagjax.models.numpyro.probes import Probe
from bagjax.models.numpyro.rows import Choice, find_rows, unsplit
from bagjax.models.numpyro.sites import Axes, axes_of_length, is_prior
from bagjax.models.numpyro.weighted_model import Method, WeightedModel

#: The model on some rows, as a function of a point; None if its latents change shape there.
_OnRows = Callable[[Arrays], Evaluation | None]


def find_weighting(
    inputs: Inputs, ways: list[BoundModel], choice: Choice, ordered: bool
) -> WeightedModel:
    """`ways` are from `bind`. `ordered` says that a row may depend on earlier ones, as a series."""
    trial, meant = _Trial(ways[0], choice, inputs), ways[-1]
    if len(ways) > 1 and not trial.means_the_same_as(meant):
        trial = _Trial(meant, choice, inputs)
    if totals := rewrite_in(meant.function, InEqualShares):
        if found := trial.repeat() or trial.restage(user_chose=False):
            return found
        raise unsplit(totals.names[0])
    user_chose = ordered or choice.sites is not None or choice.prior_sites is not None
    return (
        trial.gather() or trial.repeat() or trial.restage(user_chose) or trial.in_place(user_chose)
    )


def refuse_ties(model: WeightedModel, latents: Axes, remedy: str = "") -> None:
    """Of these sites with an entry for each row, any whose entries are not the rows' own."""
    probe = Probe(model, model.rows, model.point)
    for name, axis in latents.items():
        if probe.prior_links_levels(name, axis) or probe.spreads_over_rows(name, axis):
            raise Unsupported(
                f"Latent site {name!r} has an entry for each of the {model.rows.count} rows, and "
                "ties them together, as a Gaussian process or a state-space model does. Copies of "
                "a row would agree perfectly, which it would take for a lack of noise. Use a basis "
                "with far fewer functions than rows; or, for a series, integrate the states out "
                f"and pass block_length=.{remedy}"
            )


class _Trial:
    """Experiments on one bound model, at a few random parameter values."""

    def __init__(self, model: BoundModel, choice: Choice, inputs: Inputs) -> None:
        self.rows = rows = find_rows(model.sites, choice)
        model.refuse_labels_out_of_range()
        self.rng = np.random.default_rng(0)
        # Far from the origin a likelihood may saturate, and near it covariates hardly matter.
        self.points = finite_points(model, self.rng, [0.01, 0.3, 1.0])
        self.whole = [model.evaluate(point) for point in self.points]
        unmasked = np.any([rows.any(each.unmasked) for each in self.whole], axis=0)
        if unmasked.sum() < 2:
            raise Unsupported(
                f"Site {listing(rows.sites)} has fewer than two rows that are not masked, "
                "so there is nothing to resample. Check the mask."
            )
        self.units = np.flatnonzero(unmasked)
        reads = {name: site.reads for name, site in model.sites.observed.items()}
        self.read = frozenset().union(*(reads[name] for name in rows.sites))
        #: Data of the sites that are held fixed, which may have N rows of their own.
        fixed = [name for name in reads if name not in rows.sites and not is_prior(name)]
        self.held = frozenset().union(*(reads[name] for name in fixed))
        self.axes = axes_of_length(rows.count, inputs.shapes, but=self.held - self.read)
        # So few rows that any statistic of the data changes, and a length that nothing else has.
        shapes = [*inputs.shapes.values(), *model.sites.reported.values()]
        taken = {length for shape in shapes for length in shape}
        self.few = next(length for length in range(5, len(taken) + 6) if length not in taken)
        self.failed_site = next(iter(rows.sites))
        #: As IN_PLACE, until an experiment shows more. It shares the model's compiled program.
        self.model = WeightedModel(
            **vars(model),
            inputs=inputs,
            choice=choice,
            rows=rows,
            unmasked=unmasked,
            point=self.points[1],
            axes=self.axes,
        )

    def means_the_same_as(self, other: BoundModel) -> bool:
        """pandas and NumPy differ: `X.mean()` is by column in one and overall in the other."""
        shapes = [{k: v.shape for k, v in b.sites.latent.items()} for b in (self.model, other)]
        return shapes[0] == shapes[1] and self._agrees(other.evaluate, np.arange(self.rows.count))

    def gather(self) -> WeightedModel | None:
        """Each row's log-likelihood depends on that row alone, whatever other rows are there."""
        for axes, sizes, smaller in self._resizings():
            if self._resized_latents(smaller):
                continue
            subsets = self.rng.choice(self.units, (4, self.few))
            if all(self._agrees(self._on(rows, {}, smaller, axes), rows) for rows in subsets):
                return replace(self.model, method=Method.GATHER, axes=axes, sizes=sizes)
        return None

    def repeat(self) -> WeightedModel | None:
        """The order of the rows does not matter, though they do not simply add up."""
        if not (self.model.traced and self.axes) or self.held & self.axes.keys():
            return None
        resizing = next((r for r in self._resizings() if r[0] == self.axes), None)
        if resizing:
            options = [self._resized_latents(resizing[2])]
        else:
            few = self.rng.choice(self.rng.choice(self.units, self.few), self.rows.count)
            if self._agrees(self._on(few), few):
                return None  # Only the plate's size is fixed, and weights serve any M.
            options = [{}, self._latents_as_long_as_rows()]
        order = self.rng.permutation(self.rows.count)
        for per_row in options:
            reordered = self._on(order, per_row)
            if not (self._agrees(reordered, order) and (moved := reordered(self.points[-1]))):
                continue
            before = self.whole[-1].values
            rows = self.rng.choice(self.units, self.few)
            if not resizing:
                rows = self.rng.choice(rows, self.rows.count)
            other = self._on(rows, per_row, resizing[2] if resizing else None)
            separable = self._agrees(other, rows, sites=self.rows.sites)
            return replace(
                self.model,
                method=Method.REPEAT,
                sizes=resizing[1] if resizing else None,
                per_row=per_row,
                unit_specific=frozenset(k for k in before if not close(before[k], moved.values[k])),
                likelihood_is_separable=separable and self._priors_follow(other, rows, per_row),
                prior_is_separable=self._agrees(other, rows, ignoring=per_row),
            )
        return None

    def restage(self, user_chose: bool) -> WeightedModel | None:
        """For a model that needs its data's values, and runs on any number of rows."""
        model, count = self.model, self.rows.count
        if model.traced or not self.axes or not (shares := Shares.of(model, self.axes)):
            return None
        own = {name: each for name, each in shares.sites.items() if name in model.sites.latent}
        if not shares.sites.keys() >= self.rows.sites.keys():
            return None

        def moved(arrays: Arrays, rows: np.ndarray) -> Arrays:
            return arrays | {k: arrays[k].take(v.entries_of(rows), v.axis) for k, v in own.items()}

        def on(rows: np.ndarray) -> _OnRows:
            selected = model.select(self.axes, rows, shares.sizes)
            return lambda point: selected.evaluate(moved(point, rows))

        # All the rows and some more, so that none of its levels or kinds of row is lacking.
        in_order = np.append(np.arange(count), self.rng.choice(self.units, count // 2))
        # A model that numbers its labels as they appear agrees only in their first order.
        for rows in (self.rng.permutation(in_order), in_order):
            if apart := self._agrees(longer := on(rows), rows, sites=self.rows.sites):
                break
        apart, sites = apart and self._early_rows_ignore_late_ones, self.whole[0].log_probs.keys()
        others = sites - own.keys() - self.rows.sites.keys()
        free = self._agrees(longer, rows, sites=others) and all(
            close(self.whole[1].log_probs[name], found.log_probs[name])
            for found in self._with_late_extremes
            for name in others
        )
        model = replace(
            model, sizes=shares.sizes, likelihood_is_separable=apart, prior_is_separable=free
        )
        if apart and free and not own:
            return model
        if user_chose and not own:
            return None
        per_row = {name: each.axis for name, each in own.items() if (each.amounts == 1).all()}
        refuse_ties(model, per_row)
        shuffled, firsts = self.rng.permutation(count), first_of_each_level(model, count // 2)
        orders = shuffled, np.append(firsts, shuffled[~np.isin(shuffled, firsts)])
        if not any(self._agrees(on(order), order, sites=sites) for order in orders):
            if not own:
                return None
            raise Unsupported(
                f"Latent site {listing(own)} has entries that belong to single rows, so each copy "
                "of a row needs its own, but the order of the rows matters to the model. In a "
                "series, integrate them out. Otherwise pass every array with rows in data."
            )
        if own and apart and (found := longer(self.points[1])):
            expected = moved(self.whole[1].entry_log_probs, rows)
            apart = all(close(expected[name], found.entry_log_probs[name]) for name in own)
        return replace(
            model,
            method=Method.REPEAT,
            per_row=per_row,
            on_some_rows={name: each for name, each in own.items() if name not in per_row},
            likelihood_is_separable=apart,
        )

    def in_place(self, user_chose: bool) -> WeightedModel:
        """For rows that cannot be moved."""
        alone = self._early_rows_ignore_late_ones
        model = replace(self.model, likelihood_is_separable=alone)
        suspects = self._latents_as_long_as_rows()
        if alone and self.axes and self._rows_swap_freely():
            return model
        if suspects:
            refuse_ties(model, suspects)
            raise Unsupported(
                f"Latent site {listing(suspects)} has an entry for each of the {self.rows.count} "
                "rows, so each copy of a row needs its own, but the rows cannot be rearranged. "
                "Pass every array with rows in data, and take sizes from their shapes. If the "
                "entries depend on each other, as in a state-space model, integrate them out."
            )
        if user_chose or (alone and self._rows_are_local()):
            return model
        raise Unsupported(
            f"The log-probabilities of site {self.failed_site!r} cannot be matched one to one with "
            f"rows of the data ({self.model.inputs.describe()}), so counts would not give the "
            "resampled data's posterior. For a time series, pass block_length=. Otherwise pass "
            "every array with rows in data, and take the sizes of plates from their shapes. Number "
            "labels in sorted order. To "
            "multiply each log-probability by a count anyway, with all else computed from the "
            f"original data, pass sites={list(self.rows.sites)}."
        )

    def _rows_swap_freely(self) -> bool:
        for _ in range(3):
            # One row gives way to a copy of another. A model that counts its groups would change
            # shape if that lost one, and then another pair is tried.
            rows = self.rng.permutation(self.rows.count)
            rows[0] = rows[1]
            if self._agrees(self._on(rows), rows):
                return True
        return False

    @cached_property
    def _with_late_extremes(self) -> list[Evaluation]:
        return list(with_late_extremes(self.model, self.rows.count, self.points[1]))

    @property
    def _early_rows_ignore_late_ones(self) -> bool:
        """True of independent rows and of a series, but not of a mean or an extreme value."""
        early, whole = np.arange(self.rows.count // 2), self.whole[1].log_probs
        return all(
            close(whole[name].take(early, axis), found.log_probs[name].take(early, axis))
            for found in self._with_late_extremes
            for name, axis in self.rows.sites.items()
        )

    def _priors_follow(self, other: _OnRows, rows: np.ndarray, per_row: Axes) -> bool:
        """Whether the prior of each row's own latent is free of the other rows."""
        whole, part = self.whole[1].entry_log_probs, other(self.points[1])
        return part is not None and all(
            self._follows(whole[name], part.entry_log_probs[name], rows) for name in per_row
        )

    def _rows_are_local(self) -> bool:
        """Changing some rows leaves the others alone, as with a trend in the row number."""
        if not self.axes:
            return not self.model.inputs.shapes
        kept = self.rng.permutation(self.rows.count)[: self.rows.count // 2]
        rows = self.rng.integers(self.rows.count, size=self.rows.count)
        rows[kept] = kept
        return self._agrees(self._on(rows), rows, only=kept)

    def _resizings(self) -> Iterator[tuple[Axes, tuple[str, ...], BoundModel]]:
        """Ways to run the model on a few rows. An array may have length N by coincidence."""
        if not (self.model.traced and self.axes):
            return
        narrow = {name: axis for name, axis in self.axes.items() if name in self.read}
        for axes in [narrow, self.axes][narrow == self.axes :]:
            if not axes.keys() <= self.model.traced.keys():
                continue
            for sizes in self.model.size_arguments(self.rows.count):
                try:
                    smaller = self.model.select(axes, np.resize(self.units, self.few), sizes)
                    observed = smaller.sites.observed
                    if all(observed[n].shape[a] == self.few for n, a in self.rows.sites.items()):
                        yield axes, sizes, smaller
                except Exception:  # The model has N built in, and may say so with any error.
                    continue

    def _resized_latents(self, smaller: BoundModel) -> Axes:
        return {
            name: int(np.argmax(np.not_equal(site.shape, smaller.sites.latent[name].shape)))
            for name, site in self.model.sites.latent.items()
            if site.shape != smaller.sites.latent[name].shape
        }

    def _latents_as_long_as_rows(self) -> Axes:
        shapes = {name: site.shape for name, site in self.model.sites.latent.items()}
        return axes_of_length(self.rows.count, shapes)

    def _on(
        self,
        rows: np.ndarray,
        per_row: Axes | None = None,
        resized: BoundModel | None = None,
        axes: Axes | None = None,
    ) -> _OnRows:
        """The model on selected rows, N of them unless it is `resized`. The latents in `per_row`
        follow their rows."""
        model, axes = resized or self.model, axes or self.axes
        if model.traced and axes.keys() <= model.traced.keys():
            arrays = take_rows(self.model.traced, axes, rows)
            return lambda point: model.evaluate(take_rows(point, per_row or {}, rows), arrays)
        selected = model.select(axes, rows)
        return lambda point: None if self._resized_latents(selected) else selected.evaluate(point)

    def _agrees(
        self,
        on_rows: _OnRows,
        rows: np.ndarray,
        only: np.ndarray | None = None,
        sites: Collection[str] | None = None,
        ignoring: Collection[str] = (),
    ) -> bool:
        """Whether the model on selected rows gives just the log-probabilities of those rows.

        The comparison may be narrowed to `only` some rows, to some `sites`, or by `ignoring` some.
        """
        for point, whole in zip(self.points, self.whole, strict=True):
            if (part := on_rows(point)) is None:
                return False
            for name, expected in whole.log_probs.items():
                found = part.log_probs[name]
                if name in ignoring or (sites is not None and name not in sites):
                    continue
                if name in self.rows.sites:
                    axis = self.rows.sites[name]
                    expected = expected.take(rows, axis)
                    if only is not None:
                        expected, found = expected.take(only, axis), found.take(only, axis)
                else:
                    expected, found = expected.sum(), found.sum()
                if not close(expected, found):
                    self.failed_site = name
                    return False
            follow = (self._follows(v, part.values[name], rows) for name, v in whole.values.items())
            if only is None and sites is None and not all(follow):
                return False
        return True

    def _follows(self, whole: np.ndarray, part: np.ndarray, rows: np.ndarray) -> bool:
        """Whether a site's value is unchanged, or has an entry for each row that moves with it."""
        axes = [axis for axis, length in enumerate(whole.shape) if length == self.rows.count]
        return close(whole, part) or any(close(whole.take(rows, a), part) for a in axes)
