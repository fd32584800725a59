"""Find the columns of a noise file by their usual names."""

from itertools import combinations

from dustsep.errors import UserError
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.map_files import FileMap
from dustsep.sky.settings import Noise
from dustsep.sky.stokes_files import column_key, find_columns, lacks_polarisation, usual_map_names

_WORDS = {  # that stand before or after the planes' letters in a column's name
    "variance": "COV|COVARIANCE|VAR|VARIANCE",
    "rms": "RMS|SIGMA|SIG|STD|STDDEV|ERR|ERROR",
    "inverse_variance": "IVAR|INVVAR|INVCOV|INV|WEIGHT|WEIGHTS|W",
    "hits": "HITS|NOBS",
}
_HITS = "HITS?|NHITS?|NOBS"
_MATRIX_NAMES = {"Q": "M11", "QU": "M12", "U": "M22"}
_SHARED_COLUMN = "They may name one column; if it is the intensity's, `scale_qu` is usually 1.414."


def _usual_names(noise: Noise, is_maps_file: bool) -> dict[str, str]:
    """Return a regular expression for the column of each plane and pair, by the noise's `kind`."""
    if noise.files is not None:
        return usual_map_names()
    words, usual = _WORDS[str(noise.kind)], {}
    for plane, as_map in usual_map_names().items():
        names = [f"{plane}{plane}?({words})", f"({words}){plane}{plane}?"]
        names += [2 * plane] * (noise.kind != "rms") + [as_map] * (not is_maps_file)
        usual[plane] = "|".join(names + [_HITS] * (noise.kind == "hits" and plane == "I"))
    for pair in map("".join, combinations("IQU", 2)) if noise.kind != "rms" else ():
        usual[pair] = f"{pair}({words})?|({words}){pair}"
    if noise.kind == "hits":
        usual |= {entry: f"{usual[entry]}|{name}" for entry, name in _MATRIX_NAMES.items()}
    return usual


def noise_columns(
    noise: Noise, of: FileMap | None, root: str | None, stokes: str
) -> dict[str, str | int | None]:
    """Return the column of each plane and pair in the `file` of the noise of the map `of`."""
    is_maps_file = of is not None and resolve_path(str(noise.file), root) == of.path
    found = find_columns(noise, root, _usual_names(noise, is_maps_file))
    if "Q" not in found and noise.kind == "hits":
        return dict.fromkeys(stokes, found.get("I"))
    if "Q" not in found:
        raise lacks_polarisation(noise, root, _SHARED_COLUMN * (noise.files is None))
    if "I" in stokes and "I" not in found:
        raise UserError(f"{noise.file} has no column with a usual name for I. Give `column`.")
    if "I" in stokes and ("IQ" in found) != ("IU" in found):
        lacking = column_key("IU" if "IQ" in found else "IQ")
        raise UserError(f"{noise.file} has only one of IQ and IU. Give `{lacking}`.")
    return dict(found)


def with_intensity_column(noise: Noise, root: str | None) -> Noise:
    """Return the settings of an intensity's noise, with its column if that has a usual name."""
    if noise.column is not None or noise.file is None or noise.kind not in _WORDS:
        return noise
    usual = {"I": _usual_names(noise, is_maps_file=True)["I"]}
    return noise.model_copy(update={"column": find_columns(noise, root, usual).get("I")})
