"""Names in the result that its writers and its readers must agree on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xarray import DataTree

BAND_UNIT = "band_unit"  # the `units` of what is in each band's own unit, and the variable to read
OWN_UNIT = "the parameter's"  # the `units` of an array over parameters

REPORT_NAME, FIGURES = "report.html", "figures"  # beside the store, or in a sweep's folder
EXPORT = "export"  # the folder that `task=export` writes
SWEEP_TABLE, SWEEP_FIGURE = "sweep.csv", "sweep"

BY_BAND, BY_PARAMETER = ("band",), ("parameter",)

# These name variables and dimensions beside the components, so no component can have them.
RESERVED_NAMES = frozenset(
    {"chi2", "pixel", "draw", "draws", "band", "hot_share", "gain", "monopole", "component"}
    | {"lmax", "fwhm", "converged", "iterations", "residual"}
)


def stokes_of(tree: "DataTree") -> str:
    """Return the Stokes parameters of the dataset that a result is from: "I", "QU" or "IQU"."""
    stated = tree.attrs["config"].get("dataset", {}).get("stokes", "I")
    return str(tree.children["maps"].attrs.get("stokes", stated) if "maps" in tree else stated)
