"""Read brightness units, as FITS headers and people spell them."""

import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal

from dustsep.errors import UserError

UnitKind = Literal["K_CMB", "K_RJ", "MJy/sr"]

_KELVIN = re.compile(
    r"(micro|milli|nano|mu|[nuµμm]?)-?k(?:elvins?)?-?"
    r"(cmb|tcmb|thermo(?:dynamic)?|rj|trj|rayleigh-?jeans|antenna|ant|t?b|brightness)?"
    r"(?:temp(?:erature)?)?",
    re.I,
)
_JANSKY = re.compile(r"(mega|kilo|[mkg]?)(?:jy|janskys?)(?:/sr|persr|\*?sr(?:\^|\*\*)?-1)", re.I)
_STERADIAN = re.compile(r"(?:steradians?|sterad|ster|srad|str|sr)(?![a-z])", re.I)
_MULTIPLE = re.compile(
    r"(?:10(?:\^|\*\*|(?=[-+]))[({]?([-+]?\d{1,2})[)}]?|(\d+\.?\d*(?:e[-+]?\d{1,2})?)(?=[ *]))[ *.]*",
    re.I,
)
_TYPESETTING = re.compile(r"\\(?:mathrm|textrm|text|rm)|[$\\]")
_SUPERSCRIPTS = str.maketrans("⁻−⁰¹²³⁴⁵⁶⁷⁸⁹", "--0123456789")
_CAPITALISED = {each.upper(): each for each in ("Hz", "Jy", "m", "cm", "erg", "s", "deg")}
_POWER = re.compile(r"(1/)?(.+?)(?:(?:\^|\*\*)?(-?2))?")
_KELVIN_PREFIX = {"": "", "m": "m", "milli": "m", "n": "n", "nano": "n"}
_JANSKY_PREFIX = {"mega": "M", "kilo": "k", "k": "k", "g": "G"}
_SCALES = {"": 1.0, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9}
_LARGEST_WORKABLE = 1e9
_ADVICE = "Give `unit` as one of K_CMB, uK_CMB, mK_RJ, MJy/sr or the like."


@dataclass(frozen=True)
class Unit:
    """A brightness unit is `scale` times its `kind`, which is K_CMB, K_RJ or MJy/sr.

    `name` is its standard spelling. For example, uK_CMB has the kind K_CMB and the scale 1e-6.
    """

    kind: UnitKind
    scale: float
    name: str

    @property
    def workable(self) -> "Unit":
        """Return this unit, or its plain kind if it is as large as W m⁻² sr⁻¹ Hz⁻¹.

        In such a unit, the sky's variances are too small for float32.
        """
        return self if self.scale < _LARGEST_WORKABLE else Unit(self.kind, 1.0, self.kind)


def _named(kind: UnitKind, scale: float) -> Unit:
    """Return a multiple of a kind, under a name that `parse_unit` reads back."""
    base, per_base = ("Jy/sr", 1e6) if kind == "MJy/sr" else (kind, 1.0)
    for prefix in ("", "m", "k", "M", "G") if kind == "MJy/sr" else ("", "m", "u", "n"):
        if math.isclose(scale * per_base, _SCALES[prefix], rel_tol=1e-9):
            return Unit(kind, _SCALES[prefix] / per_base, prefix + base)
    return Unit(kind, float(f"{scale:.12g}"), f"{scale:.12g} {kind}")


def _customary(spelt: str, text: str) -> tuple[UnitKind, float, int] | None:
    """Return the kind, scale and power of a unit in kelvin or Jy/sr, in CMB maps' own spellings.

    astropy knows neither kind of kelvin, and refuses most of these.
    """
    compact = re.sub(r"[\s_.,(){}\[\]]", "", spelt)
    # In "MJy^2/sr^2" each factor carries the power.
    compact = re.sub(r"(?i)jy(?:\^|\*\*)?2(?:/sr(?:\^|\*\*)?2|sr\^?-2)$", "Jy/sr^2", compact)
    compact = re.sub(r"(?i)k((?:\^|\*\*)?-?2)(cmb|rj)$", r"K\2\1", compact)
    if not (match := _POWER.fullmatch(compact)):
        return None
    power = int(match[3] or 1) * (-1 if match[1] else 1)
    if kelvin := _KELVIN.fullmatch(match[2]):
        if kelvin[2] is None:
            raise UserError(f"the unit {text!r} could be CMB or Rayleigh-Jeans. {_ADVICE}")
        is_cmb = kelvin[2].lower().startswith(("cmb", "tcmb", "thermo"))
        scale = _SCALES[_KELVIN_PREFIX.get(kelvin[1].lower(), "u")]
        return "K_CMB" if is_cmb else "K_RJ", scale, power
    if jansky := _JANSKY.fullmatch(match[2]):
        if match[2].startswith("mj"):
            raise UserError(f"the unit {text!r} could be MJy or mJy. {_ADVICE}")
        return "MJy/sr", _SCALES[_JANSKY_PREFIX.get(jansky[1].lower(), jansky[1])] / 1e6, power
    return None


def _intensity(spelt: str) -> tuple[UnitKind, float, int] | None:
    """Return the kind, scale and power of any unit of spectral intensity that astropy reads."""
    from astropy import units  # slow to import

    spelt = re.sub(r"[A-Za-z]+", lambda word: _CAPITALISED.get(word[0], word[0]), spelt)
    spelt = spelt.strip("[]").replace("{", "(").replace("}", ")")
    for standard, power in product(("generic", "cds"), (1, 2, -2, -1)):
        with suppress(ValueError, TypeError, ArithmeticError), warnings.catch_warnings():
            warnings.simplefilter("ignore", units.UnitsWarning)
            factor = units.Unit(spelt, format=standard).to((units.MJy / units.sr) ** power)
            return "MJy/sr", math.pow(factor, 1 / power), power
    return None


@lru_cache(maxsize=256)
def parse_unit_power(text: str) -> tuple[Unit, int]:
    """Read a unit that may be squared or inverted, as in a noise column, and return its power too.

    For example, "K_CMB^2" gives the unit K_CMB and the power 2. An unknown unit raises `UserError`,
    and so does an ambiguous one such as "K".
    """
    spelt = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", _TYPESETTING.sub("", text)).translate(_SUPERSCRIPTS)
    spelt, multiple = _STERADIAN.sub("sr", spelt).strip(), 1.0
    if match := _MULTIPLE.match(spelt):
        spelt = re.sub("^/", "1/", spelt[match.end() :])
        multiple = float(match[2] or f"1e{match[1]}")
    if multiple and (found := _customary(spelt, text) or _intensity(spelt)):
        kind, scale, power = found
        if 1e-30 < (scale := scale * multiple ** (1 / power)) < 1e30:
            return _named(kind, scale), power
    raise UserError(f"{text!r} is not a known brightness unit. {_ADVICE}")


def parse_unit(text: str) -> Unit:
    """Read a map's brightness unit, such as "uK_CMB" or "MJy/sr", and refuse any power of one."""
    unit, power = parse_unit_power(text)
    if power != 1:
        raise UserError(f"the unit {text!r} belongs to a noise column, not a map. Check `column`.")
    return unit


MJY_PER_SR = parse_unit("MJy/sr")
