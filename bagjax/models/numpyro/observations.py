"""What a model observes. Evidences can be compared only between models that observe the same."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bagjax._compat import runtime
from bagjax.common.checks import Unsupported, listing
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel, close, mask_of
from bagjax.models.numpyro.weighted_model import WeightedModel

_SAME = "Evidences can be compared only on the same observations."


class _Column(NamedTuple):
    """One observed value for each row, or all the values of a site that is not resampled."""

    site: str
    values: np.ndarray  #: NaN where masked.
    scale: np.ndarray
    is_discrete: bool


@dataclass(frozen=True, eq=False)
class Observations:
    unmasked: np.ndarray
    columns: list[_Column]
    #: Factors, whose observations cannot be seen.
    unseen: list[str]

    @classmethod
    def of(cls, model: WeightedModel, given: BoundModel) -> "Observations":
        """`given` is the model on the user's own rows, with none replaced."""
        observed = given.sites.observed
        seen = [name for name, site in observed.items() if not site.is_factor]

        def look(point: DeviceArrays, arrays: DeviceArrays) -> tuple[dict, DeviceArrays]:
            trace, found, outside = given.trace_at(point, arrays), {}, {}
            for name, site in ((name, trace[name]) for name in seen):
                shape, event = observed[name].shape, site["fn"].event_shape
                scale = 1.0 if site["scale"] is None else site["scale"]
                pointwise = [jnp.broadcast_to(each, shape) for each in (mask_of(site["fn"]), scale)]
                mask, scale = (each.reshape(shape + (1,) * len(event)) for each in pointwise)
                # A formula's censored times are told from the others.
                values = getattr(site["fn"], "as_observed", jnp.asarray)(site["value"])
                values = jnp.where(mask, values.astype(float), jnp.nan)
                found[name] = jnp.broadcast_arrays(values, jnp.where(mask, scale, 0.0))
                inside = site["fn"].support(site["value"]) | ~pointwise[0]
                outside[name] = (~inside & jnp.isfinite(site["fn"].log_prob(site["value"]))).any()
            return found, outside

        points = model.point, {name: value + 0.5 for name, value in model.point.items()}
        with runtime.precision():
            program = runtime.compiled_by_content(look, points[0], given.traced, quick=True)
            runs = [program(point, given.traced) for point in points]
            (first, outside), (second, _) = jax.device_get(runs)
        columns = []
        for name in seen:
            if outside[name]:
                raise Unsupported(
                    f"Site {name!r} gives a density to values outside its support, since NumPyro's "
                    "validation is off. Its evidence would be too high. Turn validation on."
                )
            if not all(map(close, first[name], second[name])):
                raise Unsupported(
                    f"What site {name!r} observes depends on the parameters. {_SAME} Pass the "
                    "data themselves as obs=, and move the rest into the distribution."
                )
            axis = model.rows.sites.get(name)
            values, scale = (
                each.reshape(1, -1)
                if axis is None
                else np.moveaxis(each, axis, -1).reshape(-1, model.rows.count)
                for each in first[name]
            )
            discrete = observed[name].is_discrete
            columns += [_Column(name, *pair, discrete) for pair in zip(values, scale, strict=True)]
        return cls(model.unmasked, columns, [name for name in observed if name not in seen])

    def difference_from(self, other: "Observations") -> str | None:
        """Why the evidence of this model cannot be compared with the other's, if it cannot."""
        if not np.array_equal(self.unmasked, other.unmasked):
            counts = f"{self.unmasked.sum()} and {other.unmasked.sum()}"
            return f"they observe different rows ({counts}). {_SAME} Give them the same rows."
        for one, two in ((self, other), (other, self)):
            spare = list(two.columns)
            for column in one.columns:
                same = (n for n, each in enumerate(spare) if close(each.values, column.values))
                if (place := next(same, None)) is not None:
                    if reason := _unlike(column, spare.pop(place)):
                        return reason
                elif not two.unseen:
                    return (
                        f"only one of them observes the values of site {column.site!r}. {_SAME} "
                        "Give both the same obs=, in the same order, and transform the "
                        "distribution instead of the data: LogNormal on y, not Normal on log y."
                    )
        return None


def _unlike(one: _Column, other: _Column) -> str | None:
    sites = listing(dict.fromkeys([one.site, other.site]))
    if one.is_discrete != other.is_discrete:
        return (
            f"site {sites} is discrete in one and continuous in the other. A probability cannot "
            "be compared with a density, which depends on the units. Make both one or the other."
        )
    if not close(one.scale, other.scale):
        return f"they scale site {sites} differently. {_SAME} Give them the same scale."
    return None
