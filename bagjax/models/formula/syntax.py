"""A formula's text as a tree, by the grammar of R's expressions. Nothing in it is ever run.

The same tree serves for terms and for arithmetic: `terms` reads `a * b` at the top of a formula as
a crossing, and `evaluation` reads it inside a call as a product.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import lark

#: From the loosest operator to the tightest, as in R's help page "Syntax".
_GRAMMAR = r"""
start: either "~" either
?either: both (OR both)*
?both: negation (AND negation)*
?negation: NOT negation -> unary | comparison
?comparison: sum (COMPARE sum)?
?sum: product (SIGN product)*
?product: special (TIMES special)*
?special: interaction (SPECIAL interaction)*
?interaction: signed (COLON signed)*
?signed: SIGN signed -> unary | power
?power: atom (POWER signed)?
?atom: NAME -> name
    | NUMBER -> number
    | STRING -> string
    | "(" either ")" -> brackets
    | "{" either "}" -> braces
    | NAME "(" (argument ("," argument)*)? ")" -> call
    | NAME "[" either "]" -> level
?argument: either | NAME "=" either -> keyword

OR: "||" | "|"
AND: "&&" | "&"
NOT: /!(?!=)/
COMPARE: "<=" | ">=" | "==" | "!=" | "<" | ">"
SIGN: "+" | "-"
TIMES: /\*(?!\*)/ | "/"
SPECIAL: /%[^%\s]*%/
COLON: ":"
POWER: "^" | "**"
NAME: /`[^`]*`|((splines|stats|base|survival)::)?([^\W\d]|\.(?!\d))([\w.]|[^\x00-\x7f\s])*/
NUMBER: /(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?L?/
STRING: /'[^']*'|"[^"]*"/
%ignore /\s+/
"""
_CONSTANTS = {"TRUE": True, "FALSE": False, "NULL": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}  # Python's spellings.

Constant = float | str | bool | None
Kind = Literal["name", "dot", "constant", "brackets", "unary", "chain", "call", "keyword", "level"]


@dataclass(frozen=True)
class Node:
    """Two are equal if they differ only in how they were typed."""

    kind: Kind
    #: A name, constant, function or keyword; or a unary operator.
    value: Constant = None
    parts: tuple["Node", ...] = ()
    #: In a chain, those between the parts. They are equally tight, and apply from the left.
    operators: tuple[str, ...] = ()
    text: str = field(default="", compare=False)

    @classmethod
    def column(cls, name: str) -> "Node":
        plain = name.isidentifier() and name.isascii() and name not in _CONSTANTS
        return cls("name", name, text=name if plain else f"`{name}`")

    @property
    def label(self) -> str:
        return self.text.replace("`", "")

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def parse(text: str) -> tuple[Node, Node]:
    """The two sides of the tilde."""
    bare = re.sub(r"""`[^`]*`|'[^']*'|"[^"]*\"""", "q", text) if isinstance(text, str) else ""
    if bare.count("~") != 1 or not all(side.strip() for side in bare.split("~")):
        raise ValueError(f"A formula has the form 'y ~ x + (1 | group)', unlike {text!r}.")
    if bare.count("(") != bare.count(")"):
        raise ValueError(f"The brackets of the formula {text!r} do not match. Count them.")
    try:
        left, right = _node(_parser().parse(text), text).parts
    except lark.UnexpectedInput as error:
        raise ValueError(_unreadable(text, error)) from None
    except RecursionError:
        raise ValueError("The formula's brackets are nested too deeply. Simplify it.") from None
    return left, right


def spelling(label: str) -> str:
    """What two labels for one term have in common, however it was spaced or bracketed."""
    return re.sub(r"\bI\(|[\s`(){}]", "", label.replace("**", "^").replace('"', "'"))


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


def _node(tree: lark.Tree, source: str) -> Node:
    tokens = [str(each) for each in tree.children if isinstance(each, lark.Token)]
    parts = tuple(_node(each, source) for each in tree.children if isinstance(each, lark.Tree))
    text = re.sub(r"\s*\n\s*", " ", source[tree.meta.start_pos : tree.meta.end_pos])
    word = tokens[0] if tokens else ""
    match tree.data:
        case "name" if word in _CONSTANTS:
            return Node("constant", _CONSTANTS[word], text=text)
        case "name":
            return Node("dot" if word == "." else "name", word.strip("`"), text=text)
        case "number":
            return Node("constant", float(word.rstrip("L")), text=text)
        case "string":
            return Node("constant", word[1:-1], text=text)
        case "braces":
            return Node("call", "I", parts, text=text)
        case "call":
            return Node("call", re.sub(r"^(\w+::|np\.)", "", word), parts, text=text)
        case "keyword" if parts[0].text in ("T", "F"):  # R's short forms, as in raw = T.
            return Node("keyword", word, (Node("constant", parts[0].text == "T"),), text=text)
        case "keyword":
            return Node("keyword", word, parts, text=text)
        case "level":
            return Node("level", parts[0].value, (Node.column(word.strip("`")),), text=text)
        case "brackets":
            return Node("brackets", None, parts, text=text)
        case "unary":
            return Node("unary", word, parts, text=text)
    return Node("chain", None, parts, tuple(each.replace("**", "^") for each in tokens), text)


def _unreadable(text: str, error: lark.UnexpectedInput) -> str:
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        return f"The formula {text!r} ends too soon. Finish its last term."
    place = error.pos_in_stream or 0
    return (
        f"The formula cannot be read from {text[place : place + 30]!r} on. Look for a missing "
        "operator, and put a name with spaces or symbols between backticks, as in `net income`."
    )
