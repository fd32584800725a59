"""Smoothing, reduction and subtraction, against healpy and against simulated noise."""

import healpy
import numpy as np
import pytest
from helpers import band, coarser, nested_map, random_alm, write_table

from dustsep import Band
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust

ALM = random_alm(250)
REAL_BEAMS = {100: 9.659, 143: 7.22, 217: 4.9, 353: 4.916, 545: 4.675, 857: 4.216}


def write(folder, name, values, unit="MJy/sr", **cards):
    return write_table(
        folder / f"{name}.fits", {"I": (values.astype(np.float32), unit)}, width=1024, **cards
    )


def at(nside, lon, lat, radius_deg):
    return healpy.query_disc(
        nside, healpy.ang2vec(lon, lat, lonlat=True), np.radians(radius_deg), nest=True
    )


@pytest.mark.parametrize(("own", "common"), [(60, 120), (110, 120), (120, 120)])
def test_smoothing_gives_the_common_beam(tmp_path, prepared, own, common):
    file = write(tmp_path, "a", 50 + nested_map(ALM, 128, own))
    dataset = prepared(
        {"nside": 64, "fwhm_arcmin": common, "bands": {"a": band(file, fwhm_arcmin=own)}}
    )
    errors = dataset.main.band_map(0)[0] - 50 - coarser(nested_map(ALM, 128, common), 64)
    assert errors.std() < 1e-4
    assert np.abs(errors).max() < 0.01  # at the poles


@pytest.mark.parametrize(
    ("nside", "common", "frame"),
    [
        (128, 62, "G"),
        (128, 75, "G"),
        (128, 180, "G"),
        (64, 120, "G"),
        (16, 120, "G"),
        (16, 600, "G"),
        (64, 60, "C"),
        (32, 150, "E"),
    ],
)
def test_noise_has_the_predicted_rms(tmp_path, prepared, nside, common, frame):
    random = np.random.default_rng(nside + common)
    rms = 1 + 0.6 * healpy.pix2vec(128, np.arange(12 * 128**2), nest=True)[0]
    noise = {"file": write(tmp_path, "rms", rms, COORDSYS=frame), "kind": "rms"}
    bands = {
        f"b{index}": band(
            write(tmp_path, f"b{index}", random.normal(0, rms), COORDSYS=frame),
            noise=noise,
            fwhm_arcmin=60,
        )
        for index in range(6)
    }
    for entry in bands.values():
        entry["map"] = {"file": entry["map"], "trust_unit": True}
    group = prepared({"nside": nside, "fwhm_arcmin": common, "bands": bands}).main
    pulls = np.array([data / np.sqrt(variance) for data, variance in map(group.band_map, range(6))])
    # Over a large area, the oversampling counts how far fewer the independent pixels are.
    large = pulls.reshape(6 * 192, -1).mean(axis=1).std() * np.sqrt(
        pulls.shape[1] / 192 / group.noise_oversampling
    )
    print(nside, common, frame, pulls.std(), large)
    assert pulls.std() == pytest.approx(1, abs=0.05)
    assert 0.6 < large < 1.08


@pytest.mark.parametrize("apodise", [0, 300])
def test_holes_bias_no_pixel_that_is_kept(tmp_path, prepared, apodise):
    values = 100 + nested_map(ALM, 128, 60)
    values[at(128, 40, 20, 8)] = values[::9001] = np.nan
    entry = band(write(tmp_path, "a", values), fwhm_arcmin=60, apodise_arcmin=apodise)
    data = prepared({"nside": 128, "fwhm_arcmin": 120, "bands": {"a": entry}}).main.band_map(0)[0]
    assert np.nanmax(np.abs(data - 100 - nested_map(ALM, 128, 120))) < 0.02
    assert np.isnan(data[at(128, 40, 20, 12 if apodise else 8.5)]).all()
    assert np.isnan(data).mean() < 0.025


@pytest.mark.parametrize("where", ["dataset.source_masks", "mask.sources"])
def test_a_masked_source_leaks_nowhere(tmp_path, prepared, where):
    values, kept = nested_map(ALM, 128, 60), np.ones(12 * 128**2)
    values[at(128, 40, 20, 0.5)] += 1e5
    kept[at(128, 40, 20, 0.6)] = 0
    entry = band(write(tmp_path, "a", values), fwhm_arcmin=60)
    mask = tmp_path / write(tmp_path, "m", kept, None)
    dataset = prepared(
        {"nside": 16, "fwhm_arcmin": 120, "bands": {"a": entry}}, f"{where}=['{mask}']"
    )
    assert dataset.main.band_map(0)[0] == pytest.approx(
        coarser(nested_map(ALM, 128, 120), 16), abs=0.03
    )


