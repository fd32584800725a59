"""The polarised skies, against healpy, formulas written out here, and their own files."""

import json

import healpy
import numpy as np
import pytest
from astropy import constants, units
from astropy.io import fits
from helpers import configured, write_table

from dustsep.errors import UserError
from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.simulate.skies import observation_of
from dustsep.sky.harmonics import pixel_window
from dustsep.workflows.preparation import prepare
from dustsep.workflows.simulation import simulate

KELVIN_PER_GHZ = (constants.h * units.GHz / constants.k_B).to_value("K")
SKY = ("dataset=sim_polarised", "dataset.nside=8")
ALL_THREE = "dataset.instrument=[litebird,so_sat,planck]"


def observation(*overrides, **keys):
    overrides += tuple(f"dataset.{key}={value}" for key, value in keys.items())
    return observation_of(configured(*SKY, *overrides)[0].dataset)


def truth_of(sky):
    return {name: values for name, (values, _) in sky.true_maps().items()}


def planes(truth, name, suffixes=("", "_q", "_u")):
    return np.array([truth[name + suffix] for suffix in suffixes], float)


def spectra(maps, lmax, other=None):
    """TT, EE, BB and TE of NESTED I, Q and U."""
    ring = [None if each is None else healpy.reorder(each, n2r=True) for each in (maps, other)]
    return healpy.anafast(*ring, lmax=lmax, iter=1)[:4]


def cmb_to_rj(ghz):
    x = KELVIN_PER_GHZ * ghz / 2.7255
    return x**2 * np.exp(x) / np.expm1(x) ** 2


def greybody(ghz, temperature, beta, reference):
    planck = np.expm1(KELVIN_PER_GHZ * reference / temperature)
    return (ghz / reference) ** (beta + 1) * planck / np.expm1(KELVIN_PER_GHZ * ghz / temperature)


def by_hand(truth, ghz):
    """The sky's I, Q and U in µK_RJ."""
    total = cmb_to_rj(ghz) * planes(truth, "cmb")
    total += planes(truth, "sync") * (ghz / 30) ** truth["sync_beta"]
    for name, reference in (("dust", 353), ("hot", 545), ("cold", 545)):
        if name in truth:
            indices = truth[f"{name}_T"], truth[f"{name}_beta"]
            total += planes(truth, name) * greybody(ghz, *indices, reference)
    return total


def test_the_table_has_the_known_features_of_the_spectra():
    ell = np.arange(6001)
    scalar, both = cmb_spectra(6000), cmb_spectra(6000, r=0.1, lensing=0.5)
    power = {mode: ell * (ell + 1) * each / 2 / np.pi for mode, each in scalar.items()}
    # Planck measured the first peak at ℓ = 220.6 and 5733 µK².
    assert (power["TT"].argmax(), power["TT"].max()) == pytest.approx((220.6, 5733), rel=0.005)
    assert np.sqrt(scalar["BB"][20]) * 10800 / np.pi == pytest.approx(4.7, rel=0.05)  # µK arcmin
    tensor = both["BB"] - 0.5 * scalar["BB"]
    assert tensor[80] * 80 * 81 / 2 / np.pi == pytest.approx(0.0065, rel=0.03)
    assert (both["TE"] ** 2 <= both["TT"] * both["EE"]).all()
    assert all(not each[:2].any() and each[2:].all() for each in scalar.values())


def test_the_table_is_what_camb_computes():
    camb = pytest.importorskip("camb")
    cosmology = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "tau": 0.0544, "ns": 0.9649}
    parameters = camb.set_params(**cosmology, As=2.1e-9, lmax=3500, lens_potential_accuracy=4)
    theirs = camb.get_results(parameters).get_lensed_scalar_cls(2500, "muK", raw_cl=True)
    np.testing.assert_allclose(list(cmb_spectra(2500).values())[:3], theirs.T[:3], rtol=0.01)


