"""Read a map's ordering, frame and nside, in the many ways that FITS headers spell them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from dustsep.errors import UserError
from dustsep.settings import MAX_NSIDE
from dustsep.sky import sphere
from dustsep.sky.fits_tables import header_value

_ORDERINGS = {"RING": "RING", "NEST": "NESTED", "NESTED": "NESTED"}
_FRAMES = {
    **dict.fromkeys(("G", "GAL", "GALACTIC", "GALACTICAL"), "galactic"),
    **dict.fromkeys(("C", "CEL", "CELESTIAL", "ICRS", "FK5", "RADEC", "RA", "DEC"), "equatorial"),
    **dict.fromkeys(("Q", "EQ", "EQU", "EQUAT", "EQUATORIAL"), "equatorial"),
    **dict.fromkeys(("E", "ECL", "ECLIP", "ECLIPTIC", "ECLIPTICAL"), "ecliptic"),
}
_FRAME_KEYWORDS = ("COORDSYS", "SKYCOORD", "COORD", "COORDS", "COORDTYP", "CSYS", "FRAME")
_FILLER = re.compile(r"COORD[A-Z]*|SYSTEM|FRAME|SCHEME|ORDER(ING)?|HEALPIX|J?2000(\.0*)?")
_PLACEHOLDERS = ("", "unknown", "none", "n/a", "undefined", "null")


def stated(value: object) -> str | None:
    """Return a keyword's value as text, or None if it is a placeholder such as "unknown"."""
    # Python leaves b'...' around bytes that were written with str().
    text = re.sub(r"^b?'(.*)'$", r"\1", str(value).strip()).strip()
    return None if text.lower() in _PLACEHOLDERS else text


def _first_stated(hdus: Any, table: Any, *keywords: str) -> str | None:
    values = (stated(hdu.header.get(keyword)) for hdu in (table, hdus[0]) for keyword in keywords)
    return next(filter(None, values), None)


def _meaning(key: str, text: str | None, meanings: Mapping[str, str]) -> str:
    """Return what all the words of `text` agree on, as in "Celestial (equatorial) coordinates"."""
    words = re.findall(r"[A-Z0-9.]*[A-Z0-9]", (text or "").upper())
    found = {meanings.get(word) for word in words if not _FILLER.fullmatch(word)}
    if len(found) == 1 and (meaning := found.pop()):
        return meaning
    problem = f"does not state its {key}" if text is None else f"has the unknown {key} {text!r}"
    raise UserError(f"{problem}. Give `{key}`: {' or '.join(dict.fromkeys(meanings.values()))}.")


def ordering_of(hdus: Any, table: Any, given: str | None) -> str:
    """Return "RING" or "NESTED", as the user has `given` it or else as the header says."""
    text = _first_stated(hdus, table, "ORDERING")
    if (text or "").upper() in ("NUNIQ", "UNIQ", "RANGE") or table.header.get("TTYPE1") == "UNIQ":
        raise UserError(
            "is a multi-order (NUNIQ) HEALPix map. Flatten it to one nside, and save it with "
            "healpy.write_map."
        )
    return _meaning("ordering", given or text, _ORDERINGS)


def frame_of(hdus: Any, table: Any, given: str | None, default: str | None = None) -> str:
    """Return "galactic", "equatorial" or "ecliptic", as `given` or else as the header says."""
    text = given or _first_stated(hdus, table, *_FRAME_KEYWORDS) or default
    is_epoch_alone = (text or "").upper() == "J2000"
    frame = "equatorial" if is_epoch_alone else _meaning("frame", text, _FRAMES)
    equinox = header_value(hdus, table, "EQUINOX") or ""
    if not given and frame != "galactic" and "1950" in equinox:
        raise UserError(
            f"is {frame} at the equinox of 1950, which is 0.7° from J2000. Rotate it to Galactic "
            "coordinates; or, if the header is wrong, give `frame`."
        )
    return frame


def stated_convention(hdus: Any, table: Any) -> str | None:
    """Return what the header says of the sign of U, under either spelling of its keyword."""
    return _first_stated(hdus, table, "POLCCONV", "POLCONV")


def convention_of(text: str | None) -> str | None:
    """Return "COSMO" or "IAU" for what a header or the user says, or None if nothing is said."""
    if (text or "").upper() == "HEALPIX":
        return "COSMO"
    return _meaning("convention", text, {"COSMO": "COSMO", "IAU": "IAU"}) if text else None


def stated_nside(text: str) -> int:
    """Return the value of an NSIDE keyword, which must be a power of two within the limit."""
    try:
        nside = int(float(text))
    except (ValueError, OverflowError):
        raise UserError(f"has NSIDE = {text!r} in its header, which is no number.") from None
    if nside > MAX_NSIDE:
        raise UserError(f"has nside {nside}, and the limit is {MAX_NSIDE}.")
    if nside < 1 or nside & (nside - 1):
        raise UserError(
            f"has nside {nside}, which is not a power of two. HEALPix allows that only in RING "
            "order, and dustsep works in NESTED. Resample the map to a power of two."
        )
    return nside


def nside_of(text: str | None, count: int) -> int:
    """Return the nside of a whole map of `count` values, whose NSIDE keyword, if any, is `text`."""
    nside = math.isqrt(count // 12) if text is None else stated_nside(text)
    if not count or count != sphere.pixel_count(nside):
        claim = f", but its header says nside {nside}" if text else ""
        raise UserError(f"is not a whole HEALPix map: its column has {count} values{claim}.")
    return stated_nside(str(nside))
