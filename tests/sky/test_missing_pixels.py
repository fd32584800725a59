"""Markers of missing pixels that no header declares are found, and real values are left alone."""

import healpy
import numpy as np
import pytest
from astropy.io import fits
from helpers import band, nested_map, random_alm, write_table

from dustsep.sky import sphere
from dustsep.sky.arrays import numbers
from dustsep.sky.map_files import open_map
from dustsep.sky.masks import read_mask
from dustsep.sky.settings import Source

NSIDE = 128  # the least at which a sample is not the whole map
COUNT = 12 * NSIDE**2
NOISE = np.random.default_rng(0).normal(size=COUNT)
SKY = np.exp(nested_map(random_alm(24), NSIDE)) + 0.1 * NOISE
UNSAMPLED = sphere.sample_parts(NSIDE)[5].stop + 3
HOLES = {
    "lone": [UNSAMPLED],
    "few": UNSAMPLED + np.arange(40),
    "most": np.arange(COUNT // 20, COUNT),
}


@pytest.fixture
def missing(tmp_path):
    """Writes a map, and returns the pixels that are read as missing, once they are counted right."""

    def missing(values, is_observed=False, **keys):
        write_table(tmp_path / "a.fits", {"I": (values, None)}, width=1024)
        source = Source(file=str(tmp_path / "a.fits"), **keys)
        file = open_map(source, is_observed=is_observed, is_read_whole=True)
        found = np.flatnonzero(np.isnan(file.read(slice(0, COUNT))))
        assert file.markers.pixel_count == len(found)
        return found

    return missing


def holed(values, where, marker, kind="f4"):
    values = values.astype(kind)
    values[HOLES[where]] = marker
    return values


@pytest.mark.parametrize("where", HOLES)
@pytest.mark.parametrize(
    "marker", [*(healpy.UNSEEN * np.array([2, -1, 1e-6, 1e-20])), 1e30, 1e20, -32768, -999.9]
)
def test_markers_in_any_map(missing, marker, where):
    assert np.array_equal(missing(holed(SKY, where, marker)), HOLES[where])


@pytest.mark.parametrize(
    ("values", "where", "marker", "kind"),
    [
        (1e20 * SKY, "lone", 1e30, "f4"),
        (1e20 * np.abs(SKY), "few", -999, "f4"),
        (1e-3 * SKY, "few", -32.768, "f4"),  # after a change of unit
        (1000 * NOISE, "few", -999, "f4"),  # within the map's range
        (SKY, "few", healpy.UNSEEN**2, "f8"),
        (100 * np.abs(SKY), "few", -32768, "i4"),
        (SKY > 1, "lone", -9999, "i4"),
    ],
)
def test_markers_at_any_scale(missing, values, where, marker, kind):
    assert np.array_equal(missing(holed(values, where, marker, kind)), HOLES[where])


@pytest.mark.parametrize("where", HOLES)
@pytest.mark.parametrize("values", [SKY, NOISE, 5 + NOISE, np.repeat(NOISE[: COUNT // 16], 16)])
def test_zeros_are_missing_only_in_an_observed_map(missing, values, where):
    values = holed(values, where, 0)
    assert np.array_equal(missing(values, is_observed=True), HOLES[where])
    assert not len(missing(values))
    assert not len(missing(values, is_observed=True, find_missing=False))


def test_zeros_that_were_shifted_by_an_offset(missing):
    values = holed(SKY, "most", 0) - np.float32(0.37)
    assert np.array_equal(missing(values, is_observed=True), HOLES["most"])


@pytest.mark.parametrize("is_observed", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        *(offset + NOISE for offset in (50, 3000, 9999, -99)),  # float32 makes these repeat
        *(np.round(NOISE, digits) for digits in (1, 2, 3)),
        np.round(300 * NOISE),
        np.round(SKY),
        1e20 * SKY,
        1e34 * np.exp(NOISE),
        np.where(np.arange(COUNT) == UNSAMPLED, 1e7, SKY),
        np.exp(3000 * (sphere.directions(NSIDE)[:, 0] - 1)),
        2 + np.exp(3000 * (sphere.directions(NSIDE)[:, 0] - 1)),
        np.full(COUNT, 9999.0),
        1.0 * (SKY > 1),
        np.where(SKY > 1, 100, np.arange(COUNT) % 20),  # the hits of an even survey
    ],
)
def test_real_values_stay(missing, values, is_observed):
    assert not len(missing(values.astype("f4"), is_observed))


def test_noise_maps_templates_and_masks(tmp_path, prepared):
    def write(name, values):
        return write_table(tmp_path / f"{name}.fits", {"I": (values.astype("f4"), "MJy/sr")})

    rms = {"file": write("rms", holed(0.1 + 0 * SKY, "lone", 1e30)), "kind": "rms"}
    halves = [write("h1", holed(SKY + NOISE[::-1], "few", 0)), write("h2", SKY - NOISE[::-1])]
    bands = {
        "a": band(write("a", SKY), noise=rms),
        "b": band("a.fits", noise={"kind": "half_mission", "files": halves}),
    }
    maps = {"t": {"file": write("t", holed(SKY, "few", -32768)), "factor": 2}}
    dataset = prepared({"nside": NSIDE, "bands": bands, "maps": maps})
    found = [dataset.main.band_map(0)[0], dataset.main.band_map(1)[0], dataset.main.map("t")]
    assert [np.isnan(each).sum() for each in found] == [1, 40, 40]
    assert sorted(dataset.notes) == [
        "bands.a: took as missing 1 pixel of rms.fits with values of size 1e+30 or more.",
        "bands.b: took as missing 40 pixels of h1.fits with exactly 0.",
        "maps.t: took as missing 40 pixels of t.fits with exactly -32768.",
    ]
    mask = tmp_path / write("mask", holed(np.ones(COUNT), "few", 2 * healpy.UNSEEN))
    assert np.array_equal(np.flatnonzero(~read_mask(Source(file=str(mask)), NSIDE)), HOLES["few"])


def test_a_null_is_scaled_with_its_column(tmp_path):
    write_table(tmp_path / "a.fits", {"I": (np.arange(48, dtype="i4"), None)}, TNULL1=7)
    fits.setval(tmp_path / "a.fits", "TSCAL1", value=0.5, ext=1)
    values = open_map(Source(file=str(tmp_path / "a.fits"))).read(slice(0, 48))
    assert np.flatnonzero(np.isnan(values)).tolist() == [7]


def test_a_callers_arrays():
    values = numbers([1, 2, 0, 1e30, 1e-6 * healpy.UNSEEN, healpy.UNSEEN, np.inf], "x")
    np.testing.assert_array_equal(values, [1, 2, 0, *[np.nan] * 4])
    assert np.isfinite(numbers([0, 1e19, 2e22], "x")).all()
