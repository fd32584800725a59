"""Draw the components' polarisation, and what the model leaves in each band's Q and U."""

from collections.abc import Iterator

import numpy as np
from matplotlib.colors import Normalize
from xarray import Dataset, DataTree

from dustsep.report.drawing import Picture, picture
from dustsep.report.polarised_findings import polarised_components, with_frequency
from dustsep.report.sky_figures import displayed, map_figure, residual_figure
from dustsep.settings import Array
from dustsep.sky.stokes import plane_name


def _planes(maps: Dataset, name: str, suffix: str = "") -> Array:
    return np.array([displayed(maps[plane_name(name, plane) + suffix]) for plane in "QU"])


def _cmb_pictures(maps: Dataset, name: str, region: Array) -> Iterator[Picture]:
    planes, unit = _planes(maps, name), maps[plane_name(name, "Q")].units
    shown = np.abs(planes[:, region][np.isfinite(planes[:, region])])
    top = float(np.percentile(shown, 99.5)) if shown.any() else 1.0
    for plane, values in zip("QU", planes, strict=True):
        yield picture(
            f"map_{plane_name(name, plane)}",
            f"The CMB's {plane}, in HEALPix's convention. It should look alike all over the sky, but "
            "for its noise: any structure that follows the Galaxy is foreground that was left in.",
            map_figure(f"{name} {plane}", values, unit, (Normalize(-top, top), "RdBu_r")),
        )
    if f"{plane_name(name, 'Q')}_rms" in maps:
        rms = _planes(maps, name, "_rms")
        yield picture(
            f"map_{name}_p_rms",
            "The error of the CMB's Q or U in one pixel of the fit. It rises where the noise does, and "
            "where bright foregrounds make the errors of the fitted spectra matter.",
            map_figure(f"error of {name} Q and U", np.hypot(*rms) / np.sqrt(2), unit),
        )


def polarised_pictures(tree: DataTree) -> list[Picture]:
    """Return pictures of each component's polarised intensity, and of the CMB's Q, U and error."""
    maps, pictures = tree["maps"].to_dataset(), list[Picture]()
    for name, law in polarised_components(tree).items():
        if law["sed"] == "cmb":
            pictures += _cmb_pictures(maps, name, displayed(tree["masks"].dataset["region"]) > 0.5)
        label, unit = with_frequency(name, law), maps[plane_name(name, "Q")].units
        pictures.append(
            picture(
                f"map_{name}_p",
                f"The polarised intensity √(Q² + U²) of {label}. Noise adds to it, so where it is "
                "no larger than the error of Q and U, it shows the noise.",
                map_figure(f"{label}: P", np.hypot(*_planes(maps, name)), unit),
            )
        )
    return pictures


def polarised_residual_pictures(tree: DataTree) -> list[Picture]:
    """Return a picture of every band's residual in Q, and one in U."""
    if "polarised_residuals" not in tree.children:
        return []
    node = tree["polarised_residuals"].to_dataset().load()
    return [
        picture(
            f"residuals_{plane.lower()}",
            f"Each band's {plane} less the model's. A good fit leaves only noise, which is fainter in "
            "the bands that weigh most. A pattern in one band points to that band, and one along the "
            "Galaxy in many to the model's spectra.",
            residual_figure(node[plane.lower()], node["noise_rms"], f"{plane} residual"),
        )
        for plane in "QU"
    ]
