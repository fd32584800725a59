"""Each fault of `dataset=sim`, as the difference between skies with and without it."""

import json

import healpy
import numpy as np
import pytest
from astropy import constants, units
from helpers import configured

from dustsep.errors import UserError
from dustsep.simulate.skies import observation_of

DUST_PARAMETERS = {"near_scale", "halpha_scale"} | {
    f"{dust}_{key}" for dust in ("cold", "hot", "near", "halpha") for key in ("T", "beta")
}
FAULTS = {
    "parameter_scatter": 0.03,
    "template_scale": 0.1,
    "bandpass_shift": 0.003,
    "cib": 1,
    "noise_knee": 10,
    "template_error": 0.1,
}
KELVIN_PER_GHZ = (constants.h * units.GHz / constants.k_B).to_value("K")


def observation(*overrides, nside=8, **faults):
    overrides += tuple(f"dataset.faults.{key}={value}" for key, value in faults.items())
    return observation_of(configured(f"dataset.nside={nside}", *overrides)[0].dataset)


def reseeded(sky, count):
    return [observation_of(sky.settings.model_copy(update={"seed": n})) for n in range(count)]


def values(sky, key):
    return sky.observed(key).values.astype(float)


def added(faulty, clean, band):
    return values(faulty, f"bands.{band}") - values(clean, f"bands.{band}")


def spectrum(nested):
    return healpy.anafast(healpy.reorder(nested, n2r=True), iter=1)


def mean_over_modes(ratio, low, high):
    return np.average(ratio[low:high], weights=2 * np.arange(low, high) + 1)


def dust_intensity(ghz, temperature, beta):
    return ghz ** (3 + beta) / np.expm1(KELVIN_PER_GHZ * ghz / temperature)


def test_without_faults_the_truth_is_as_stated():
    sky = observation()
    stated = sky.settings.truth.model_dump()["components"]
    assert sky.truth()["components"] == stated
    assert sky.true_parameters()["cold_T"] == stated["cold"]["T"]
    assert set(sky.truth()["band_shift"].values()) == {0}


def test_the_ten_dust_parameters_scatter_independently():
    stated = observation().true_parameters()
    skies = [sky.true_parameters() for sky in reseeded(observation(parameter_scatter=0.03), 400)]
    assert {key for key in stated if skies[0][key] != stated[key]} == DUST_PARAMETERS
    pulls = np.array([[sky[key] / stated[key] - 1 for key in DUST_PARAMETERS] for sky in skies])
    np.testing.assert_allclose(pulls.T @ pulls / len(skies) / 0.03**2, np.eye(10), atol=0.25)


def test_the_nearby_dust_is_too_bright_or_too_faint():
    scales = [
        sky.true_parameters()["near_scale"] for sky in reseeded(observation(template_scale=0.1), 12)
    ]
    assert sorted(set(scales)) == pytest.approx([0.9, 1.1])


def test_the_sky_is_made_with_the_true_parameters():
    faulty = observation(parameter_scatter=0.03, template_scale=0.1)
    truth = faulty.true_parameters()
    stated = observation(
        *(
            f"dataset.truth.components.{key.replace('_', '.')}={truth[key]}"
            for key in DUST_PARAMETERS
        )
    )
    for band in ("hfi353_1", "firas2081"):
        assert not added(faulty, stated, band).any()
        assert added(faulty, observation(), band).all()


def test_each_horn_has_its_own_shift_and_the_fit_is_not_told():
    faulty, clean = observation(bandpass_shift=0.003), observation()
    horns = [name for name in clean.settings.bands if name.startswith("hfi")]
    shifts = np.array([[sky.true_shift(name) for name in horns] for sky in reseeded(faulty, 20)])
    assert shifts.std() == pytest.approx(0.003, rel=0.1)
    assert len(np.unique(shifts)) == shifts.size
    assert faulty.true_shift("firas857") == 0
    assert not added(faulty, clean, "firas857").any()
    given, unmoved = (sky.layer("bands.hfi217_1").about.bandpass for sky in (faulty, clean))
    np.testing.assert_array_equal(given.ghz, unmoved.ghz)


