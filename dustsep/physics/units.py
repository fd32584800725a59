"""Read brightness units, as FITS headers and people spell them."""

import re
from dataclasses import dataclass
from typing import Literal

from dustsep.errors import UserError

UnitKind = Literal["K_CMB", "K_RJ", "MJy/sr"]

_KELVIN = re.compile(r"(micro|milli|mu|[nuµμm]?)k(cmb|thermo(?:dynamic)?|rj|antenna|ant|b)?", re.I)
_JANSKY = re.compile(r"([mkg]?)jy(?:/sr|/steradian|sr\^?-1|sr\*\*-1)", re.I)
_POWER = re.compile(r"(1/)?(.+?)(?:(?:\^|\*\*)?(-?2))?")
_KELVIN_PREFIX = {"": "", "m": "m", "milli": "m", "n": "n"}
_SCALES = {"": 1.0, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9}
_ADVICE = "Give `unit` as one of K_CMB, uK_CMB, mK_RJ, MJy/sr or the like."


@dataclass(frozen=True)
class Unit:
    """A brightness unit is `scale` times its `kind`, which is K_CMB, K_RJ or MJy/sr.

    `name` is its standard spelling. For example, uK_CMB has the kind K_CMB and the scale 1e-6.
    """

    kind: UnitKind
    scale: float
    name: str


def parse_unit_power(text: str) -> tuple[Unit, int]:
    """Read a unit that may be squared or inverted, as in a noise column, and return its power too.

    For example, "K_CMB^2" gives the unit K_CMB and the power 2. An unknown unit raises `UserError`,
    and so does an ambiguous one such as "K".
    """
    compact = re.sub(r"[\s_.,(){}\[\]$\\]", "", text.replace("²", "^2"))
    # In "MJy^2/sr^2" each factor carries the power.
    compact = re.sub(r"(?i)jy(?:\^|\*\*)?2(?:/sr(?:\^|\*\*)?2|sr\^?-2)$", "Jy/sr^2", compact)
    if match := _POWER.fullmatch(compact):
        power = int(match[3] or 1) * (-1 if match[1] else 1)
        if kelvin := _KELVIN.fullmatch(match[2]):
            if kelvin[2] is None:
                raise UserError(f"the unit {text!r} could be CMB or Rayleigh-Jeans. {_ADVICE}")
            prefix = _KELVIN_PREFIX.get(kelvin[1].lower(), "u")
            kind: UnitKind = "K_CMB" if kelvin[2][0].lower() in "ct" else "K_RJ"
            return Unit(kind, _SCALES[prefix], prefix + kind), power
        if jansky := _JANSKY.fullmatch(match[2]):
            if match[2].startswith("mj"):
                raise UserError(f"the unit {text!r} could be MJy or mJy. {_ADVICE}")
            prefix = {"K": "k", "g": "G"}.get(jansky[1], jansky[1])
            return Unit("MJy/sr", _SCALES[prefix] / 1e6, prefix + "Jy/sr"), power
    raise UserError(f"{text!r} is not a known brightness unit. {_ADVICE}")


def parse_unit(text: str) -> Unit:
    """Read a map's brightness unit, such as "uK_CMB" or "MJy/sr", and refuse any power of one."""
    unit, power = parse_unit_power(text)
    if power != 1:
        raise UserError(f"the unit {text!r} belongs to a noise column, not a map. Check `column`.")
    return unit


MJY_PER_SR = parse_unit("MJy/sr")
