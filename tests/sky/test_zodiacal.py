"""The mission average of zodiacal light, against DIRBE's own software and in a band's map."""

import socket

import healpy
import numpy as np
import pytest
from helpers import band, configured, nested_map, random_alm, write_table

from dustsep import Band, Bandpass, UserError
from dustsep.sky import harmonics, zodiacal
from dustsep.sky.settings import Survey
from dustsep.workflows.inputs import resolved, source_of

PLANCK = Survey(elongation_deg=95, observer="l2")
SKY = 5 + nested_map(random_alm(24), 16)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it must work offline"))


def average(each, survey=PLANCK, fwhm_arcmin=0, nside=16):
    beam = harmonics.gaussian_beam(fwhm_arcmin, zodiacal.LMAX)
    return zodiacal.mission_average(each, survey, beam, nside)


def at_ecliptic(values, longitude, latitude):
    place = healpy.Rotator(coord="EG")(longitude, latitude, lonlat=True)
    return healpy.get_interp_val(values, *place, nest=True, lonlat=True)


@pytest.mark.parametrize(
    ("micron", "place", "elongation", "expected"),
    [(100, (334.586, -45.885), 88.7, 2.2408), (240, (11.527, -63.164), 80.5, 0.30136)],
)
def test_against_the_dirbe_prediction_software(micron, place, elongation, expected):
    """The values are for days 144 and 162 of 1990, from the table in zodipy's tests."""
    survey = Survey(elongation_deg=elongation, dates=("1990-04-01", "1990-08-01"))
    values = average(Band("b", 299792.458 / micron), survey, nside=128)
    assert at_ecliptic(values, *place) == pytest.approx(expected, rel=0.005)


def test_a_year_is_the_mean_of_its_two_halves():
    halves = [("2010-01-01", "2010-07-03"), ("2010-07-03", "2011-01-01")]
    first, second, year = (
        at_ecliptic(average(Band("b", 857), Survey(dates=dates), nside=128), 60, 40)
        for dates in (*halves, None)
    )
    assert abs(first / second - 1) > 0.03
    assert year == pytest.approx((first + second) / 2, rel=1e-3)


def test_the_spectrum_is_continuous_between_the_models():
    for edge in (100, 857, 299792.458 / 240):
        below, above = (average(Band("b", ghz)) for ghz in (edge * 0.9999, edge * 1.0001))
        assert below == pytest.approx(above, rel=2e-3)


def test_an_infrared_band_is_integrated_over_its_bandpass():
    ghz = np.linspace(2300, 2900, 31)
    wide = Band("b", 2998, bandpass=Bandpass.from_samples(ghz, np.ones(31)))
    low, middle, high = (average(Band("b", each)) for each in (2300, 2600, 2900))
    simpson = (low + 4 * middle + high) / 6
    assert average(wide) == pytest.approx(simpson / np.mean(2998 / ghz), rel=0.01)


def test_a_band_has_it_removed_in_its_own_unit_and_beam(tmp_path, prepared):
    light = average(Band("b", 857), fwhm_arcmin=600)
    per_mjy = Band("b", 857).conversion("MJy/sr", "K_CMB")
    file = write_table(tmp_path / "a.fits", {"I": (per_mjy * (SKY + light), "K_CMB")})
    entry = band(file, fwhm_arcmin=600, zodiacal_light="planck")
    group = prepared({"nside": 16, "bands": {"a": entry}}).main
    assert np.abs(light - average(Band("b", 857))).max() > 0.005
    assert group.band_map(0)[0] / per_mjy == pytest.approx(SKY, abs=1e-4)
    config, _ = configured("dataset=mine", config_dirs=[tmp_path / "conf"])
    native, _ = source_of(config.dataset).native("bands.a", None, 32)
    assert native.values / per_mjy == pytest.approx(SKY, abs=1e-4)
    with pytest.raises(UserError, match=r"bands\.a: zodiacal light is modelled only"):
        prepared(
            {
                "nside": 16,
                "bands": {
                    "a": entry | {"frequency_ghz": 2.8e5, "map": {"file": file, "unit": "MJy/sr"}}
                },
            }
        )
    with pytest.raises(UserError, match="must be planck, firas"):
        prepared({"nside": 16, "bands": {"a": entry | {"zodiacal_light": "wmap"}}})


@pytest.mark.parametrize(
    ("override", "horns"),
    [
        ("seed=0", 30),
        ("dataset.variables.zodiacal_light=null", 0),
        ("dataset.variables.map=npipe_zodicorr.fits", 0),
    ],
)
def test_it_is_never_removed_twice(tmp_path, override, horns):
    (tmp_path / "zodi_857.fits").touch()
    config, _ = configured("dataset=planck_pr4", f"dataset.root={tmp_path}", override)
    modelled = [name for name, each in resolved(config)[0].bands.items() if each.zodiacal_light]
    assert [sum(name.startswith(start) for name in modelled) for start in ("hfi", "firas")] == [
        horns,
        6,
    ]