def test_a_bright_pixel_does_not_ring(tmp_path, prepared):
    values = np.zeros(12 * 128**2)
    values[at(128, 40, 20, 0.3)[0]] = 1e4
    entry = band({"file": write(tmp_path, "a", values), "trust_unit": True}, fwhm_arcmin=60)
    data = prepared({"nside": 128, "fwhm_arcmin": 75, "bands": {"a": entry}}).main.band_map(0)[0]
    assert data.sum() == pytest.approx(1e4, rel=1e-3)
    assert np.abs(np.delete(data, at(128, 40, 20, 10))).max() < 1e-4 * data.max()


def test_subtraction_converts_units_and_adds_noise(tmp_path, prepared):
    directions = np.array(healpy.pix2vec(32, np.arange(12288), nest=True))
    dipole = 3362.08e-6 * healpy.ang2vec(264.021, 48.253, lonlat=True) @ directions
    sky = 5e-4 * nested_map(ALM, 32)
    cib = 0.05 * nested_map(random_alm(60, 1), 32)
    zodi = 1e-4 * directions[0] ** 2
    per_kelvin = Band("b", 353).conversion("K_CMB", "MJy/sr")
    entry = band(
        write(tmp_path, "a", sky + dipole + zodi + cib / per_kelvin, "K_CMB"),
        1e-5,
        353,
        subtract=["cib", "zodi"],
    )
    maps = {
        "cib": {"file": write(tmp_path, "cib", cib), "noise": {"rms": 0.004}},
        "zodi": {"file": write(tmp_path, "zodi", 1e6 * zodi, "uK_CMB")},
    }
    group = prepared({"nside": 16, "solar_dipole": True, "bands": {"a": entry}, "maps": maps}).main
    data, variance = group.band_map(0)
    assert data == pytest.approx(coarser(sky, 16), abs=1e-7)
    assert variance == pytest.approx((1e-10 + (0.004 / per_kelvin) ** 2) / 4, rel=1e-5)
    assert not group.map_info


def test_a_factor_from_the_data(tmp_path, prepared):
    near, hi = (np.exp(nested_map(random_alm(40, seed), 32) / 2) for seed in (1, 2))
    maps = {
        "near": {
            "file": write(tmp_path, "near", near, "mag"),
            "factor": {"regress": "a", "beside": ["hi"]},
        },
        "hi": {"file": write(tmp_path, "hi", 3 * (hi + near), None)},
    }
    entry = band(
        write(tmp_path, "a", (600 * near + 40 * (hi + near) + 7) * 1e-6, "K_RJ"), 1e-6, 545
    )
    dataset = prepared({"nside": 32, "bands": {"a": entry}, "maps": maps})
    assert dataset.main.map("near") == pytest.approx(600 * near, rel=1e-4)
    assert "its factor, 600, is from a regression on a" in dataset.notes[0]


def test_the_cache_serves_a_second_run_and_no_changed_setting(tmp_path, prepared):
    dataset = {
        "nside": 16,
        "bands": {"a": band(write(tmp_path, "a", nested_map(ALM, 32)), fwhm_arcmin=200)},
    }
    first = prepared(dataset).path
    written = first.stat().st_mtime_ns
    assert prepared(dataset, "dataset.bands.a.gain=1.1").path == first
    assert first.stat().st_mtime_ns == written
    changes = (
        "nside=8",
        "fwhm_arcmin=400",
        "solar_dipole=true",
        "bands.a.noise.scale=2",
        "bands.a.map={ordering:ring,trust_unit:true,file:a.fits}",
    )
    assert len({first, *(prepared(dataset, f"dataset.{change}").path for change in changes)}) == 6