@pytest.mark.parametrize("band", ["hfi217_3", "hfi545_1"])
def test_dust_co_and_the_cmb_are_seen_through_the_shifted_bandpass(band):
    absent = ("cold", "near", "halpha", "freefree", "co10", "co32")
    sky = observation(
        *(f"~dataset.truth.components.{name}" for name in absent),
        "dataset.kinematic_quadrupole=false",
        "dataset.noise_scale=1e-9",
        f"dataset.bands.{band}.monopole=0",
        bandpass_shift=0.02,
    )
    layer, hot = sky.observed(f"bands.{band}"), sky.settings.truth.components["hot"]
    ghz = layer.about.bandpass.ghz * (1 + sky.true_shift(band))
    passed = layer.about.bandpass.transmission

    def mjy_per_kelvin(ghz):
        return (1 * units.K).to_value("MJy/sr", units.brightness_temperature(ghz * units.GHz))

    x = KELVIN_PER_GHZ * ghz / 2.7255
    cmb = mjy_per_kelvin(ghz) * x**2 * np.exp(x) / np.expm1(x) ** 2
    dust = dust_intensity(ghz, hot.T, hot.beta) / dust_intensity(545, hot.T, hot.beta)
    line_ghz = 230.538
    line_width_ghz = line_ghz / constants.c.to_value("km/s")
    power = {
        "cmb": 1e-6 * np.trapezoid(passed * cmb, ghz),
        "hot": 1e-6 * mjy_per_kelvin(545) * np.trapezoid(passed * dust, ghz),
        "co21": np.interp(line_ghz, ghz, passed, 0, 0) * mjy_per_kelvin(line_ghz) * line_width_ghz,
    }
    calibrator = cmb if layer.about.unit.name == "K_CMB" else layer.about.frequency_ghz / ghz
    expected = sum(each * sky.sky[name].astype(float) for name, each in power.items())
    expected /= np.trapezoid(passed * calibrator, ghz)
    np.testing.assert_allclose(layer.values, expected, rtol=1e-5, atol=1e-7 * expected.std())


@pytest.fixture(scope="module")
def cib():
    """The CIB alone in MJy/sr, at single frequencies."""
    bands = [
        f"dataset.bands.at{ghz}={{frequency_ghz:{ghz},unit:MJy/sr,depth:1e-3}}"
        for ghz in (217, 545, 857)
    ]
    faulty, clean = observation(*bands, nside=128, cib=1), observation(*bands, nside=128)
    return {band: added(faulty, clean, band) for band in ("at217", "at545", "at857", "firas857")}


def test_the_cib_has_plancks_power_and_no_monopole(cib):
    power = spectrum(1e6 * cib["at857"])
    ell = np.arange(len(power))
    # Averaging over a square pixel keeps this much, to second order.
    power /= np.exp(-ell * (ell + 1) * healpy.nside2pixarea(128) / 12)
    relative = power * ell / (2.9e5 * 187)
    assert mean_over_modes(relative, 170, 205) == pytest.approx(1, abs=0.05)
    assert mean_over_modes(relative, 60, 100) == pytest.approx(1, abs=0.08)
    assert mean_over_modes(relative, 2, 10) < 0.5
    assert abs(cib["at857"].mean()) < 1e-3 * cib["at857"].std()


def test_the_cib_is_redshifted_and_has_no_single_spectrum(cib):
    def colour(redshift):
        rest_ghz = np.array([217, 857]) * (1 + redshift)
        return np.divide(*dust_intensity(rest_ghz, 24.4 * (1 + redshift) ** 0.36, 1.75))

    assert colour(1.5) < cib["at217"].std() / cib["at857"].std() < colour(3)
    _, near, far = np.corrcoef([cib["at857"], cib["at545"], cib["at217"]])[0]
    assert 0.7 < far < 0.95 < near < 0.995


def test_firas_sees_the_same_cib_through_its_beam(cib):
    smooth = healpy.smoothing(healpy.reorder(cib["at857"], n2r=True), np.radians(7), iter=1)
    expected = healpy.ud_grade(smooth, 16, order_in="RING", order_out="NESTED")
    assert (cib["firas857"] - expected).std() < 0.05 * expected.std()


