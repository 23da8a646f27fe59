"""What each value in a model's jaxpr is computed from, and which arrays it looks labels up in.

It reads the names and parameters of JAX's primitives, and rewrites equations. Neither is stable.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from bagjax._compat.tracing import evaluate, inner_jaxprs

#: The least and the greatest that a whole number can be.
Bounds = tuple[int, int]
Atom = Var | Literal

#: Operations whose result holds only values of their first operand.
_MOVES = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "reshape"),
    *("rev", "slice", "squeeze", "transpose"),
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "lt": np.less}
#: Stands among the data for any array that the model closes over.
CONSTANT = ""


class Sources(NamedTuple):
    data: frozenset[str] = frozenset()
    sites: frozenset[str] = frozenset()  #: The nearest latent and `param` sites.
    bounds: Bounds | None = None


@dataclass
class Flow:
    """Found by one pass over a jaxpr, which goes into its `jit`s, loops and branches."""

    _outputs: list[Atom]
    #: For each site, the data that pick out entries of it, or of something computed from it.
    lookups: dict[str, frozenset[str]] = field(default_factory=dict)
    #: Pairs of sites that the model's own code multiplies or divides.
    products: set[tuple[str, str]] = field(default_factory=set)
    #: The data of lookups that may run past the end of their array.
    doubtful: set[str] = field(default_factory=set)
    _doubtful_equations: set[int] = field(default_factory=set)
    _sources: dict[Var, Sources] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        closed: ClosedJaxpr,
        arrays: Mapping[str, object],
        sites: Mapping[str, list[int]],
        own: Iterable[int],
    ) -> "Flow":
        """Values are named by their places among the outputs. `sites` has those of each site.

        `own` are those that the model's code makes. The other equations are the densities'.
        """
        flow = cls(list(closed.jaxpr.outvars))
        starts = {var: name for name, places in sites.items() for var in flow._at(places)}
        for name, var in zip(sorted(arrays), closed.jaxpr.invars, strict=True):
            flow._sources[var] = Sources(frozenset({name}), bounds=_bounds(arrays[name]))
        flow._note_constants(closed)
        needed = set(flow._at(own))
        for equation in reversed(closed.eqns):
            if needed.intersection(equation.outvars):
                needed.update(var for var in equation.invars if not isinstance(var, Literal))
        for equation in closed.eqns:
            flow._follow(equation, is_own=bool(needed.intersection(equation.outvars)))
            for var in starts.keys() & set(equation.outvars):
                flow._sources[var] = Sources(sites=frozenset({starts[var]}))
        return flow

    def data(self, places: Iterable[int]) -> frozenset[str]:
        return _merged(self._of(self._outputs[place]) for place in places).data - {CONSTANT}

    def is_free_of_arrays(self, place: int) -> bool:
        """Whether a value comes from neither the data nor any array that the model closes over."""
        return not self._of(self._outputs[place]).data

    def sites(self, places: Iterable[int]) -> frozenset[str]:
        return _merged(self._of(self._outputs[place]) for place in places).sites

    def _at(self, places: Iterable[int]) -> list[Var]:
        return [var for place in places if not isinstance(var := self._outputs[place], Literal)]

    def _poisoned(self, jaxpr: Jaxpr | ClosedJaxpr, poison: bool) -> Any:
        """The jaxpr with its doubtful lookups clipped, or else poisoned where they pass the end."""

        def rewritten(value: object) -> object:
            if isinstance(value, Jaxpr | ClosedJaxpr):
                return self._poisoned(value, poison)
            return tuple(map(rewritten, value)) if type(value) is tuple else value

        equations = []
        for equation in jaxpr.eqns:
            if id(equation) in self._doubtful_equations:
                equation = _guarded(equation, poison)
            elif inner_jaxprs(equation):
                params = {name: rewritten(value) for name, value in equation.params.items()}
                equation = equation.replace(params=params)
            equations.append(equation)
        return jaxpr.replace(eqns=equations)

    def _of(self, var: Atom) -> Sources:
        if isinstance(var, Literal):
            return Sources(bounds=_bounds(var.val))
        return self._sources.get(var, Sources())

    def _note_constants(self, closed: Jaxpr | ClosedJaxpr) -> None:
        variables = getattr(closed, "jaxpr", closed).constvars
        for var, value in zip(variables, getattr(closed, "consts", ()), strict=False):
            self._sources[var] = Sources(frozenset({CONSTANT}), bounds=_bounds(value))

    def _follow(self, equation: JaxprEqn, is_own: bool) -> None:
        name, given = equation.primitive.name, [self._of(var) for var in equation.invars]
        if name in ("gather", "dynamic_slice"):
            self._note_lookup(equation, given[0], given[1:], is_own)
        if name in ("mul", "div", "dot_general") and is_own:
            left, right = (each.sites for each in given)
            self.products.update((a, b) for a in left - right for b in right - left)
        for inner in inner_jaxprs(equation):
            self._note_constants(inner)
            # A loop changes its operands. They come last, after a branch's index.
            is_loop = name in ("scan", "while")
            operands = [each._replace(bounds=None) if is_loop else each for each in given]
            variables = getattr(inner, "jaxpr", inner).invars
            self._sources.update(zip(variables[::-1], operands[::-1], strict=False))
            for each in inner.eqns:
                self._follow(each, is_own)
        for place, var in enumerate(equation.outvars):
            if name == "jit":
                bounds = self._of(equation.params["jaxpr"].jaxpr.outvars[place]).bounds
            else:
                bounds = _result_bounds(name, [each.bounds for each in given])
            self._sources[var] = _merged(given)._replace(bounds=bounds)

    def _note_lookup(
        self, equation: JaxprEqn, table: Sources, indices: list[Sources], is_own: bool
    ) -> None:
        labels, dimensions = _merged(indices).data, equation.params.get("dimension_numbers")
        # A categorical density picks from each row's own probabilities, and checks its own labels.
        by_row = bool(dimensions and dimensions.operand_batching_dims)
        if by_row and not is_own:
            return
        for site in table.sites if dimensions and not by_row else ():
            self.lookups[site] = self.lookups.get(site, frozenset()) | labels - {CONSTANT}
        room = np.subtract(_shapes(equation)[0].shape, equation.params["slice_sizes"])
        limits = [room[list(dimensions.start_index_map)].min(initial=2**62)] if dimensions else room
        for index, limit in zip(indices, limits, strict=False):
            if not (index.bounds and 0 <= index.bounds[0] <= index.bounds[1] <= limit):
                self.doubtful |= index.data
                self._doubtful_equations |= {id(equation)} if index.data else set()


def reads_past_an_end(function: Callable[..., object], arrays: Mapping[str, object]) -> jax.Array:
    """Whether a result of the function depends on a lookup past the end of its array.

    Such a lookup is no fault if its value is masked or passed over, as by `where`. So the function
    is run with them clipped and with them poisoned by NaN, and the results are compared. JAX's
    `checkify` would also report the unused ones, among them NumPyro's own.
    """
    closed = jax.make_jaxpr(function)(arrays)
    flow = Flow.of(closed, dict.fromkeys(arrays), {}, range(len(closed.out_avals)))
    clipped, poisoned = (
        evaluate(flow._poisoned(closed, poison), closed.consts, jax.tree.leaves(arrays))
        for poison in (False, True)
    )
    pairs = zip(clipped, poisoned, strict=True)
    return ~jnp.all(jnp.array([jnp.allclose(a, b, equal_nan=True) for a, b in pairs]))


def _guarded(equation: JaxprEqn, poison: bool) -> JaxprEqn:
    params, dtype = dict(equation.params), _shapes(equation)[0].dtype
    is_real = jnp.issubdtype(dtype, jnp.floating)
    poisoned = np.nan if is_real else True if dtype.kind == "b" else np.iinfo(dtype).max
    if equation.primitive.name == "gather":
        fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if fills and params["fill_value"] is not None and abs(params["fill_value"]) < 2**31 - 1:
            return equation  # The user chose a value for labels past the end.
        mode = lax.GatherScatterMode.FILL_OR_DROP if poison else lax.GatherScatterMode.CLIP
        return equation.replace(params=params | {"mode": mode, "fill_value": poisoned})

    def lookup(table: jax.Array, *starts: jax.Array) -> jax.Array:
        room = np.subtract(table.shape, params["slice_sizes"])
        inside = [(i >= 0) & (i <= n) for i, n in zip(starts, room, strict=True)]
        found = equation.primitive.bind(table, *starts, **params)
        return jnp.where(jnp.all(jnp.array(inside)) | (not poison), found, poisoned)

    (call,) = jax.make_jaxpr(jax.jit(lookup))(*_shapes(equation)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _shapes(equation: JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    avals: list[Any] = [var.aval for var in equation.invars]
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in avals]


def _merged(sources: Iterable[Sources]) -> Sources:
    given = list(sources)
    return Sources(
        frozenset().union(*(each.data for each in given)),
        frozenset().union(*(each.sites for each in given)),
    )


def _bounds(value: object) -> Bounds | None:
    if not (isinstance(value, int) or str(getattr(value, "dtype", "")).startswith(("int", "uint"))):
        return None
    array = np.asarray(value)
    return (int(array.min()), int(array.max())) if array.size else None


def _result_bounds(operation: str, given: Collection[Bounds | None]) -> Bounds | None:
    """Interval arithmetic, for just what JAX's indexing does to labels on their way."""
    first, *rest = [*given] or [None]
    if operation in _MOVES or first is None:
        return first
    if operation == "select_n" and first[0] == first[1]:
        return rest[first[0]]
    if operation in _ARITHMETIC and rest[0] is not None:
        ends = _ARITHMETIC[operation].outer(np.array(first, float), np.array(rest[0], float))
        return int(ends.min()), int(ends.max())
    return None