@pytest.mark.parametrize("real_beams", [False, True])
def test_the_cmb_has_its_spectra_through_the_reported_window(real_beams):
    wide = "dataset.bands.lb40.fwhm_arcmin=300"
    sky = observation(wide, nside=16, stokes="IQU", r=0.02, lensing=2, real_beams=real_beams)
    fwhm, count, ell = sky.realisation(0)[0].fwhm_arcmin, 60, np.arange(2, 33)
    assert fwhm == (300 if real_beams else None)
    beam = healpy.gauss_beam(np.radians((fwhm or 0) / 60), 32, pol=True).T[[0, 1, 1, 3]]
    window = beam * pixel_window(16, 32)
    found = np.mean([spectra(sky.cmb(n), 47)[:, :33] for n in range(count)], axis=0) / window**2
    tt, ee, bb, te = wanted = np.array(list(cmb_spectra(32, 0.02, 2).values()))[:, 2:]
    variance = np.array([2 * tt**2, 2 * ee**2, 2 * bb**2, tt * ee + te**2]) / (2 * ell + 1) / count
    pulls = (found[:, 2:] - wanted) / np.sqrt(variance)
    assert np.abs(pulls).max() < 4
    assert np.abs(pulls.sum(axis=1)).max() < 3.5 * np.sqrt(len(ell))


def test_r_adds_an_independent_tensor_field():
    sky = observation(nside=16)
    scalar, tensor = sky.cmb(3, 0), sky.cmb(3, 1) - sky.cmb(3, 0)
    np.testing.assert_allclose(sky.cmb(3, 0.04), scalar + 0.2 * tensor, atol=1e-6)
    np.testing.assert_array_equal(sky.cmb(3, 0.04), observation(nside=16, r=0.04).cmb(3))
    for other in (tensor, sky.cmb(4)):
        assert abs(np.corrcoef(np.diff(scalar).ravel(), np.diff(other).ravel())[0, 1]) < 0.08


@pytest.mark.parametrize("two_dusts", [False, True])
def test_bands_read_the_sky_of_the_formulas(two_dusts):
    sky = observation(
        ALL_THREE,
        f"dataset.foregrounds.two_dusts={two_dusts}",
        "dataset.bands.mine={frequency_ghz:600,depth_p:1,unit:uK_RJ,true_gain:1.1,monopole_u:3}",
        stokes="IQU",
        noise_scale=1e-9,
    )
    truth = truth_of(sky)
    assert ("hot_q" in truth, "dust_q" in truth) == (two_dusts, not two_dusts)
    mjy = (2 * constants.k_B * units.uK * (857 * units.GHz / constants.c) ** 2).to_value("MJy")
    wanted = {f"lb{ghz}": by_hand(truth, ghz) / cmb_to_rj(ghz) for ghz in (40, 140, 402)}
    wanted["mine"] = 1.1 * by_hand(truth, 600) + [[0], [0], [3]]
    wanted["planck857"] = mjy * by_hand(truth, 857) * [[1], [np.nan], [np.nan]]
    for name, values in wanted.items():
        np.testing.assert_allclose(sky.layer(f"bands.{name}").values, values, rtol=1e-5, atol=1e-4)


def test_a_bandpass_is_integrated_at_each_pixels_indices():
    wide = "dataset.bands.wide={frequency_ghz:200,edges_ghz:[150,250],depth_p:1.0e-9}"
    sky = observation(wide, nside=4, stokes="IQU")
    layer, truth = sky.layer("bands.wide"), truth_of(sky)
    ghz, transmission = layer.about.bandpass.ghz, layer.about.bandpass.transmission
    spectrum = np.stack([by_hand(truth, each) for each in ghz], axis=-1)
    power, of_cmb = (
        np.trapezoid(transmission * ghz**2 * t, ghz) for t in (spectrum, cmb_to_rj(ghz))
    )
    np.testing.assert_allclose(layer.values, power / of_cmb, rtol=1e-5, atol=1e-4)


