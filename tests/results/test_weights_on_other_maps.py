"""`task=apply` and `apply_weights`: a fit's linear weights on other maps of its bands."""

import shutil

import healpy
import numpy as np
import pytest
import yaml
import zarr
from astropy.io import fits
from helpers import configured, write_table

import dustsep
from dustsep.app.weights import apply_weights
from dustsep.workflows.preparation import prepare

GHZ = (30, 44, 70, 100, 143, 217, 353, 402)
NSIDE, FILE_NSIDE = 4, 8
UNITS = {30: ("mK_CMB", 1e-3), 353: ("K_CMB", 1e-6)}  # the rest are in µK_CMB
MONOPOLE_Q, IAU_BAND, UNPOLARISED_BAND = 3.0, 100, 402


def write_bands(folder, maps, pattern="b{}.fits"):
    """Write maps in µK_CMB, over (band, IQU, pixel), in the units and conventions of the data."""
    folder.mkdir(parents=True, exist_ok=True)
    for ghz, planes in zip(GHZ, maps, strict=True):
        unit, factor = UNITS.get(ghz, ("uK_CMB", 1))
        planes = planes * factor * [[1], [1], [-1 if ghz == IAU_BAND else 1]]
        columns = {f"{s}_STOKES": (each, unit) for s, each in zip("IQU", planes, strict=True)}
        columns = dict(list(columns.items())[: 1 if ghz == UNPOLARISED_BAND else 3])
        convention = "IAU" if ghz == IAU_BAND else "COSMO"
        write_table(folder / pattern.format(ghz), columns, POLCCONV=convention)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, run):
    """An IQU fit of files with a hole, a gain, monopoles, patches and an unpolarised component."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    ghz, count = np.array(GHZ)[:, None, None], 12 * FILE_NSIDE**2
    x = 0.0479924 * ghz
    to_cmb = np.expm1(x / 2.7255) ** 2 / (x / 2.7255) ** 2 / np.exp(x / 2.7255)
    beta = np.repeat(random.uniform(1.4, 1.7, 12), count // 12)
    dust = (ghz / 353) ** (beta + 1) * np.expm1(0.0479924 * 353 / 20) / np.expm1(x / 20)
    sky = random.normal(0, 1, (3, 3, count)) * np.array([30, 60, 90])[:, None, None]
    maps = sky[0] + to_cmb * (dust * sky[1] + (ghz / 30) ** -3.0 * sky[2])
    maps[:, 0] += (to_cmb * (ghz / 30) ** -2.13)[:, 0] * random.uniform(50, 90, count)
    maps[GHZ.index(217)] *= 1.02
    maps[GHZ.index(143), :2] += [[7.0], [MONOPOLE_Q]]
    maps += random.normal(0, 1, maps.shape)
    maps[GHZ.index(70), :, :4] = np.nan
    write_bands(folder, maps)
    bands = {
        f"b{each}": {
            "frequency_ghz": each,
            "map": {"file": f"b{each}.fits", "trust_unit": True},
            "noise": {"rms": UNITS.get(each, ("", 1))[1]},
            "monopole": 0,
        }
        for each in GHZ
    }
    bands["b217"]["gain"] = 1.02
    bands["b143"] |= {"monopole": 7.0, "monopole_q": MONOPOLE_Q}
    (folder / "conf/dataset").mkdir(parents=True)
    dataset = {"root": str(folder), "nside": NSIDE, "stokes": "IQU", "bands": bands}
    (folder / "conf/dataset/mine.yaml").write_text(yaml.safe_dump(dataset, sort_keys=False))
    model = (
        "model=polarised",
        "model.components.dust.fit={beta:{nside:1},T:false}",
        "model.components.sync.fit.beta=false",
        "model.components.freefree={sed:freefree}",
        "model.products={single_dust:[],spectra:null}",
    )
    tree = run("dataset=mine", "mask=full", *model, config_dir=folder / "conf")
    return folder, tree, tree.attrs["config"]["output"]


def read(path):
    return np.atleast_2d(healpy.read_map(path, field=None, nest=True))


def assert_same_maps(found, maps, name):
    np.testing.assert_array_equal(np.isnan(found), np.isnan(maps[name]))
    assert np.nanmax(np.abs(found - maps[name]) / maps[f"{name}_rms"]) < 0.01, name


def test_the_data_give_the_fits_own_maps(cli, fitted):
    folder, tree, output = fitted
    job = (f"apply.maps={folder}/{{band}}.fits", "apply.subtract=true", "apply.name=data")
    assert cli("task=apply", f"output={output}", *job)[::2] == (0, "")
    for name in ("cmb", "dust", "sync", "freefree"):
        planes = read(f"{output}/applied/data/{name}.fits")
        assert len(planes) == (1 if name == "freefree" else 3)
        for values, suffix in zip(planes, ("", "_q", "_u"), strict=False):
            assert_same_maps(values, tree["maps"], name + suffix)
    header = fits.getheader(f"{output}/applied/data/dust.fits", 1)
    keys = ("POLCCONV", "TTYPE3", "TUNIT3", "NU_REF")
    assert [header[key] for key in keys] == ["COSMO", "U_STOKES", "uK_RJ", 353]


def test_each_set_of_a_pure_cmb_gives_that_cmb_and_no_foreground(cli, fitted, tmp_path):
    output, gains = fitted[2], np.where(np.equal(GHZ, 217), 1.02, 1)[:, None, None]
    skies = np.random.default_rng(1).normal(0, 50, (2, 3, 12 * FILE_NSIDE**2))
    for number, cmb in enumerate(skies):
        write_bands(tmp_path / "sims", gains * cmb, f"b{{}}_0{number}.fits")
    status, said, _ = cli("task=apply", f"output={output}", "apply.maps=sims/{band}_{set}.fits")
    assert status == 0
    assert "Nothing was subtracted" in said
    found = np.array([read(f"{output}/applied/0{number}/cmb.fits") for number in range(2)])
    means = skies.reshape(2, 3, -1, 4).mean(axis=-1)
    np.testing.assert_allclose(found[:, 0], means[:, 0], atol=0.01)
    # Averaging turns Q and U to a common direction, which mixes them a little, and most near a pole.
    assert np.std(found[:, 1:] - means[:, 1:]) < 0.35 * means.std()
    for name in ("dust", "sync", "freefree"):
        assert np.abs(read(f"{output}/applied/01/{name}.fits")).max() < 0.02
    (tmp_path / "sims/b44_01.fits").unlink()
    status, _, error = cli("task=apply", f"output={output}", "apply.maps=sims/{band}_{set}.fits")
    assert status == 2
    assert "b44_01.fits is missing" in error


def test_arrays_of_a_cmb_and_of_noise(fitted):
    _, tree, output = fitted
    units = np.array([UNITS.get(ghz, ("", 1))[1] for ghz in GHZ])[:, None, None]
    random = np.random.default_rng(2)
    cmb = random.normal(0, 50, (3, 12 * NSIDE**2))
    maps = tree["best/gain"].values[:, None, None] * units * cmb
    maps[-1, 1:] = maps[GHZ.index(70), :, 0] = maps[0, 1, 5] = (
        np.nan
    )  # the data lack all but the last
    found = apply_weights(output, maps)
    cmb[:, 5] = np.nan
    np.testing.assert_allclose([found[n] for n in ("cmb", "cmb_q", "cmb_u")], cmb, atol=1e-3)
    noise = apply_weights(output, units * random.normal(0, 0.5, (20, *maps.shape)))
    assert noise["cmb_u"].dims == ("set", "pixel")
    assert float((noise["cmb_u"] / tree["maps/cmb_u_rms"]).std()) == pytest.approx(1, abs=0.07)
    with pytest.raises(dustsep.UserError, match=r"shape \(8, 3, 192\)"):
        apply_weights(output, maps.swapaxes(0, 1))


def test_moved_files_are_found_and_changed_ones_are_refused(cli, fitted, tmp_path):
    folder, _, output = fitted
    shutil.copytree(folder, tmp_path / "moved")
    job = ("task=apply", f"output={output}", "apply.maps=moved/{band}.fits", "apply.name=moved")
    assert "dataset.root" in cli(*job, "dataset.root=nowhere")[2]
    assert cli(*job, "dataset.root=moved")[0] == 0
    fits.setval(tmp_path / "moved/b44.fits", "OBSERVER", value="another", ext=1)
    status, _, error = cli(*job, "dataset.root=moved")
    assert status == 2
    assert "dataset.bands.b44.map.file has changed" in error


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        ((), "apply.maps="),
        (("apply.maps=one.fits",), "needs {band}"),
        (("apply.maps=no/{set}/{band}.fits",), "no file has a name like"),
        (("apply.bands.b31=x.fits",), "apply.bands.b31 is not a band"),
        (("apply.bands.b30=x.fits",), "apply.bands.b44 is missing"),
    ],
)
def test_mistakes_are_named(cli, fitted, overrides, naming):
    status, _, error = cli("task=apply", f"output={fitted[2]}", *overrides)
    assert status == 2
    assert naming in error


def test_intensity_with_templates_lines_gains_and_shifts(run, cli, cache, tmp_path):
    job = ("dataset.nside=8", "grid=single", "dataset.bands.hfi217_1.shift=0.003")
    job += (
        "grid.polish=false",
        "model.products={single_dust:[],varying_rivals:false,spectra:null}",
    )
    tree = run(*job)
    output, group = tree.attrs["config"]["output"], prepare(*configured(cache, *job)).main
    data = np.array([group.band_map(index)[0] for index in range(len(group.bands))])
    found = apply_weights(output, data, subtract=True)
    assert {"cold", "hot", "co10"} <= set(found)
    for name in found:
        assert_same_maps(found[name].values, tree["maps"], name)
    for band, values in zip(group.bands, data, strict=True):
        write_table(tmp_path / f"{band.name}.fits", {"T": (values, band.unit.name)})
    assert (
        cli("task=apply", f"output={output}", "apply.maps={band}.fits", "apply.subtract=true")[0]
        == 0
    )
    assert_same_maps(read(f"{output}/applied/cold.fits")[0], tree["maps"], "cold")
    gain = zarr.open_array(f"{output}/result.zarr/best/gain")
    gain[0] *= 1.1
    with pytest.raises(dustsep.UserError, match="do not give the maps"):
        apply_weights(output, data)
