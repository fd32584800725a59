"""The exported Stokes maps and PySM model, against `task=predict`."""

import csv
import tomllib
from pathlib import Path

import h5py
import healpy
import numpy as np
import pytest
from astropy import constants, units
from astropy.io import fits

GHZ = (23.0, 95.0, 353.0, 600.0)
BANDS = [f"predict.bands.b{ghz:g}={{frequency_ghz:{ghz},unit:uK_RJ}}" for ghz in GHZ]
PATCHES = (
    "model.components.dust.fit={beta:{nside:2},T:{nside:1}}",
    "model.components.sync.fit.beta.nside=1",
)
CONSTANT = (
    "model.components.dust.fit={beta:false,T:false}",
    "model.components.sync.fit.beta=false",
)
BARE_FIT = (
    "grid=single",
    "grid.polish=false",
    "model.products={single_dust:[],varying_rivals:false,spectra:null}",
)
RUNS = {
    "varying": ("dataset.stokes=QU", "dataset.instrument=so_sat", *PATCHES),
    "constant": (
        "dataset.stokes=IQU",
        *CONSTANT,
        "model.products={single_dust:[],varying_rivals:false}",
        "model.components.sync.curvature=-0.05",
        "model.components.ame={sed:spinning_dust}",
    ),
}


@pytest.fixture(scope="module", params=RUNS)
def exported(request, run):
    """A fit that has been exported, and whose whole sky has been predicted."""
    tree = run("model=polarised", "dataset.nside=8", "mask=full", *RUNS[request.param])
    output = tree.attrs["config"]["output"]
    run("task=export", f"output={output}")
    run("task=predict", f"output={output}", "predict.components=all", *BANDS)
    return tree, Path(output)


def read(path, field=0):
    values = healpy.read_map(path, field=field, dtype=float)
    return np.where(np.abs(values) < 1e30, values, np.nan)


def twin_emission(config, nside, ghz):
    """What PySM 3.4's classes make of a config, in µK_RJ, written after their source."""

    def value(entry):
        if isinstance(entry, str) and not entry.endswith("GHz"):
            return healpy.ud_grade(healpy.read_map(entry, dtype=float), nside)
        return units.Quantity(entry).value

    kelvin = (constants.h * units.GHz / constants.k_B).to_value("K")
    total = np.zeros((3, 12 * nside**2))
    for entry in tomllib.loads(config.read_text()).values():
        kind, ratio = entry["class"], ghz / value(entry.get("freq_ref_I", 1))
        if kind == "CMBMap":
            x = kelvin * ghz / 2.7255
            scaling = x**2 * np.exp(x) / np.expm1(x) ** 2
        elif kind == "ModifiedBlackBody":
            x = kelvin * ghz / value(entry["map_mbb_temperature"])
            scaling = (
                ratio ** (value(entry["map_mbb_index"]) + 1) * np.expm1(x / ratio) / np.expm1(x)
            )
        elif kind == "SpDust":
            slid = ghz * value(entry["freq_ref_peak"]) / value(entry["freq_peak"])
            table = np.loadtxt(entry["emissivity"], unpack=True)
            scaling = np.interp(slid, *table) / np.interp(slid / ratio, *table) / ratio**2
        else:
            bend = np.log(ghz / value(entry["freq_curve"])) if kind == "CurvedPowerLaw" else 0
            index = value(entry["map_pl_index"]) + bend * value(entry.get("spectral_curvature", 0))
            scaling = ratio**index
        for row, plane in enumerate("I" if kind == "SpDust" else "IQU"):
            total[row] += scaling * value(entry[f"map_{plane}"])
    return total


def pysm_emission(config, nside, ghz):
    pysm3 = pytest.importorskip("pysm3")
    return pysm3.Sky(nside=nside, component_config=str(config)).get_emission(ghz * units.GHz).value


