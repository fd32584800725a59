"""Data splits and noise simulations go through the steps of their bands."""

import healpy
import numpy as np
import pytest
import yaml
from helpers import configured, write_table

from dustsep.errors import UserError
from dustsep.physics.emission import solar_dipole
from dustsep.sky.settings import MapFile
from dustsep.workflows.preparation import prepare, prepare_other_maps, split_datasets

COUNT = 12 * 8**2
SKY, FIRST, SECOND = np.random.default_rng(0).normal(size=(3, 3, COUNT)) * [[[50], [2], [2]]]
DIPOLE = np.outer([1e6, 0, 0], solar_dipole(np.transpose(healpy.pix2vec(8, range(COUNT), True))))


def write(folder, name, planes, unit="uK_CMB", **cards):
    write_table(folder / name, {k: (v, unit) for k, v in zip("IQU", planes, strict=True)}, **cards)
    return name


@pytest.fixture
def setup(tmp_path):
    def setup(**keys):
        whole = SKY + DIPOLE + (FIRST + SECOND) / 2
        whole[:, :4] = np.nan
        band = {
            "frequency_ghz": 100,
            "map": write(tmp_path, "whole.fits", whole),
            "noise": {"rms": 30, "rms_qu": 2},
            "fwhm_arcmin": 0,
            "subtract": ["known"],
        }
        dataset = {
            "root": str(tmp_path),
            "nside": 4,
            "stokes": "IQU",
            "fwhm_arcmin": 600,
            "solar_dipole": True,
            "bands": {"a": band | keys},
            "maps": {"known": {"file": write(tmp_path, "sky.fits", SKY), "fwhm_arcmin": 0}},
        }
        write(tmp_path, "one.fits", 1e-6 * (SKY + DIPOLE + FIRST), "K_CMB")
        write(tmp_path, "two.fits", (SKY + DIPOLE + SECOND) * [[1], [1], [-1]], POLCCONV="IAU")
        (tmp_path / "dataset").mkdir()
        (tmp_path / "dataset/mine.yaml").write_text(yaml.safe_dump(dataset))
        return configured("dataset=mine", f"cache_dir={tmp_path}/cache", config_dirs=[tmp_path])

    return setup


def planes(dataset):
    return np.array([dataset.main.band_map(0, plane=plane)[0] for plane in range(3)])


@pytest.mark.parametrize(
    "keys",
    [
        {"splits": ["one.fits", "two.fits"]},
        {"noise": {"kind": "half_mission", "files": ["one.fits", "two.fits"]}},
    ],
)
def test_the_splits_average_to_the_whole(setup, keys):
    run = setup(**keys)
    whole, (one, two) = planes(prepare(*run)), map(planes, split_datasets(*run))
    assert np.isnan(whole).any()
    assert (one + two) / 2 == pytest.approx(whole, abs=1e-3, nan_ok=True)
    assert np.nanstd(one - two) > np.nanstd(whole)


def test_nothing_is_removed_from_a_noise_simulation(setup, tmp_path):
    run = setup()
    assert split_datasets(*run) == []
    name = write(tmp_path, "noise.fits", (FIRST + SECOND) / 2, None, COORDSYS=None)
    whole, noise = (
        prepare(*run),
        prepare_other_maps(*run, {"a": MapFile(file=name)}, have_sky=False),
    )
    assert np.array_equal(np.isnan(planes(noise)), np.isnan(planes(whole)))
    # Near the hole, the band's sky is filled in and the subtracted map's is not.
    assert np.nanmedian(np.abs(planes(noise) - planes(whole)), axis=1) == pytest.approx(0, abs=0.02)
    assert noise.main.noise_windows["a"] == pytest.approx(healpy.gauss_beam(np.radians(10), 23))


def test_other_maps_must_match_their_bands(setup, tmp_path):
    run = setup()
    for maps, message in (
        ({}, "the band a has no other map"),
        ({"b": "one.fits"}, "b is not a band"),
        ({"a": "gone.fits"}, "gone.fits, is missing"),
        ({"a": write(tmp_path, "coarse.fits", SKY[:, :192])}, "at nside 4, but .* nside 8"),
    ):
        with pytest.raises(UserError, match=message):
            prepare_other_maps(*run, {name: MapFile(file=file) for name, file in maps.items()})
