"""Read a beam's B_ℓ from a table: find its columns, and fill in the multipoles that it lacks."""

import re

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky.columns import Column, Table

_ELL = r"(?:l|ells?|ℓ|el|multipoles?)(?: (?:l|ell|ℓ|moment|eff|mean|cent(?:re|er)))?"
_BEAM = r"b|bl|bell|bℓ|beam|nominal|temperature|t|tt|transfer|window|response"
_ANGLE = (
    r"theta|θ|angle|radius|radial|r|offset|distance|arcmin\w*|arcsec\w*|deg|degrees?|rad|radians?"
)
_SQUARED = re.compile(r"tt_2_tt|b.?(?:l|ell|ℓ)\W*2|.*(?:\^2|\*\*2|²|squared|_sq)", re.I)
_PERHAPS_SQUARED = re.compile(r"w.?(?:l|ell|ℓ)\W?", re.I)
_HIGHEST_ELL = 1_000_000
_PROFILE = (
    "a radial profile, against angle, and not B_ℓ. Turn it into B_ℓ with healpy.beam2bl, or give "
    "`fwhm_arcmin` in place of `beam`. If it is B_ℓ, name its columns `ell` and `B_ell`."
)


def _choose_ell(table: Table, chosen: Column | None) -> Column | None:
    """Return the column of ℓ, which a table may lack."""
    columns = [each for each in table.columns if each is not chosen]
    if named := [each for each in columns if re.fullmatch(_ELL, " ".join(each.words))]:
        return named[0]
    speaks_of_profile = re.search("profile|radial", table.heading, re.I) and not re.search(
        r"transfer|window|multipole|\bb_?(l|ell|ℓ)\b", table.heading, re.I
    )
    if speaks_of_profile or any(
        each.is_named(_ANGLE) or re.fullmatch(_ANGLE, each.unit, re.I)
        for each in columns
        if each.is_ordered and not each.is_named(_BEAM)
    ):
        raise UserError(f"is {_PROFILE}")
    numeric = [each for each in columns if each.values is not None]
    if len(numeric) + bool(chosen) < 2:
        return None
    if numeric[0].counts_rows and not numeric[0].name and any(e.name for e in table.columns):
        numeric = numeric[1:]  # the row numbers of pandas or R, which may start at 1
    # Row numbers may come before ℓ.
    whole = [e for e in numeric if e.is_whole and len(set(table.numbers(e)[0])) > 2]
    if whole := [each for each in whole if not (each.is_aside or each.is_named(_BEAM))]:
        return whole[1] if len(whole) > 1 and whole[0].counts_rows else whole[0]
    first = table.columns[0]
    if first in numeric and not first.is_aside and (np.diff(table.numbers(first)[0]) > 0).all():
        raise UserError(f"its first column is not whole multipoles, so it seems to be {_PROFILE}")
    return None


def _choose_values(table: Table, ell: Column | None) -> Column:
    """Return the first column that is named as a beam, or else the first that could be one."""
    others = [e for e in table.columns if e is not ell and not (e.is_aside or e.counts_rows)]
    named = [each for each in others if each.is_named(_BEAM)]
    if not (candidates := named or [each for each in others if each.values is not None]):
        raise UserError("has no column of B_ℓ. Give `column`, by name or by number from 0.")
    if _PERHAPS_SQUARED.fullmatch(name := candidates[0].name):
        raise UserError(
            f"its column {name} could be B_ℓ or its square. Give `column: {name}` if it is B_ℓ, "
            "or name it `B_l^2` if it is the square."
        )
    return candidates[0]


def _first_ell(values: Array) -> int:
    """Return the ℓ at which a lone column of B_ℓ starts, from how far below 1 its first value is.

    As ln B_ℓ goes as -ℓ(ℓ + 1), the first value's fall is ℓ/2 times the step to the second.
    """
    if len(values) < 2 or not 0 < values[1] < values[0] < 1 - 1e-6:
        return 0
    ell = 2 * np.log(values[0]) / np.log(values[1] / values[0])
    return round(ell) if ell < 2.5 else 0


def _known_samples(ell: Array, values: Array) -> tuple[Array, Array]:
    """Return the samples in order of ℓ, without repeats and without placeholders at either end."""
    if not ((ell >= 0) & (ell <= _HIGHEST_ELL)).all():
        raise UserError(f"its ℓ must all be given, and lie from 0 to {_HIGHEST_ELL:,}.")
    order = np.argsort(ell, kind="stable")
    ell, values = ell[order], values[order]
    if list(ell[:2]) == [0, 1] and not np.nan_to_num(values[:2]).any():
        ell, values = ell[2:], values[2:]
    count = len(np.trim_zeros(np.isfinite(values), "b"))
    ell, values = ell[:count], values[:count]
    if len(gaps := ell[~np.isfinite(values)]):
        raise UserError(f"lacks a value at ℓ = {gaps[0]:g}. Mend or remove that row.")
    if len(clashes := ell[1:][(np.diff(ell) == 0) & (np.diff(values) != 0)]):
        raise UserError(f"has two values at ℓ = {clashes[0]:g}. Give each beam its own file.")
    ell, rows = np.unique(ell, return_index=True)
    return ell, values[rows]


def _value_at_zero(ell: Array, values: Array) -> float:
    """Return B_0. If the table starts later, a Gaussian through its first two rows gives it."""
    if ell[0] == 0:
        return float(values[0])
    first, second = ell[:2] * (ell[:2] + 1)
    value = float(values[0] * (values[0] / values[1]) ** (first / (second - first)))
    # Sidelobes make a real beam fall faster at first, so a table near 1 is already normalised.
    return 1.0 if 0.99 < value < 1 else value


def beam_window(table: Table, key: str | int | None) -> Array:
    """Return a table's B_ℓ at every ℓ from 0 to its last, normalised to 1 at ℓ = 0.

    `key` names the column of B_ℓ, or else its name or its place tells it.
    """
    chosen = None if key is None else table.chosen(key)
    ell_column = _choose_ell(table, chosen)
    column = chosen or _choose_values(table, ell_column)
    values = table.numbers(column)[0]
    if _SQUARED.fullmatch(column.name):
        values = np.sqrt(values.clip(min=0))
    if ell_column:
        ell = table.numbers(ell_column, column)[0]
    else:
        ell = _first_ell(values) + np.arange(len(values), dtype=float)
    ell, values = _known_samples(ell, values)
    not_a_beam = UserError(
        f"its column {table.label(column)} is not a beam: B_ℓ must start at its peak by ℓ = 2 or "
        "so, and fall smoothly below 0.9 of that. Check `column`."
    )
    if len(values) < 3 or not (values[:2] > 0).all():
        raise not_a_beam
    at_zero = _value_at_zero(ell, values)
    values = values / at_zero
    is_peaked = values[0] > 0.9 and values[1] > 0.5 and np.abs(values).max() < 1.1
    # With no ℓ beside it, only a start at 1 tells a beam from any other falling column.
    if not (is_peaked and (ell_column or abs(at_zero - 1) <= 0.1)):
        raise not_a_beam
    if ell[0] > 0:
        lacking = np.arange(np.ceil(ell[0]))
        filled = values[0] ** (lacking * (lacking + 1) / (ell[0] * (ell[0] + 1)))
        ell, values = np.append(lacking, ell), np.append(filled, values)
    window = np.interp(np.arange(int(ell[-1]) + 1), ell, values)
    if window.min() > 0.9:
        raise not_a_beam
    return window