def test_the_cib_scales_in_rms():
    once, twice = (added(observation(cib=level), observation(), "hfi545_1") for level in (1, 2))
    np.testing.assert_allclose(twice, 2 * once, atol=1e-3 * once.std())


@pytest.fixture(scope="module")
def drifts():
    """Each horn's correlated noise over its stated rms."""
    faulty, clean = observation(nside=32, noise_knee=10), observation(nside=32)
    assert not added(faulty, clean, "firas857").any()
    maps = []
    for horn in range(1, 9):
        ours, white = (sky.observed(f"bands.hfi217_{horn}") for sky in (faulty, clean))
        np.testing.assert_array_equal(ours.variance, white.variance)
        maps.append((ours.values - white.values) / np.sqrt(white.variance, dtype=float))
    return np.array(maps)


def test_correlated_noise_equals_white_noise_at_the_knee(drifts):
    power = np.mean([spectrum(each) for each in drifts], axis=0) / healpy.nside2pixarea(32)
    relative = power * (np.arange(len(power)) / 10) ** 1.5
    assert mean_over_modes(relative, 2, 13) == pytest.approx(1, abs=0.2)
    assert mean_over_modes(relative, 20, 40) == pytest.approx(1, abs=0.15)
    assert np.abs(np.corrcoef(drifts) - np.eye(len(drifts))).max() < 0.4


def test_correlated_noise_is_striped_along_ecliptic_meridians(drifts):
    longitude, latitude = np.random.default_rng(0).uniform([0, -30], [360, 30], (2000, 2)).T
    to_galactic = healpy.Rotator(coord="EG")

    def at(east, north):
        place = to_galactic(longitude + east, latitude + north, lonlat=True)
        return drifts[:, healpy.ang2pix(32, *place, nest=True, lonlat=True)]

    assert (at(4, 0) - at(0, 0)).var() > 1.4 * (at(0, 4) - at(0, 0)).var()


def test_only_the_given_template_is_wrong_and_on_scales_of_degrees():
    faulty, clean = observation(nside=32, template_error=0.1), observation(nside=32)
    error = values(faulty, "maps.near") / values(clean, "maps.near") - 1
    assert (error.mean(), error.std()) == pytest.approx((0, 0.1), abs=0.006)
    power = spectrum(error)
    variance_below = np.cumsum((2 * np.arange(len(power)) + 1) * power) / (4 * np.pi)
    assert 15 < np.searchsorted(variance_below, error.var() / 2) < 35
    assert not added(faulty, clean, "hfi857_1").any()
    np.testing.assert_array_equal(values(faulty, "maps.halpha"), values(clean, "maps.halpha"))


def test_the_files_hold_what_the_fit_is_given_and_the_truth_what_it_is_not(cli, tmp_path):
    faults = [f"dataset.faults.{key}={value}" for key, value in FAULTS.items()]
    assert cli("task=simulate", "dataset.nside=8", *faults, "output=sky")[::2] == (0, "")
    sky, truth = observation(**FAULTS), json.loads((tmp_path / "sky/truth.json").read_text())
    for key, value in sky.true_parameters().items():
        component, parameter = key.split("_")
        assert truth["components"][component][parameter] == value
    assert truth["band_shift"] == {name: sky.true_shift(name) for name in sky.settings.bands}
    for key in ("bands.hfi353_2", "maps.near"):
        written = healpy.read_map(tmp_path / f"sky/maps/{key.replace('.', '_')}.fits", nest=True)
        np.testing.assert_array_equal(written, values(sky, key))
    ghz = np.loadtxt(tmp_path / "sky/bandpasses/hfi353_2.txt")[:, 0]
    np.testing.assert_allclose(ghz, observation().about("bands.hfi353_2").bandpass.ghz)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset.faults.cib=-1"], "faults.cib"),
        (["dataset.faults.parameter_scatter=3"], "faults.parameter_scatter"),
        (["dataset.faults.knee=10"], "faults.knee"),
        (
            ["dataset.faults.template_scale=0.1", "~dataset.truth.components.near"],
            "with a template",
        ),
    ],
)
def test_a_fault_that_cannot_be_made_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        observation(*overrides)
