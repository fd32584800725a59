"""Which maps each of a run's mixtures is fitted to: a pair's, or all bands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.populations.axes import (
    dust_frequencies,
    frequency_names,
    intensity_maps,
    members_of,
    usual_reference,
)
from dustsep.populations.conditional.likelihood import MAX_BANDS
from dustsep.populations.settings import Mixture, Multiband, SkyMixture
from dustsep.results.store import pair_name
from dustsep.sky.layers import MapInfo

MULTIBAND = "multiband"


class Target(NamedTuple):
    """The maps of one mixture."""

    axes: list[str]  # the reference first
    pair: tuple[str, str] | None

    @property
    def name(self) -> str:
        """Its name in the result."""
        return pair_name(*self.pair) if self.pair else MULTIBAND

    @property
    def title(self) -> str:
        """Its name in a message."""
        if not self.pair:
            return f"{', '.join(self.axes[1:])} against {self.axes[0]}"
        return " × ".join(self.pair) + f" given {self.axes[0]}" * (self.axes[0] != self.pair[0])


def _members(
    model: SkyMixture, name: str, bands: Sequence[Band], maps: Mapping[str, MapInfo]
) -> list[int]:
    if not model.is_polarised:
        return members_of(name, bands, intensity_maps(maps))
    try:
        return members_of(name, bands, {})
    except UserError:
        raise UserError(
            f"{name} is no band or frequency with Q and U, and a mixture in Q and U takes no other "
            f"map. Choose from {', '.join(frequency_names(bands))}."
        ) from None


def _usual_polarised_pairs(bands: Sequence[Band]) -> list[tuple[str, str]]:
    """Pair the reference with the two frequencies below it."""
    ghz = dust_frequencies(bands, polarised=True)
    if len(ghz) < 2:
        raise UserError("fewer than two frequencies have mostly dust in Q and U. Give model.pairs.")
    reference = usual_reference(ghz)
    return [(reference, name) for name in reversed(ghz) if name != reference][:2]


def _all_bands(model: Multiband, bands: Sequence[Band]) -> Target:
    usual = dust_frequencies(bands, polarised=model.is_polarised)
    names = [*(model.bands or usual), *filter(None, [model.reference])]
    with concerning("model.bands"):
        members = {name: _members(model, name, bands, {}) for name in names}
        used = [band for each in members.values() for band in each]
        if len(set(used)) < len(used) or not 3 <= len(members) <= MAX_BANDS + 1:
            raise UserError(f"name 3 to {MAX_BANDS + 1} bands or frequencies, which share no band.")
    ghz = {name: bands[each[0]].frequency_ghz for name, each in members.items()}
    reference = model.reference or usual_reference(ghz)
    return Target(sorted(ghz, key=lambda name: (name != reference, ghz[name])), None)


def _pair(
    model: Mixture, pair: tuple[str, str], bands: Sequence[Band], maps: Mapping[str, MapInfo]
) -> Target:
    """Two bands are fitted given the reference band, as x's own scatter would bias their slope."""
    with concerning("model.pairs"):
        members = [set(_members(model, name, bands, maps)) for name in pair]
        if members[0] & members[1]:
            raise UserError(
                f"{' and '.join(pair)} share a band, so their noise is not independent."
            )
    ghz = dust_frequencies(bands)
    if not (model.use_reference and model.likelihood != "paper" and all(members) and ghz):
        return Target(list(pair), pair)
    reference = usual_reference(ghz)
    horns = set(members_of(reference, bands, {}))
    reference = next(
        (name for name, own in zip(pair, members, strict=True) if own & horns), reference
    )
    return Target(list(dict.fromkeys([reference, *pair])), pair)


def targets_of(
    model: SkyMixture, bands: Sequence[Band], maps: Mapping[str, MapInfo]
) -> dict[str, Target]:
    """Return the mixtures of a model by their names, or refuse maps that do not suit it."""
    if isinstance(model, Multiband):
        return {MULTIBAND: _all_bands(model, bands)}
    assert isinstance(model, Mixture)
    pairs = model.pairs or _usual_polarised_pairs(bands)
    return {pair_name(*pair): _pair(model, pair, bands, maps) for pair in pairs}
