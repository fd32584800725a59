"""The one table of what later releases found to be wrong in the results of earlier ones."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from xarray import DataTree

Release = tuple[int, ...]


class KnownFault(NamedTuple):
    """A result has this fault if it is from before `mended_in` and `affects` is true of it."""

    mended_in: Release
    affects: Callable[["DataTree"], bool]
    subject: str  # completes "... from before dustsep 0.3.0"
    harm: str


def _mixtures(tree: "DataTree") -> list["DataTree"]:
    pairs = tree.children["mixture"].children.values() if "mixture" in tree.children else ()
    return [*pairs, *([tree.children["multiband"]] if "multiband" in tree.children else [])]


def _has_mixtures(tree: "DataTree") -> bool:
    return any("ln_evidence" in node.data_vars for node in tree.subtree)


def _has_native_fit_less_noisy_maps(tree: "DataTree") -> bool:
    if "native" not in tree.children:
        return False
    dataset = tree.attrs["config"]["dataset"]
    subtracted = {name for band in dataset["bands"].values() for name in band.get("subtract", ())}
    return any(dataset["maps"][name].get("noise") for name in subtracted)


def _has_firas_files(tree: "DataTree") -> bool:
    bands = tree.attrs["config"]["dataset"].get("bands", {}).values()
    return "low_resolution" in tree.children and any(
        band.get("map", {}).get("format") == "firas" for band in bands
    )


KNOWN_FAULTS = (
    KnownFault(
        (0, 2, 0),
        _has_native_fit_less_noisy_maps,
        "This native fit is",
        "Its errors leave out the noise of the subtracted maps, so they are too small.",
    ),
    KnownFault(
        (0, 3, 0),
        lambda tree: "best" in tree.children,
        "This component fit is",
        "Its best point may not be the minimum, and its errors leave out faults of the model, so "
        "they can be far too small.",
    ),
    KnownFault(
        (0, 4, 0),
        _has_mixtures,
        "This mixture is",
        "Its likelihood and tests could bias slopes and claim populations that are not there, and "
        "it has no verdict.",
    ),
    KnownFault(
        (0, 4, 0),
        lambda tree: "single_dust" in tree.children,
        "The maps in /single_dust are",
        "They held the other components fixed, and are wrong where the dust's spectrum varies.",
    ),
    KnownFault(
        (0, 4, 0),
        _has_firas_files,
        "This fit to FIRAS files is",
        "It left the zodiacal light in them.",
    ),
)


def _release_of(tree: "DataTree") -> Release | None:
    """Return the oldest release that fitted any part of a result, or None if nothing tells.

    Earlier releases put their own version on a run that they resumed, so its content counts too.
    """
    stated = re.findall(r"\d+", tree.attrs["versions"].get("dustsep", ""))[:3]
    releases = [tuple(map(int, stated))] if stated else []
    if any("verdict" not in node.attrs for node in _mixtures(tree)):
        releases.append((0, 3, 0))
    if "best" in tree.children and "parameter_error" not in tree.children["best"]:
        releases.append((0, 2, 0))
    return min(releases, default=None)


def known_faults(tree: "DataTree") -> list[str]:
    """Return a few sentences for each fault that this result is known to have."""
    release = _release_of(tree)
    return [
        f"{fault.subject} from before dustsep {'.'.join(map(str, fault.mended_in))}. {fault.harm} "
        "Run it again into a new `output` before you quote it."
        for fault in KNOWN_FAULTS
        if release and release < fault.mended_in and fault.affects(tree)
    ]