@pytest.mark.parametrize("emission", [twin_emission, pysm_emission])
def test_pysm_reproduces_the_prediction(exported, emission):
    tree, folder = exported
    is_known, stokes = read(folder / "export/pysm/known.fits") == 1, tree["maps"].attrs["stokes"]
    assert is_known.all() == (stokes == "IQU")  # the other sky is a patch
    for ghz in GHZ:
        predicted = read(folder / f"predicted/b{ghz:g}.fits", None)
        found = emission(folder / "export/pysm/sky.toml", 8, ghz)
        np.testing.assert_array_equal(np.isfinite(predicted).all(axis=0), is_known)
        assert np.isfinite(found).all()
        assert not found[: -len(stokes)].any()
        predicted, found = predicted[:, is_known], found[-len(stokes) :, is_known]
        floor = 1e-5 * np.median(np.abs(predicted))
        np.testing.assert_allclose(found, predicted, rtol=1e-4, atol=floor)
    text = (folder / "export/pysm/sky.toml").read_text()
    assert ("The fit has no I" in text) == ("known.fits is 0" in text) == (stokes == "QU")
    assert "cmb" not in tomllib.loads((folder / "export/pysm/foregrounds.toml").read_text())


def test_stokes_maps_have_their_convention_and_units(exported):
    tree, folder = exported
    stokes, maps = tree["maps"].attrs["stokes"], tree["maps"]
    for name, suffix, unit in (("dust", "", "uK_RJ"), ("cmb", "_rms", "uK_CMB")):
        path = folder / f"export/maps/{name}_{stokes.lower()}{suffix}.fits"
        header = fits.getheader(path, 1)
        assert [header[key] for key in ("POLCCONV", "POLAR", "COMPNAME")] == ["COSMO", True, name]
        for number, plane in enumerate(stokes, 1):
            assert (header[f"TTYPE{number}"], header[f"TUNIT{number}"]) == (f"{plane}_STOKES", unit)
        u = healpy.reorder(read(path, len(stokes) - 1), r2n=True)
        np.testing.assert_array_equal(u, maps[f"{name}_u{suffix}"])
    header = fits.getheader(folder / "export/maps/dust_u.fits", 1)
    assert [header[key] for key in ("POLCCONV", "NU_REF", "TUNIT1")] == ["COSMO", 353, "uK_RJ"]


def test_spectra_are_tables(exported):
    node, folder = exported[0]["spectra/dust"], exported[1] / "export/spectra/dust"
    with (folder / "mode_ell.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == node["cl"].size
    for row in rows:
        stored = node["cl"].sel(mode=row["mode"], ell=float(row["ell"]))
        assert float(row["cl [uK_RJ^2]"]) == stored
    with h5py.File(folder / "bandpower_window.h5") as file:
        np.testing.assert_array_equal(file["bandpower_window"], node["bandpower_window"])


def test_the_choice_of_components(exported, cli):
    tree, folder = exported
    job = ("task=predict", f"output={folder}", "predict.bands.c={frequency_ghz:353,unit:uK_RJ}")

    def predicted_q(*choice):
        assert cli(*job, *choice)[::2] == (0, "")
        return healpy.reorder(read(folder / "predicted/c.fits", ["Q_STOKES"]), r2n=True)

    dust, sync = predicted_q(), predicted_q("predict.components=sync")
    np.testing.assert_allclose(dust, tree["maps/dust_q"], rtol=1e-6)
    both = predicted_q("predict.components=foregrounds")
    np.testing.assert_allclose(both, dust + sync, rtol=1e-5, atol=1e-6)
    assert np.nanstd(sync) > 1e-4
    status, _, error = cli(*job, "predict.components=[dust,warm]")
    assert status == 2
    assert "has no warm" in error


def test_what_pysm_has_no_class_for_is_named(cli):
    assert cli("dataset.nside=8", *BARE_FIT, "report=false", "output=run")[0] == 0
    said = cli("task=export", "output=run")[1]
    assert "leaves out co10, co21, co32" in said
    assert "no Q or U" in said
    model = tomllib.loads(Path("run/export/pysm/sky.toml").read_text())
    band = "predict.bands.b={frequency_ghz:90,unit:uK_RJ}"
    assert (
        cli("task=predict", "output=run", band, f"predict.components=[{','.join(model)}]")[0] == 0
    )
    found = twin_emission(Path("run/export/pysm/sky.toml"), 8, 90.0)
    np.testing.assert_allclose(found[0], read("run/predicted/b.fits"), rtol=1e-4, atol=1e-4)
    assert model["freefree"]["class"] == "SpDust"
