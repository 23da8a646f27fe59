"""`obs_mask`, which NumPyro means for variational inference alone.

It gives every row a latent copy of its observation, whose prior is masked where that is known. NUTS
would drift there for ever. With the prior left on, those copies integrate to 1 and change nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist

from bagjax.models.numpyro.binding import BoundModel
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import Site, run_hiding
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.sites import EditSamples

_SUFFIX = "_unobserved"


@dataclass(frozen=True, eq=False)
class _Imputing:
    inner: Callable[..., object]
    copies: frozenset[str]
    #: The copies that no density depends on, which need no sampling; and what is made from them.
    idle: frozenset[str]

    def __call__(self, **data: Any) -> None:
        def edit(site: Site) -> None:
            if site["name"] in self.copies:
                site["fn"] = _unmasked(site["fn"]).expand(site["fn"].batch_shape)
                if site["name"] in self.idle:
                    site["value"] = site["fn"].support.feasible_like(jnp.zeros(site["fn"].shape()))

        run_hiding(EditSamples(self.inner, edit), data, self.idle)


def with_proper_imputations(model: BoundModel, _: Inputs, __: Choice) -> Callable | None:
    sites = model.sites
    pairs = {name.removesuffix("_observed") + _SUFFIX for name in sites.observed}
    if not (copies := frozenset(pairs & sites.latent.keys())):
        return None
    idle = copies.difference(*(sites.parents[name] for name in [*sites.latent, *sites.observed]))
    made = {name for name in sites.computed if sites.parents[name] & idle}
    return _Imputing(model.function, copies, idle | made)


def _unmasked(prior: dist.Distribution) -> dist.Distribution:
    while isinstance(prior, dist.MaskedDistribution | dist.ExpandedDistribution):
        prior = prior.base_dist
    return prior
