"""The header cards that say what an exported map is: its unit, its beam and its emission law."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dustsep.results.layout import BAND_UNIT, stokes_of

if TYPE_CHECKING:
    from xarray import DataArray, DataTree

Cards = dict[str, tuple[str | float, str]]  # by keyword, a value and its comment

_COMPONENT_NODES = ("maps", "map_draws", "native", "kept")


def unit_of(node: "DataTree", stored: "DataArray", place: Mapping[Any, int]) -> str:
    """Return the unit of the map at `place` in a variable, or "" if it has none or it is unknown."""
    unit = str(stored.units)
    if unit == BAND_UNIT:
        unit = str(node.dataset[BAND_UNIT].values[place["band"]])
    # The result has a phrase, such as "the tracer's", where one variable holds several units.
    return "" if unit == "1" or unit.startswith("the ") else unit


def _parameter_values(node: "DataTree", place: Mapping[Any, int]) -> dict[str, float]:
    """Return the parameters at which a component's map was made, named like `cold_T`."""
    tree, top = node.root, node.path.split("/")[1]
    if top == "kept":
        about = tree[f"scans/{node.name}"].attrs.get("about", {})
        return about | {dim: float(node.dataset[dim][index]) for dim, index in place.items()}
    if "best" not in tree.children:  # the run is unfinished
        return {}
    best = tree.children["best"].dataset
    values = {name: float(best[name]) for name in best["parameter"].values}
    if top == "map_draws":  # the joint sampler makes each map at one of its draws
        posterior = tree["posterior"].to_dataset()
        draw, chain = divmod(place["draw"], posterior.sizes["chain"])
        drawn = posterior.isel(chain=chain, draw=draw % posterior.sizes["draw"])
        values |= {name: float(drawn[name]) for name in values if name in drawn}
    return values


def _component(node: "DataTree", name: str) -> str:
    """Return the component that a map such as `dust`, `dust_q` or `dust_u_rms` would belong to."""
    name = name.removesuffix("_rms")
    is_plain = name in node.root.attrs["config"]["model"].get("components", {})
    return name if is_plain or stokes_of(node.root) == "I" else re.sub("_[qu]$", "", name)


def _law_cards(node: "DataTree", name: str, place: Mapping[Any, int]) -> Cards:
    laws, component = (
        node.root.attrs["config"]["model"].get("components", {}),
        _component(node, name),
    )
    law = laws.get(component)
    if law is None or node.path.split("/")[1] not in _COMPONENT_NODES:
        return {}
    cards: Cards = {"COMPNAME": (component, ""), "SED": (law["sed"], "")}
    if ghz := law.get("reference_ghz", law.get("frequency_ghz")):
        cards["NU_REF"] = (ghz, "[GHz] reference frequency")
    if law.get("template"):
        cards["TEMPLATE"] = (law["template"], "")
    values = _parameter_values(node, place)
    for key in law:
        if "pixel" in getattr(node.data_vars.get(f"{component}_{key}"), "dims", ()):
            cards[f"SED_{key.upper()}"] = (f"{component}_{key}", "it varies, as in this map")
        elif math.isfinite(value := values.get(f"{component}_{key}", math.nan)):
            cards[f"SED_{key.upper()}"] = (value, "already applied" if key == "scale" else "")
    return cards


def map_cards(node: "DataTree", name: str = "") -> Cards:
    """Return the cards for the beam of a node's map, and for the convention of any Q and U."""
    arcmin = node.attrs.get("fwhm_by_map", {}).get(name, node.attrs.get("fwhm_arcmin"))
    beam: Cards = {"FWHM": (arcmin / 60, "[deg] FWHM of the Gaussian beam")} if arcmin else {}
    return beam | ({"POLCCONV": ("COSMO", "")} if "Q" in stokes_of(node.root) else {})


def cards_of(node: "DataTree", name: str, place: Mapping[Any, int]) -> Cards:
    """Return the cards for the map at `place` in a variable: `map_cards`, and its law's if any."""
    return map_cards(node, name) | _law_cards(node, name, place)
