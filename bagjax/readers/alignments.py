"""Sequences by name, from a NEXUS, FASTA or PHYLIP file."""

import re
import string
from collections import Counter
from pathlib import Path
from typing import Any

#: PHYLIP files do not say whether they are interleaved, or whether names are ten letters long.
_PHYLIP_FORMS = [
    {"strict": strict, "interleaved": woven} for strict in (False, True) for woven in (False, True)
]


def read_alignment(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no alignment at {path}. Check the path.")
    try:
        import dendropy
    except ImportError as error:
        raise ValueError(
            "Reading alignments needs bagjax's extra: pip install '.[trees]'."
        ) from error
    try:
        text = path.read_text(encoding="utf-8-sig").strip() + "\n"
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as such.") from None

    def letters(schema: str, **form: Any) -> Any:
        # Any letter is let through, so that a wrong one can be reported with its sequence's name.
        alphabet = dendropy.StateAlphabet(string.ascii_uppercase + "-?*.", case_sensitive=False)
        return dendropy.StandardCharacterMatrix.get(
            data=text, schema=schema, default_state_alphabet=alphabet, **form
        )

    def nexus() -> Any:
        matrices = dendropy.DataSet.get(
            data=text, schema="nexus", preserve_underscores=True, exclude_trees=True
        ).char_matrices
        if len(matrices) != 1:
            raise ValueError(f"it has {len(matrices)} matrices, and should have one")
        return matrices[0]

    if text.upper().startswith("#NEXUS"):
        matrix = re.search(r"\bmatrix\b([^;]*)", re.sub(r"\[[^]]*]", "", text), re.IGNORECASE)
        return _first_that_reads(path, "NEXUS", [nexus], matrix[1] if matrix else "")
    if text.startswith(">"):
        for name, count in Counter(re.findall(r"^>\s*(.*?)\s*$", text, re.MULTILINE)).items():
            if count > 1:
                raise ValueError(f"{path} has {count} sequences called {name!r}. Rename one.")
        return _first_that_reads(path, "FASTA", [lambda: letters("fasta")], "")
    if header := re.match(r"\d+\s+(\d+)", text):
        readers = [lambda form=form: letters("phylip", **form) for form in _PHYLIP_FORMS]
        return _first_that_reads(path, "PHYLIP", readers, text.partition("\n")[2], int(header[1]))
    raise ValueError(
        f"{path} is not an alignment. NEXUS begins with '#NEXUS', FASTA with '>', and PHYLIP with "
        "the numbers of taxa and sites."
    )


def _first_that_reads(
    path: Path, kind: str, readers: list[Any], rows: str, length: int | None = None
) -> dict[str, str]:
    errors = []
    for read in readers:
        try:
            sequences = {
                taxon.label: "".join(state.symbol or "?" for state in row)
                for taxon, row in read().items()
            }
        except Exception as error:  # DendroPy has many kinds of its own.
            errors.append(str(error))
            continue
        ragged = [name for name, each in sequences.items() if length not in (None, len(each))]
        if not ragged:
            return sequences
        errors.append(f"sequence {ragged[0]!r} has {len(sequences[ragged[0]])} sites, not {length}")
    raise ValueError(
        f"{path} cannot be read as {kind}: {_odd_row(rows) or errors[0]}. Check that the names "
        "differ, and that the sequences are equally long and of one alphabet."
    )


def _odd_row(rows: str) -> str | None:
    """DendroPy's errors seldom name the sequence at fault."""
    pieces: dict[str, list[str]] = {}
    for name, letters in re.findall(r"^[ \t]*('[^']*'|\S+)[ \t]+(\S.*)$", rows, re.MULTILINE):
        pieces.setdefault(name, []).append("".join(letters.split()))
    for what, sizes in (
        ("rows", {name: len(each) for name, each in pieces.items()}),
        ("sites", {name: len("".join(each)) for name, each in pieces.items()}),
    ):
        for usual, _ in Counter(sizes.values()).most_common(1):
            for name in (name for name, size in sizes.items() if size != usual):
                return f"the name {name!r} has {sizes[name]} {what}, and most have {usual}"
    return None