def test_noise_has_the_published_depths_and_footprint():
    sky = observation(ALL_THREE, nside=16, stokes="IQU")
    side = healpy.nside2resol(16, arcmin=True)
    for name, depths in {
        "lb119": [4.58 / np.sqrt(2), 4.58, 4.58],
        "planck143": [0.55 * 60, 1.17 * 60, 1.17 * 60],
        "sat93": [2.6, 3.68, 3.68],
    }.items():
        layer = sky.layer(f"bands.{name}")
        np.testing.assert_allclose(np.sqrt(np.nanmax(layer.variance, 1)) * side, depths, rtol=1e-5)
    seen = np.flatnonzero(np.isfinite(layer.values).all(axis=0))
    assert len(seen) / 3072 == pytest.approx(0.1, abs=0.005)
    assert healpy.pix2ang(16, seen, nest=True, lonlat=True)[1].max() < -15


def test_litebird_is_as_deep_as_the_reference_files(data):
    sky = observation(nside=32)
    for name, band in sky.settings.bands.items():
        theirs = fits.getdata(data / "polarised" / f"{name[2:]}.fits")
        ours = sky.layer(f"bands.{name}").variance.mean()
        assert np.mean(theirs["QQ_COV"] + theirs["UU_COV"]) / 2 == pytest.approx(ours, rel=0.08)
        assert band.frequency_ghz == int(name[2:])


@pytest.mark.parametrize("dataset", ["sim_polarised", "sim"])
def test_uneven_noise_has_its_stated_covariance(dataset):
    uneven = ["dataset.uneven_noise=true"] * (dataset == "sim_polarised")
    key = "bands.lb100" if uneven else "bands.hfi100_1"
    layer, quiet = (
        observation(f"dataset={dataset}", *uneven, nside=32, stokes="IQU", noise_scale=scale).layer(
            key
        )
        for scale in (100, 1e-6)
    )
    white = (layer.values - quiet.values) / np.sqrt(layer.variance)
    np.testing.assert_allclose(white.std(axis=1), 1, atol=0.025)
    assert np.ptp(layer.variance[1]) > layer.variance[1].mean()
    assert layer.correlation[2].std() > 0.1
    for (first, second), stated in zip([(0, 1), (0, 2), (1, 2)], layer.correlation, strict=True):
        excess = white[first] * white[second] - stated
        assert abs(excess.mean()) < 0.035
        assert abs(excess @ stated) <= 4 * np.linalg.norm(stated)


def test_the_galaxy_is_like_the_real_one():
    truth = truth_of(observation(nside=64, stokes="IQU"))
    latitude = np.abs(healpy.pix2ang(64, np.arange(49152), nest=True, lonlat=True)[1])
    weight = np.sin(np.pi / 2 * np.clip((latitude - 12) / 10, 0, 1)) ** 2
    dust, sync = (planes(truth, name) * weight / weight.std(mean=0) for name in ("dust", "sync"))
    ell = np.arange(101)
    of_dust, of_sync, cross = (
        (spectra(a, 100, b) * ell * (ell + 1) / 2 / np.pi)[1:3]
        for a, b in ((dust, dust), (sync, sync), (dust, sync))
    )
    # Planck 2018 XI, on 71% of the sky: 315 µK_CMB² at ℓ = 80, and BB / EE = 0.53.
    assert of_dust[0, 60:].mean() / cmb_to_rj(353) ** 2 == pytest.approx(315, rel=0.35)
    assert of_dust[1, 20:].sum() / of_dust[0, 20:].sum() == pytest.approx(0.53, abs=0.08)
    assert 0.2 < of_sync[1, 20:].sum() / of_sync[0, 20:].sum() < 0.45
    assert (
        0.15 < cross[:, 10:].sum() / np.sqrt(of_dust[:, 10:].sum() * of_sync[:, 10:].sum()) < 0.35
    )
    power = np.hypot(truth["dust_q"], truth["dust_u"])
    assert power[latitude < 5].mean() > 5 * power[latitude > 45].mean()
    assert truth["dust_q"][latitude < 5].mean() > 0  # the field runs along the plane
    for name, mean, rms in (
        ("dust_beta", 1.54, 0.04),
        ("dust_T", 20, 1.5),
        ("sync_beta", -3, 0.06),
    ):
        assert (truth[name].mean(), truth[name].std()) == pytest.approx((mean, rms), rel=0.03)
        assert np.diff(truth[name].reshape(-1, 4)).std() < 0.3 * rms


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_two_dusts_have_their_shares_and_correlation(correlation):
    keys = f"{{two_dusts:true,hot_share:0.3,hot_cold_correlation:{correlation}}}"
    truth = truth_of(observation(nside=32, stokes="IQU", foregrounds=keys))
    assert truth["hot"].mean() / (truth["hot"] + truth["cold"]).mean() == pytest.approx(0.3)
    for name, value in {"hot_T": 30, "hot_beta": 1.75, "cold_T": 11, "cold_beta": 1.85}.items():
        assert (truth[name] == value).all()
    hot, cold = (np.diff(truth[f"{name}_u"] / truth[name]) for name in ("hot", "cold"))
    assert np.corrcoef(hot, cold)[0, 1] == pytest.approx(correlation, abs=0.06)


