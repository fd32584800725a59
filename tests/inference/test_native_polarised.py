"""`sampler=cg` in Q and U from end to end, against simulated truth and skies that healpy draws."""

import healpy
import numpy as np
import pytest
import yaml
from helpers import configured, random_alm, write_table

from dustsep import Band
from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust, FreeFree
from dustsep.simulate.skies import observation_of
from dustsep.sky import harmonics, sphere

NSIDE, LMAX, RMS, OUTPUT_FWHM = 8, 16, 0.01, 1200
BEAMS = {30: 900, 70: 700, 100: 700, 143: 500, 217: 400, 353: 400, 545: 400}  # by frequency
INDICES = ("dust.fit.beta", "dust.fit.T", "sync.fit.beta")
SIMULATED = (
    "model=polarised",
    "sampler=cg",
    "dataset.nside=16",
    *(f"model.components.{index}=false" for index in INDICES),
    *(f"dataset.foregrounds.{index.replace('.fit', '')}_rms=0" for index in INDICES),
)


def test_the_cmbs_q_and_u_match_the_truth_within_their_noise(run, cache):
    job = (
        *SIMULATED,
        "dataset.uneven_noise=true",
        "dataset.bands.lb40.fwhm_arcmin=600",
        "dataset.bands.lb119.fwhm_arcmin=300",
        "dataset.bands.lb337.gain=fit",
        "dataset.bands.lb337.true_gain=1.02",
        "sampler.components.cmb.fwhm_arcmin=600",  # the common beam, which the truth has
    )
    native = run(*job, "sampler.map_draws=4")["native"]
    truth = observation_of(configured(cache, *job)[0].dataset).true_maps()
    for name in ("cmb_q", "cmb_u"):
        noise = (native[f"draws/{name}"] - native[name]).std()
        assert np.sqrt(np.mean((native[name] - truth[name][0]) ** 2)) / noise == pytest.approx(
            1, abs=0.15
        )
        assert truth[name][0].std() > 20 * noise
    modes = 6 * (33**2 - 4)
    assert native["chi2"].sum() == pytest.approx(
        native["band_pixels"].sum().item() - modes, rel=0.02
    )
    fitted = native.to_dataset().sel(band="lb337")
    assert abs(fitted["gain"] - 1.02) < 4 * fitted["gain_rms"]
    assert "cmb" not in native
    assert native["iterations"] <= 8


def observed(seed, fwhm):
    """A sky's NESTED I, Q and U through a Gaussian beam, by healpy."""
    beams = healpy.gauss_beam(np.radians(fwhm / 60), LMAX, pol=True).T[:3]
    pixel = harmonics.pixel_window(NSIDE, LMAX)
    windows = beams * [pixel, *[harmonics.polarised_window(pixel)] * 2]
    alms = [healpy.almxfl(random_alm(LMAX, 3 * seed + n), w) for n, w in enumerate(windows)]
    return healpy.reorder(healpy.alm2map(alms, NSIDE), r2n=True)


def stokes_table(path, maps, unit):
    columns = {f"{plane}_STOKES": (row, unit) for plane, row in zip("IQU", maps, strict=False)}
    return {"file": write_table(path, columns, POLCCONV="COSMO")}


@pytest.fixture(scope="module")
def from_files(run, tmp_path_factory):
    """The CMB and unpolarised free-free are free; one dust template has Q and U, and one has not.

    The 545 GHz band has no Q and U, and all the others lack them in a hole. One band has a polarised
    map to subtract, one a gain, and two have monopoles of Q or U.
    """
    root, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    laws = {
        "cmb": Cmb(),
        "ff": FreeFree(),
        "dust": Dust(T=20, beta=1.5),
        "cold": Dust(T=11, beta=2),
    }
    planes = {"cmb": 1, "ff": np.c_[[1, 0, 0]], "dust": 1, "cold": np.c_[[1, 0, 0]]}
    hole, bands = sphere.directions(NSIDE)[:, 0] > 0.97, {}
    for ghz, fwhm in BEAMS.items():
        response = Instrument([Band("band", ghz, "uK_RJ")]).mixing_matrix(laws)[0]
        maps = sum(
            10 * response[n] * planes[name] * observed(n, fwhm) for n, name in enumerate(laws)
        )
        maps *= 1.05 if ghz == 353 else 1
        maps += observed(5, fwhm) * (ghz == 143) + np.c_[[0, ghz == 70, ghz == 217]] * 0.5
        maps += RMS * random.normal(size=maps.shape)
        maps[1:, hole] = np.nan
        bands[f"b{ghz}"] = {
            "frequency_ghz": ghz,
            "fwhm_arcmin": fwhm,
            "map": stokes_table(root / f"{ghz}.fits", maps[: 1 if ghz == 545 else 3], "uK_RJ"),
            "noise": {"rms": RMS},
            "monopole": 0,
        }
    bands["b545"]["polarised"] = False
    bands["b353"]["gain"] = "fit"
    bands["b143"]["subtract"] = ["extra"]
    bands["b70"]["monopole_q"] = bands["b217"]["monopole_u"] = 0.5
    given = {
        "dust": 10 * observed(2, 200),
        "cold": 10 * observed(3, 200)[:1],
        "extra": observed(5, 200),
    }
    maps = {
        name: stokes_table(root / f"{name}.fits", rows, "uK_RJ")
        | {"fwhm_arcmin": 200, "polarised": len(rows) > 1}
        for name, rows in given.items()
    }
    components = {
        name: law.model_dump(exclude_defaults=True) | {"sed": law.sed} for name, law in laws.items()
    }
    components["dust"] |= {"template": "dust", "polarised": True, "fit": {"scale": False}}
    components["cold"] |= {"template": "cold", "fit": {"scale": False}}
    dataset = {"root": str(root), "nside": NSIDE, "stokes": "IQU", "bands": bands, "maps": maps}
    for group, content in {
        "dataset": dataset,
        "model": {"kind": "components", "components": components},
    }.items():
        (root / group).mkdir()
        (root / group / "mine.yaml").write_text(yaml.safe_dump(content))
    job = (
        "dataset=mine",
        "model=mine",
        "sampler=cg",
        "grid=single",
        "grid.polish=false",
        "mask=full",
    )
    job += (f"sampler.components.cmb.fwhm_arcmin={OUTPUT_FWHM}", "sampler.map_draws=0")
    return run(*job, config_dir=root)["native"], hole


def test_files_of_every_kind_are_fitted_to_their_noise(from_files):
    native, _ = from_files
    assert (native["chi2"] / native["band_pixels"]).max() < 1.1
    assert native["gain"].sel(band="b353") == pytest.approx(1.05, abs=1e-4)
    assert list(native["component"].values) == ["cmb", "ff", "cmb_q", "cmb_u"]
    for name, truth in zip(("cmb", "cmb_q", "cmb_u"), 10 * observed(0, OUTPUT_FWHM), strict=True):
        assert np.nanmax(np.abs(native[name] - truth)) < 2 * RMS


def test_a_hole_in_q_and_u_leaves_the_intensity_whole(from_files):
    native, hole = from_files
    assert native["cmb"].notnull().all()
    assert native["cmb_q"][hole].isnull().all()
    assert native["cmb_u"].notnull().mean() > 0.8


@pytest.mark.parametrize(
    ("override", "message"),
    [("prior.power=1", "`prior_e` and `prior_b`"), ("lmax=1", "no less than ℓ = 2")],
)
def test_settings_that_do_not_suit_q_and_u_are_refused(run, override, message):
    with pytest.raises(UserError, match=message):
        run(*SIMULATED, "task=check", f"sampler.components.cmb.{override}")