@pytest.mark.slow
@pytest.mark.parametrize("nside", [32, 128])
def test_a_sky_with_plancks_beams_is_recovered_with_errors_that_cover(
    tmp_path, prepared, run, nside
):
    """The six beams, and the two nsides of the real horn maps, scaled by 16."""
    laws = {"cmb": Cmb(), "dust": Dust(T=19.6, beta=1.53)}
    alms = {"cmb": 60 * random_alm(383, 1, -2), "dust": 200 * random_alm(383, 2)}
    pulls = {"cmb": [], "dust": [], "gain": [], "chi2": []}
    natives = {ghz: 128 if ghz < 200 else 256 for ghz in REAL_BEAMS}
    # Files hold pixel means, so each is made from the same finer sampling.
    responses = Instrument([Band("b", ghz) for ghz in REAL_BEAMS]).mixing_matrix(laws)
    signals = {
        ghz: coarser(nested_map(row @ list(alms.values()), 256, 16 * REAL_BEAMS[ghz]), natives[ghz])
        for ghz, row in zip(REAL_BEAMS, responses, strict=True)
    }
    truth = {name: coarser(nested_map(alm, 256, 160), nside) for name, alm in alms.items()}
    for seed in range(12):
        random, bands = np.random.default_rng(seed), {}
        for ghz, signal in signals.items():
            rms = 0.002 * natives[ghz] / 128
            file = write(
                tmp_path, f"b{ghz}", random.normal((1.05 if ghz == 857 else 1) * signal, rms)
            )
            bands[f"b{ghz}"] = band(
                file,
                rms,
                ghz,
                fwhm_arcmin=16 * REAL_BEAMS[ghz],
                monopole=0,
                gain="fit" if ghz == 857 else 1,
            )
        prepared({"nside": nside, "fwhm_arcmin": 160, "bands": bands})
        job = (
            "dataset=mine",
            "model=single",
            "grid=single",
            "mask=full",
            f"cache_dir={tmp_path}/cache",
            "sampler.draws=10",
            "model.products={systematics:null,single_dust:[],spectra:null}",
        )
        tree = run(*job, config_dir=tmp_path / "conf")
        for name, true in truth.items():
            pulls[name].append(
                (tree["maps"][name].values - true) / tree["maps"][f"{name}_rms"].values
            )
        pulls["gain"].append(
            (tree["best/gain"].values[-1] - 1.05) / tree["best/gain_rms"].values[-1]
        )
        pulls["chi2"].append(float(tree["best/chi2"] / tree["best/dof"]))
    print(nside, {name: (np.mean(values), np.std(values)) for name, values in pulls.items()})
    assert np.mean(pulls["chi2"]) == pytest.approx(1, abs=0.08)
    assert abs(np.mean(pulls["gain"])) < 0.9
    assert 0.4 < np.std(pulls["gain"]) < 1.5
    for name, true in truth.items():
        assert np.std(pulls[name]) == pytest.approx(1, abs=0.05)
        assert abs(np.corrcoef(np.mean(pulls[name], axis=0), true)[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("frame", "width", "common"), [("C", 1.0, None), ("E", 0.5, None), ("C", 0.6, 130)]
)
def test_a_rotated_source_rings_nowhere_and_its_errors_cover(
    tmp_path, prepared, frame, width, common
):
    """The source's σ is `width` pixels, so it has power beyond the highest multipole."""
    sigma, own = np.radians(1.83 * width), 2.355 * 110 * width
    common = common and np.hypot(own, common)
    wider = sigma * (common or own) / own

    def sky(directions, size):
        source = np.exp((healpy.ang2vec(200, -40, lonlat=True) @ directions - 1) / size**2)
        return 2 + directions[0] + 300 * (sigma / size) ** 2 * source

    directions = np.array(healpy.pix2vec(32, np.arange(12288), nest=True))
    seen = sky(np.array(healpy.Rotator(coord=[frame, "G"])(directions)), sigma)
    file = write(tmp_path, "a", np.random.default_rng(0).normal(seen, 0.01), COORDSYS=frame)
    dataset = {
        "nside": 32,
        "fwhm_arcmin": common and float(common),
        "bands": {"a": band(file, fwhm_arcmin=own)},
    }
    data, variance = prepared(dataset).main.band_map(0)
    pulls = (data - sky(directions, wider)) / np.sqrt(variance)
    is_far = ~np.isin(np.arange(12288), at(32, 200, -40, 30))
    assert np.mean(variance[is_far] > 0.01**2) < 0.002
    assert pulls[is_far].std() == pytest.approx(1, abs=0.07)
    assert 0.5 < pulls[~is_far].std() < 1.5