def test_a_realisation_redraws_only_the_cmb_and_the_noise():
    first, again, other = (observation(**keys) for keys in ({}, {"realisation": 1}, {"seed": 1}))
    for name, values in truth_of(first).items():
        assert np.array_equal(values, truth_of(again)[name]) == (not name.startswith("cmb"))
        assert not np.array_equal(values, truth_of(other)[name])
    layers = [each.layer("bands.lb100") for each in (first, again)]
    change = layers[1].values - first.cmb(1) - layers[0].values + first.cmb(0)
    assert np.mean(change**2 / layers[0].variance) == pytest.approx(2, rel=0.12)


def assert_same_groups(ours, theirs, tolerance=0.0):
    assert [band.name for band in ours.bands] == [band.name for band in theirs.bands]
    for key in ("stokes", "nside", "fwhm_arcmin", "noise_oversampling", "sky_oversampling"):
        assert getattr(ours, key) == pytest.approx(getattr(theirs, key))
    for mine, other in zip(ours.bands, theirs.bands, strict=True):
        for key in ("unit", "frequency_ghz", "gain", "monopole", "polarised_monopoles"):
            assert getattr(mine, key) == getattr(other, key)
    np.testing.assert_equal(ours.noise_windows, theirs.noise_windows)
    largest = np.abs(ours.planes).max(axis=(1, 4), keepdims=True)
    assert (np.abs(ours.planes - theirs.planes) <= tolerance * largest).all()
    np.testing.assert_allclose(ours.correlations, theirs.correlations, atol=tolerance)


FEW = (
    "dataset.instrument=planck dataset.bands.planck44=null dataset.bands.planck217.footprint=so_sat"
)
BEAMS = "dataset.real_beams=true dataset.bands.planck30.fwhm_arcmin=700"
JOBS = [
    f"{FEW} dataset.realisation=2 dataset.r=0.01",
    f"{FEW} dataset.stokes=I",
    f"{FEW} dataset.stokes=IQU dataset.uneven_noise=true dataset.bands.planck70.monopole_q=fit",
    f"{FEW} dataset.stokes=IQU dataset.uneven_noise=true {BEAMS}",
]


@pytest.mark.parametrize("job", JOBS)
def test_memory_the_cache_and_written_files_hold_the_same_maps(job, cache, tmp_path):
    config, context = configured(*SKY, *job.split(), cache, f"output={tmp_path}")
    group = prepare(config, context).main
    remembered, cmb = observation_of(config.dataset).realisation(config.dataset.realisation)
    assert_same_groups(group, remembered)
    simulate(config, context)
    read = configured("dataset=simulated", cache, config_dirs=[tmp_path / "conf"])
    assert_same_groups(group, prepare(*read).main, 1e-5)
    truth = fits.getdata(tmp_path / "truth.fits")
    name = "CMB" if group.stokes == "I" else "CMB_U"
    np.testing.assert_allclose(truth[name].ravel(), cmb[-1], rtol=1e-6)
    assert "SYNC_BETA" in truth.names
    assert json.loads((tmp_path / "truth.json").read_text())["r"] == config.dataset.r
    header = fits.getheader(tmp_path / "maps" / "bands_planck30.fits", 1)
    assert header.get("POLCCONV") == (None if group.stokes == "I" else "COSMO")


