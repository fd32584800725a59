"""Say what was read from a dataset's bandpass and beam files and of its Q and U, for `task=check`."""

from dustsep.sky.bandpass_files import describe_bandpass
from dustsep.sky.beams import describe_beam
from dustsep.sky.map_files import open_map
from dustsep.sky.noise_columns import noise_columns
from dustsep.sky.settings import AuxiliaryMap, BandFiles, FileDataset
from dustsep.sky.stokes_files import convention_of, map_columns


def describe_planes(dataset: FileDataset) -> list[str]:
    """Return a line on the columns and the convention of each polarised band."""
    lines, root = [], dataset.root
    for name, band in dataset.bands.items():
        found = map_columns(
            band.map, root, dataset.stokes != "I" and not band.nside and band.polarised
        )
        if "Q" not in found:
            continue
        stokes = "".join(plane for plane in dataset.stokes if plane in found)
        line = f"bands.{name}: {', '.join(str(found[plane]) for plane in stokes)}"
        line += f", in the {convention_of(band.map, root) or 'COSMO'} convention"
        if band.noise.file:
            own = open_map(band.map.model_copy(update={"column": found["Q"]}), root)
            columns = noise_columns(band.noise, own, root, stokes)
            used = [
                str(each)
                for key, each in columns.items()
                if each is not None and set(key) <= set(stokes)
            ]
            line += f", with noise from {', '.join(dict.fromkeys(used)) or 'one map of hits'}"
        lines.append(line)
    return lines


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
