"""Say what was read from a dataset's bandpass and beam files, for `task=check`."""

from dustsep.sky.bandpass_files import describe_bandpass
from dustsep.sky.beams import describe_beam
from dustsep.sky.settings import AuxiliaryMap, BandFiles, FileDataset


def describe_tables(dataset: FileDataset) -> list[str]:
    """Return a line for each bandpass file and each beam file."""
    lines = [
        f"bands.{name}.bandpass: {describe_bandpass(band.bandpass, band.frequency_ghz, dataset.root)}"
        for name, band in dataset.bands.items()
        if band.bandpass
    ]
    owners: dict[str, BandFiles | AuxiliaryMap] = {
        **{f"bands.{name}": band for name, band in dataset.bands.items()},
        **{f"maps.{name}": entry for name, entry in dataset.maps.items()},
    }
    return lines + [
        f"{key}.beam: {describe_beam(owner.beam, dataset.root)}"
        for key, owner in owners.items()
        if owner.beam
    ]