def test_real_beams_are_those_that_native_reports():
    sky = observation(*BEAMS.split(), instrument="planck", nside=16, stokes="IQU", noise_scale=1e-9)
    layer, window = sky.native("bands.planck30", None, 32)
    beam = healpy.gauss_beam(np.radians(700 / 60), 32, pol=True).T
    np.testing.assert_allclose(window, beam[0] * pixel_window(16, 32), rtol=1e-6)
    sharp = observation(instrument="planck", nside=16, stokes="IQU", noise_scale=1e-9)
    sharp = sharp.layer("bands.planck30").values.astype(float)
    ratios = spectra(layer.values.astype(float), 32)[1:3, 2:24] / spectra(sharp, 32)[1:3, 2:24]
    np.testing.assert_allclose(ratios, beam[1:3, 2:24] ** 2, rtol=0.03)


def galaxy_file(path, unit="mK_RJ", **cards):
    random = np.random.default_rng(0)
    columns = {
        f"{name}_{plane}": (random.normal(size=3072), unit)
        for name in ("DUST", "SYNC")
        for plane in "IQU"
    }
    for name, mean in {"DUST_BETA": 1.6, "DUST_T": 18, "SYNC_BETA": -2.9}.items():
        columns[name] = (random.normal(mean, 0.1, 3072), None)
    write_table(path, columns, **cards)
    return {name: values for name, (values, _) in columns.items()}


def test_a_file_replaces_the_galaxy(tmp_path, cache):
    path, job = tmp_path / "sky.fits", ("dataset.stokes=IQU", "dataset.noise_scale=1e-9", cache)
    job += (f"dataset.foregrounds.file={path}",)
    columns = galaxy_file(path, ORDERING="RING", POLCCONV="IAU")
    truth = truth_of(observation(*job))
    for name, factor in {"dust_T": 1, "sync_beta": 1, "dust_q": 1e3, "sync_u": -1e3}.items():
        wanted = factor * healpy.ud_grade(columns[name.upper()], 8, order_out="NESTED")
        equator = healpy.ring2nest(8, np.arange(368, 400))  # where a pixel's axes are parallel
        np.testing.assert_allclose(truth[name][equator], wanted[equator], atol=0.01 * abs(factor))
    first = prepare(*configured(*SKY, *job))
    wanted = by_hand(truth, 40)[2] / cmb_to_rj(40)
    np.testing.assert_allclose(first.main.band_map(0, plane=2)[0], wanted, rtol=1e-5)
    galaxy_file(path)
    second = prepare(*configured(*SKY, *job))
    assert second.path != first.path
    assert second.checksums["dataset.foregrounds.file"] not in first.checksums.values()
    with pytest.raises(UserError, match=r"foregrounds.file.*Lower dataset.nside"):
        truth_of(observation(*job, nside=32))
    for faulty, message in (({"unit": None}, "no unit"), ({"COORDSYS": "C"}, "Rotate")):
        galaxy_file(path, **faulty)
        with pytest.raises(UserError, match=message):
            simulate(*configured(*SKY, *job, f"output={tmp_path}/files"))
    assert not (tmp_path / "files").exists()


def test_a_files_q_and_u_are_averaged_as_a_field_with_spin(tmp_path):
    columns = galaxy_file(tmp_path / "sky.fits")
    longitude = healpy.pix2ang(16, np.arange(3072), nest=True)[1]
    columns |= {"DUST_Q": np.cos(2 * longitude), "DUST_U": -np.sin(2 * longitude)}  # one direction
    write_table(tmp_path / "sky.fits", {name: (each, "uK_RJ") for name, each in columns.items()})
    truth = truth_of(observation(f"dataset.foregrounds.file={tmp_path}/sky.fits", nside=4))
    at_the_pole = np.hypot(truth["dust_q"], truth["dust_u"])[healpy.ring2nest(4, np.arange(4))]
    np.testing.assert_allclose(at_the_pole, 1, atol=1e-3)


