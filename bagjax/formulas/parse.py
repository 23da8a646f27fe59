"""A formula's text, cut into its response, its fixed part and its group terms.

formulae reads each piece. It is not given the group terms whole, since it would forget which
effects are correlated, and would build a dense matrix over every combination of groups.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from formulae import model_description
from formulae.parser import Parser
from formulae.scanner import Scanner

_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_DOT = re.compile(rf"{_QUOTED}|(?<![\w.])\.(?![\w.])")


class Bar(NamedTuple):
    """Effects that vary over the groups of one factor."""

    effects: str
    factor: tuple[str, ...]  #: The columns whose combinations are the groups.
    correlated: bool


@dataclass(frozen=True)
class Parsed:
    response: str
    fixed: str
    bars: tuple[Bar, ...]
    text: str  #: The whole formula, with its dot written out.

    @classmethod
    def of(cls, text: str, columns: Collection[str] = ()) -> "Parsed":
        """A dot stands for those of `columns` that are not the response, a group or an offset."""
        if isinstance(text, str) and (bare := re.sub(_QUOTED, "", text)).count("(") != bare.count(
            ")"
        ):
            raise ValueError(f"The brackets of the formula {text!r} do not match. Count them.")
        if not isinstance(text, str) or len(sides := split(text, "~")) != 2 or not all(sides):
            raise ValueError(f"A formula has the form 'y ~ x + (1 | group)', unlike {text!r}.")
        response, right = (
            re.sub(rf"{_QUOTED}|\^", lambda m: m[0] if m[0] != "^" else "**", s) for s in sides
        )
        bars: list[Bar] = []

        def without_bar(piece: str) -> str:
            inside = split(piece[1:-1], "|") if piece[:1] + piece[-1:] == "()" else []
            if len(inside) < 2:
                return piece
            for term in described(f"(1 | {inside[-1]})").group_terms:
                factor = tuple(name for part in term.factor.components for name in part.var_names)
                bars.append(Bar(inside[0], factor, correlated=len(inside) == 2))
            return ""

        def fixed_part(piece: str) -> str:
            first, *removed = split(piece, "-")
            return " - ".join([without_bar(first), *removed])

        pieces = ["1", *filter(None, map(fixed_part, split(right, "+")))]
        fixed = re.sub(r"\+\s+-", "-", " + ".join(pieces))
        taken = variables(response).union(*(bar.factor for bar in bars))
        taken = taken.union(*(variables(p) for p in pieces if p.startswith("offset(")))
        folded = {name.casefold() for name in taken}
        rest = " + ".join(f"`{name}`" for name in columns if name and name.casefold() not in folded)

        def without_dot(piece: str) -> str:
            return _DOT.sub(lambda match: f"({rest or 1})" if match[0] == "." else match[0], piece)

        parsed = cls(response, without_dot(fixed), tuple(bars), without_dot(text))
        if columns and described(parsed.fixed).group_terms:
            raise ValueError(f"In {text!r}, add each group term on its own, as in '+ (1 | group)'.")
        return parsed

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(name for bar in self.bars for name in bar.factor))

    @property
    def predictors(self) -> set[str]:
        return variables(self.fixed).union(*(variables(bar.effects) for bar in self.bars))

    @property
    def variables(self) -> list[str]:
        return sorted(variables(self.response) | self.predictors | set(self.groups))


def described(terms: str) -> Any:
    try:
        # In brackets, since formulae passes over whatever follows the part that it can read.
        Parser(Scanner(f"y ~ ({terms})").scan()).parse()
        return model_description(f"y ~ {terms}")
    except Exception as error:  # formulae has several kinds of its own.
        raise ValueError(
            f"The formula cannot be read at {terms!r}: {error}. Put a name with spaces or symbols "
            "between backticks, as in `net income`."
        ) from error


def variables(terms: str) -> set[str]:
    found = described(terms)
    return set().union(*(each.var_names for each in [*found.common_terms, *found.group_terms])) - {
        ""
    }


def split(text: str, mark: str) -> list[str]:
    """At a mark that is in no brackets or quotes."""
    pieces, depth = [""], 0
    for token in re.findall(rf"{_QUOTED}|.", text, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == mark and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [" ".join(piece.split("\n")).strip() for piece in pieces]
