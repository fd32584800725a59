"""Angular spectra: the estimator against dense twins and healpy, and runs against their truth."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from helpers import configured
from spectra_skies import Sky, gaussian_sky, two_caps

from dustsep.errors import UserError
from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.products.spectra import gathering, planning
from dustsep.products.spectra.components import component_spectra
from dustsep.products.spectra.estimator import SpectrumEstimator, UnresolvedBins
from dustsep.products.spectra.noise import band_colours, has_unknown_colour
from dustsep.products.spectra.transforms import from_real
from dustsep.workflows.components import grid_search
from dustsep.workflows.components.spectra import store_spectra

KEY = "model.products.spectra"


def ragged(nside):
    x, y, z = healpy.pix2vec(nside, np.arange(12 * nside**2), nest=True)
    return (0.3 * x + 0.5 * y + 0.8 * z > -0.3) & (x * y < 0.3)


@pytest.mark.parametrize("options", [{"purify": False}, {"filtered_lmax": 0}, {"filtered_lmax": 5}])
def test_the_windows_are_the_response_to_every_harmonic(options):
    beam = healpy.gauss_beam(0.2, 11)
    estimator = SpectrumEstimator(ragged(4), "IQU", beam, **options)
    ell = np.repeat(np.arange(12), 2 * np.arange(12) + 1)
    units = from_real(np.eye(3 * 144).reshape(-1, 3, 144) * beam[ell], 11)
    maps = np.array([healpy.reorder(healpy.alm2map(alm, 4), r2n=True) for alm in units])
    alm = estimator.transform(maps).reshape(3, 144, 3, -1)
    for mode, (i, j) in enumerate(estimator.field_pairs):
        each = estimator.spectra(alm[i], alm[j]) * (1 if i == j else 2)
        dense = np.tensordot(each, ell[:, None] == np.arange(12), (0, 0))
        assert estimator.bandpower_windows[:, :, mode] == pytest.approx(dense, abs=1e-10)
    flat = estimator.binned({mode: np.arange(12) > 1 for mode in estimator.modes})
    assert flat == pytest.approx(1)


def test_on_the_whole_sky_it_is_anafast():
    maps = gaussian_sky(cmb_spectra(47), 16, np.random.default_rng(0))
    estimator = SpectrumEstimator(np.ones(3072, bool), "IQU", edges=range(2, 10))
    tt, ee, _, te, *_ = healpy.anafast(healpy.reorder(maps, n2r=True), iter=5)[:, 2:9]
    found = estimator.spectra(estimator.transform(maps))
    assert found[[0, 1]] == pytest.approx(np.array([tt, ee]), rel=0.02)
    assert found[3] == pytest.approx(te, abs=0.02 * np.sqrt(tt * ee).max())


def test_it_agrees_with_namaster():
    pymaster = pytest.importorskip("pymaster")
    maps = gaussian_sky(cmb_spectra(47, r=1), 16, np.random.default_rng(0))[1:]
    estimator = SpectrumEstimator(ragged(16), "QU", lmax=47, purify=False)
    weights, ring = (healpy.reorder(each, n2r=True) for each in (estimator.weights, maps))
    field = pymaster.NmtField(weights, ring, n_iter=0, n_iter_mask=0, lmax_mask=94)
    bins = pymaster.NmtBin.from_edges(estimator.edges[:-1], estimator.edges[1:])
    theirs = pymaster.compute_full_master(field, field, bins)[[0, 3, 1]]
    assert estimator.spectra(estimator.transform(maps)) == pytest.approx(theirs, rel=1e-5)


@pytest.fixture(scope="module")
def pure():
    return SpectrumEstimator(two_caps(16), "QU")


def scatter(estimator, theory, count=60):
    random = np.random.default_rng(1)
    maps = np.array([gaussian_sky(theory, 16, random)[1:] for _ in range(count)])
    return estimator.spectra(estimator.transform(maps))


def test_a_sky_of_e_alone_leaves_little_b(pure):
    theory = cmb_spectra(47)
    plain = SpectrumEstimator(two_caps(16), "QU", purify=False)
    leaks = [scatter(each, {"EE": theory["EE"]}, 20)[:, 1].std(axis=0) for each in (pure, plain)]
    assert (leaks[0] < 2 * theory["BB"][10]).all()
    assert (leaks[0][:4] < leaks[1][:4] / 100).all()


def test_the_filter_saves_the_largest_b_modes(pure):
    unfiltered = SpectrumEstimator(two_caps(16), "QU", filtered_lmax=0)
    assert pure.mode_counts[1, 0] > 10 * unfiltered.mode_counts[1, 0]


def test_the_sample_variance_is_the_scatter_of_skies(pure):
    theory = cmb_spectra(47, r=0.01)
    pulls = (scatter(pure, theory) - pure.binned(theory)) / np.sqrt(pure.sample_variance(theory))
    assert np.abs(pulls.mean(axis=0)).max() < 0.5
    assert pulls.std(axis=(0, 2)) == pytest.approx(1, abs=0.15)


def test_the_whole_sky_has_all_its_modes():
    estimator = SpectrumEstimator(np.ones(768, bool), "IQU")
    assert estimator.mode_counts / np.diff(estimator.edges**2) == pytest.approx(1, abs=0.25)


def test_neither_the_zero_level_nor_masked_pixels_matter():
    estimator, values = (
        SpectrumEstimator(ragged(8), "I"),
        np.random.default_rng(0).normal(size=(1, 768)),
    )
    moved = np.where(ragged(8), values + 1e4, np.nan)
    assert estimator.transform(moved) == pytest.approx(estimator.transform(values), abs=1e-9)


def test_what_a_mask_cannot_resolve_is_refused():
    with pytest.raises(UnresolvedBins):
        SpectrumEstimator(np.arange(3072) < 3, "QU")
    with pytest.raises(UnresolvedBins):
        SpectrumEstimator(np.arange(3072) < 128, "I", edges=range(2, 40))
    with pytest.raises(UserError, match="48 at most"):
        SpectrumEstimator(two_caps(16), "I", edges=[2, 60])


@pytest.mark.parametrize("bad", ["bins=[1,5]", "bins=[4,4]", "bins=[4]", "draws=2", "lmax=1"])
def test_bad_settings_are_named(bad):
    with pytest.raises(UserError, match=KEY):
        configured(f"{KEY}.{bad}")


def pulls_of(tree, sky, seed, key="cl"):
    truth = sky.true_spectra(sky.estimator(), seed)[1]
    dust = tree["spectra/dust"]
    return ((dust[key] - truth) / dust[f"{key}_rms"]).values


def test_a_run_recovers_the_spectra_of_its_sky(tmp_path):
    sky = Sky("IQU", has_splits=True)
    tree = sky.run(tmp_path, 0)
    for key in ("cl", "cross_cl"):
        assert np.sqrt((pulls_of(tree, sky, 0, key) ** 2).mean()) == pytest.approx(1, abs=0.35)
    cmb = tree["spectra/cmb"]
    theory = np.array([cmb_spectra(47).get(mode, np.zeros(48)) for mode in cmb.mode.values])
    pulls = (cmb.cl - np.tensordot(cmb.bandpower_window, theory, 2)) / cmb.cl_rms
    assert np.sqrt((pulls**2).mean()) == pytest.approx(1, abs=0.35)
    assert (cmb.cl_rms.sel(mode="TT") > 10 * cmb.cl_rms_this_sky.sel(mode="TT")).all()
    assert (cmb.parameter_cl.sel(mode="TT") > 0).all()
    assert cmb.cl.units == "uK_CMB^2"


def mean_noise_ratio(tree, key="cl"):
    """The power that is left of a sky of noise, over the noise bias, with each mode counted once."""
    nodes = tree["spectra"].children.values()
    ratios = [
        np.average((n[key] / n.noise_cl)[0], weights=(n.ell_max + 1) ** 2 - n.ell_min**2)
        for n in nodes
    ]
    return np.mean(ratios)


def test_smoothed_noise_is_removed(tmp_path):
    sky = Sky("I", 32, 64, beams=(250, 150, 100, 60, 60), signal=0)
    assert mean_noise_ratio(sky.run(tmp_path, 0)) == pytest.approx(0, abs=0.08)


@pytest.mark.parametrize(("native", "widest"), [(16, 400), (64, 800), (32, 150)])
def test_a_band_has_the_colour_of_its_smoothed_noise(tmp_path, prepared, native, widest):
    sky = Sky("I", 16, native, beams=(widest, 50, 50, 50, 50), signal=0)
    group = prepared(sky.write(tmp_path, 0)).main
    window = healpy.gauss_beam(np.radians(np.sqrt(widest**2 - 50**2) / 60), 3 * native - 1)
    impulses = np.random.default_rng(0).choice(12 * native**2, 60, replace=False)
    power = 0
    for pixel in impulses:  # white noise is a sum of these
        impulse = np.where(np.arange(12 * native**2) == pixel, 1.0, 0)
        smoothed = healpy.smoothing(impulse, beam_window=window - window[-1], iter=0)
        coarse = healpy.ud_grade(smoothed + window[-1] * impulse, 16)
        power += np.append(healpy.anafast(coarse, lmax=20, iter=0), (coarse**2).mean())
    truth = power[:-1] / (power[-1] * 4 * np.pi / 3072)
    assert band_colours(group, 16, 20)[1] == pytest.approx(truth, rel=0.05)
    assert not has_unknown_colour(group)
    assert has_unknown_colour(replace(group, noise_windows={}))


def test_splits_are_free_of_a_wrong_noise_model(tmp_path):
    sky = Sky("I", 32, 32, signal=0, has_splits=True, stated_rms=0.7)
    tree = sky.run(tmp_path, 0)
    assert mean_noise_ratio(tree) == pytest.approx(1 / 0.7**2 - 1, abs=0.15)
    assert mean_noise_ratio(tree, "cross_cl") == pytest.approx(0, abs=0.15)
    for key in ("cl", "cross_cl"):
        assert np.abs(pulls_of(tree, sky, 0, key)).max() < 4


def test_fine_maps_are_averaged_first(tmp_path, monkeypatch):
    sky, bins = Sky("I", 32, 32), f"{KEY}.bins=[4,8,13]"
    fine = sky.run(tmp_path / "fine", 0, bins, f"{KEY}.apodise_deg=30")["spectra"]
    monkeypatch.setattr(planning, "_LEAST_AVERAGED_NSIDE", 16)
    monkeypatch.setattr(gathering, "_FULL_CHANGES_NSIDE", 8)
    coarse = sky.run(tmp_path / "coarse", 0, bins, f"{KEY}.apodise_deg=30")["spectra"]
    assert (fine.nside, coarse.nside) == (32, 16)
    for key in ("cl", "noise_cl", "parameter_cl"):
        assert coarse["dust"][key].values == pytest.approx(fine["dust"][key].values, rel=0.25)


def test_runs_without_spectra(tmp_path):
    sky = Sky("I", signal=0)
    assert "spectra" not in sky.run(tmp_path / "none", 0, f"{KEY}=null").children
    beyond = sky.run(tmp_path / "beyond", 0, f"{KEY}.bins=[100,200]")
    assert ("spectra" in beyond.children, beyond.status) == (False, "complete")


def test_one_component_needs_no_store(tmp_path, monkeypatch):
    sky, found = Sky("I", 16, 32, beams=(300, 200, 100, 100, 100)), []

    def also_directly(store, analysis, problem, solver, *rest):
        found.append(component_spectra(sky.estimator(), problem.group, solver, "cmb", 24))
        store_spectra(store, analysis, problem, solver, *rest)

    monkeypatch.setattr(grid_search, "store_spectra", also_directly)
    stored = sky.run(tmp_path, 0)["spectra/cmb"]
    assert found[0].cl == pytest.approx(stored.cl.values, rel=1e-6)
    assert found[0].parameter_draws.shape == (24, *stored.cl.shape)