def test_bands_can_be_added_changed_and_dropped():
    bands = observation(
        "dataset.bands.lb40=null",
        "~dataset.bands.lb50",
        "dataset.bands.lb60.depth_p=5",
        "dataset.bands.high={frequency_ghz:600,depth_p:900}",
    ).settings.bands
    assert (len(bands), next(iter(bands)), list(bands)[-1]) == (14, "lb60", "high")
    assert (bands["lb60"].depth_p, bands["lb60"].frequency_ghz) == (5, 60)
    assert list(observation(instrument="planck").settings.bands)[-1] == "planck353"
    own = observation("dataset.bands.a={frequency_ghz:90,depth_p:1}", instrument="null")
    assert list(own.settings.bands) == ["a"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("dataset.instrument=wmap", "Choose from: litebird, so_sat, planck"),
        ("dataset.instrument=null", "none is left"),
        ("dataset.bands.lb40.nside=4", "Leave out its `nside`"),
        ("dataset.r=-0.1", "dataset.r"),
        ("dataset.bands.a.frequency_ghz=90", "depth_p"),
        ("dataset.instrument=null dataset.bands.a={frequency_ghz:90,depth_i:1}", "`depth_p` for Q"),
        ("dataset.foregrounds.hot.T=25", "without two_dusts"),
        ("dataset.foregrounds={two_dusts:true,dust:{T:25}}", "with two_dusts"),
        ("dataset.foregrounds={file:a.fits,sync:{beta_rms:0}}", "beside `file`"),
        ("dataset=sim_lines dataset.stokes=QU", "no Q and U"),
        ("dataset=sim_populations dataset.stokes=IQU", "no Q and U"),
        ("dataset=sim dataset.bands.firas857.polarised=true", "cannot be `polarised`"),
    ],
)
def test_mistakes_are_refused(job, message):
    with pytest.raises(UserError, match=message):
        observation(*job.split())


def test_the_default_sky_gains_q_and_u_and_keeps_its_intensity():
    job = ("dataset=sim", "dataset.bands.mine={frequency_ghz:300,unit:uK_RJ,depth:1.0e-9}")
    plain, sky = (observation(*job, nside=32, stokes=stokes) for stokes in ("I", "IQU"))
    for key in ("bands.hfi143_1", "bands.hfi545_1", "maps.cmb"):
        layer = sky.layer(key)
        np.testing.assert_array_equal(layer.values[0], plain.layer(key).values)
        assert np.isnan(layer.values[1:]).all() == ("545" in key)
    truth = truth_of(sky)
    wanted = cmb_to_rj(300) * planes(truth, "cmb")
    for name, indices in (("hot", (30, 1.75)), ("cold", (11, 1.85))):
        wanted += planes(truth, name) * greybody(300, *indices, 545)
    np.testing.assert_allclose(sky.layer("bands.mine").values[1:], wanted[1:], atol=1e-4)
    found, theory = spectra(planes(truth, "cmb"), 95), cmb_spectra(95)
    weights = theory["TE"][2:64] / (theory["TT"] * theory["EE"])[2:64] * np.arange(2, 64)
    assert found[3, 2:64] @ weights / (theory["TE"][2:64] @ weights) == pytest.approx(0.9, abs=0.2)


@pytest.mark.parametrize("job", ["dataset.stokes=IQU", "dataset.stokes=QU dataset.real_beams=true"])
def test_the_default_sky_reads_back_with_q_and_u(job, cache, tmp_path):
    horns = observation("dataset=sim").settings.bands
    few = [f"~dataset.bands.{name}" for name in horns if not name.endswith(("_1", "s857"))]
    config, context = configured("dataset.nside=8", *few, *job.split(), cache, f"output={tmp_path}")
    simulate(config, context)
    ours = prepare(config, context)
    theirs = prepare(*configured("dataset=simulated", cache, config_dirs=[tmp_path / "conf"]))
    assert ours.main.correlations.any()
    assert ours.groups.keys() == theirs.groups.keys()
    for name, group in ours.groups.items():
        assert_same_groups(group, theirs.groups[name], 1e-5)
    np.testing.assert_allclose(ours.main.map("cmb_u"), theirs.main.map("cmb_u"), atol=1e-5)
