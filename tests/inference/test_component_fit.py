"""One point's fit on simulated skies: calibration, zero levels, statistics and error bars."""

import pickle
from dataclasses import replace

import healpy
import numpy as np
import pytest
from helpers import configured, responses_at
from twin import best_calibration, best_monopoles, pixel_fits

from dustsep.cluster.team import SERIAL
from dustsep.inference.best import conditional
from dustsep.inference.compressed_points import LinearSums
from dustsep.inference.problem import Problem
from dustsep.inference.settings import ComponentSampler, Physicality
from dustsep.likelihood.assembly import sky_model_of
from dustsep.likelihood.coverage import find_coverage
from dustsep.likelihood.design import unblock
from dustsep.simulate.skies import observation_of
from dustsep.workflows.components.setup import set_up

NO_FIRAS = "dataset.use_low_resolution=false"
FREE = ("cmb", "cold", "hot", "co10", "co21", "co32")


def holed_problem(cache, strike):
    config, context = configured(cache, "dataset.nside=4", "mask=full", NO_FIRAS)
    setup = set_up(config, context)
    blocks = setup.dataset.main.blocks.copy()
    blocks[np.broadcast_to(strike(np.random.default_rng(0))[:, :, None], blocks.shape)] = 0
    group = replace(setup.dataset.main, planes=blocks[None])
    sky = sky_model_of(group, config.model.components)
    problem = Problem(group, sky, find_coverage(group, sky, setup.masks, SERIAL), Physicality())
    problem.check_constrained()
    return problem


def disjoint_horns(_):
    """No pixel has every band."""
    missing = np.zeros((3, 34, 64), bool)
    missing[0, 31] = missing[1:, 32] = True
    return missing


@pytest.mark.parametrize("parameters", [{}, {"cold_T": 13.0, "hot_beta": 1.5}])
@pytest.mark.parametrize(
    "strike",
    [
        lambda _: np.zeros((3, 34, 64), bool),
        lambda random: random.random((3, 34, 64)) < 0.1,
        disjoint_horns,
    ],
)
def test_calibration_matches_a_general_optimiser(cache, strike, parameters):
    problem = holed_problem(cache, strike)
    fit = problem.fit(parameters)
    model = responses_at(problem, parameters)
    solved = problem.pixels.flags > 0
    data, weight = (unblock(problem.pixels.blocks, row)[:, solved] for row in (0, 1))
    templates = (
        model.template_response @ problem.pixels.maps[list(problem.sky.template_rows)][:, solved]
    )
    chi2, gains = best_calibration(data, weight, model.response, templates, problem.sky.gain_bands)
    assert fit.converged
    assert fit.chi2 == pytest.approx(chi2, abs=0.05 * max(1, chi2 / fit.dof))
    assert fit.gain[-4:] == pytest.approx(gains, abs=2e-5 * np.sqrt(max(1, chi2 / fit.dof)))
    assert fit.dof == np.count_nonzero(weight) - 6 * solved.sum() - (34 + 4 - 6)


def test_split_masks_solve_each_parameter_on_its_own_pixels(cache):
    setup = set_up(*configured(cache, "dataset.nside=8", "mask=cosmoglobe", NO_FIRAS))
    problem, masks, parameters = setup.problem, setup.masks, {"cold_T": 11.5}
    assert [round(mask.mean(), 2) for mask in masks[:3]] == [0.99, 0.95, 0.48]
    fit, model = problem.fit(parameters), responses_at(problem, parameters)
    data, weight = (unblock(problem.pixels.blocks, row) for row in (0, 1))
    templates = model.template_response @ problem.pixels.maps[list(problem.sky.template_rows)]
    known = fit.gain[:, None] * templates + fit.monopole[:, None]
    residual = pixel_fits(data, weight, fit.gain[:, None] * model.response, known)[2]
    assert (weight * residual**2)[:, masks.region].sum() == pytest.approx(
        fit.chi2, abs=0.05 * fit.chi2 / fit.dof
    )
    sky = data - residual - fit.monopole[:, None]
    for lever, mask, bands in (
        (np.ones_like(sky), masks.monopole, slice(None)),
        (sky, masks.gain, slice(30, None)),
    ):
        pull, scale = (
            (weight * lever * each)[bands, mask].sum(axis=1) for each in (residual, lever)
        )
        assert np.abs(pull / np.sqrt(scale)).max() < 0.01


def test_zero_levels_and_statistics_describe_the_stored_maps(run, cache):
    tree = run("dataset.nside=64", "grid=single", "model.components.cold.T=11.5", NO_FIRAS)
    sky = observation_of(configured(cache)[0].dataset).sky
    maps = {name: values.values.astype(float) for name, values in tree["maps"].items()}
    region = tree["masks/region"].values
    diffuse = region & (sky["hi"] < 4)
    polar = region & (
        np.abs(healpy.pix2ang(64, np.arange(49152), nest=True, lonlat=True)[1]) > 30.001
    )
    for name in FREE:
        is_dust = name in ("cold", "hot")
        level = (
            np.polyfit(sky["hi"][diffuse].astype(float), maps[name][diffuse], 1)[1]
            if is_dust
            else maps[name][polar].mean()
        )
        assert abs(level) < 1e-3 * np.median(maps[f"{name}_rms"])
    assert maps["chi2"][region].sum() == pytest.approx(float(tree["best/chi2"]), abs=0.1)
    correlation = tree["best/correlation"].to_series()
    for pair in ("cold_x_hot", "cold_x_hi", "hot_x_near", "cold_x_halpha"):
        x, y = ((sky | maps)[name][region] for name in pair.split("_x_"))
        assert correlation[pair] == pytest.approx(np.corrcoef(x, y)[0, 1], abs=1e-5)
    # C II has a 7° beam, so the dust is smoothed to it.
    smoothed = healpy.reorder(
        healpy.smoothing(healpy.reorder(maps["cold"], n2r=True), np.radians(7)), r2n=True
    )
    assert correlation["cold_x_cii"] == pytest.approx(
        np.corrcoef(smoothed[region], sky["cii"][region])[0, 1], abs=0.01
    )


def test_known_monopoles_take_precedence_over_the_rules(run):
    free, held = (
        run("grid=single", *extra) for extra in ([], ["dataset.bands.hfi545_1.monopole=0.1"])
    )
    assert held["best/monopole"].sel(band="hfi545_1") == 0.1
    assert held["best/monopole_rms"].sel(band="hfi545_1") == 0
    assert held["best/dof"] == free["best/dof"]
    assert float(held["best/chi2"]) == pytest.approx(float(free["best/chi2"]), abs=0.1)


def test_with_every_monopole_known_the_maps_have_their_true_levels(run, cache):
    bands = configured(cache)[0].dataset.bands
    tree = run("grid=single", NO_FIRAS, *(f"dataset.bands.{name}.monopole=0" for name in bands))
    sky = observation_of(configured(cache, "dataset.nside=16")[0].dataset).sky
    assert tree["best/dof"] == 28 * tree["best/region_pixels"] - 4
    for name in FREE:
        assert np.std((tree["maps"][name] - sky[name]) / tree["maps"][f"{name}_rms"]) < 1.2


def test_negative_dust_and_extreme_temperatures_are_unphysical(run):
    tree = run(
        "grid=single",
        "grid.polish=false",
        "grid.scans.scale.near.scale=[1,2,-0.1]",
        "grid.scans.T.hot.T=[30,35,36]",
    )
    assert tree["scans/scale/physical"].values.tolist() == [True, False, False]
    assert tree["scans/scale/negative_fraction"][1].max() > 0.05
    assert tree["scans/T/physical"].values.tolist() == [True, True, False]


@pytest.mark.parametrize("prior", ["fit", "{mean:1.3,sigma:0.5}"])
def test_weak_gain_draws_follow_the_exact_posterior(cache, prior):
    """With errors this large the posterior is skewed, and the Metropolis test must find that."""
    held = [
        f"dataset.bands.hfi857_{horn}={{gain:{gain},depth:1}}"
        for horn, gain in ((2, 1.10242), (3, 1.02393), (4, 1.1347))
    ]
    job = [
        "dataset.nside=4",
        "mask=full",
        NO_FIRAS,
        *held,
        "dataset.noise_scale=2000",
        f"dataset.bands.hfi857_1.gain={prior}",
    ]
    problem = set_up(*configured(cache, *job)).problem
    place = problem.space.places[0]
    draws = conditional(problem, problem.start, ComponentSampler(chains=4, draws=2000), 0).draws[
        ..., place
    ]
    model, solved = responses_at(problem, {}), problem.pixels.flags > 0
    data, weight = (unblock(problem.pixels.blocks, row)[:, solved] for row in (0, 1))
    templates = (
        model.template_response @ problem.pixels.maps[list(problem.sky.template_rows)][:, solved]
    )
    gains = np.linspace(0.05, 2.5, 40)
    scales = [
        np.where(np.arange(34) == 30, gain, problem.start[problem.sky.parameters.gain])[:, None]
        for gain in gains
    ]
    chi2 = np.array(
        [best_monopoles(data - s * templates, weight, s * model.response) for s in scales]
    )
    chi2 += ((gains - 1.3) / 0.5) ** 2 * (prior != "fit")
    density = np.exp((chi2.min() - chi2) / 2)
    mean = np.average(gains, weights=density)
    width = np.sqrt(np.average((gains - mean) ** 2, weights=density))
    assert 0.05 < width < 0.4
    assert draws.mean() == pytest.approx(mean, abs=0.1 * width)
    assert draws.std() == pytest.approx(width, rel=0.08)


def test_each_scanned_point_has_the_widths_of_its_own_chain(run):
    scan = run("grid=single", "grid.polish=false", "grid.scans.a.hot.T=[20,30]", NO_FIRAS)[
        "scans/a"
    ]
    alone = [run("grid=single", f"model.components.hot.T={T}", NO_FIRAS)["best"] for T in (20, 30)]
    assert (scan["r_hat"] < 1.03).all()
    for name in ("gain_rms", "monopole_rms"):
        assert scan[name].values == pytest.approx(
            np.array([each[name] for each in alone]), rel=0.13
        )


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["sky99", "cosmoglobe"])
def test_errors_over_many_seeds_have_the_reported_widths(run, cache, mask):
    pulls = {name: [] for name in (*FREE, "gain", "monopole", "chi2", "brightest")}
    for seed in range(60):
        overrides = (
            f"seed={seed}",
            "dataset.nside=16",
            f"mask={mask}",
            "grid=single",
            "sampler.draws=10",
            "model.products={systematics:null,single_dust:[],varying_rivals:false,spectra:null}",
        )
        tree, truth = run(*overrides), observation_of(configured(cache, *overrides)[0].dataset)
        best, bands = tree["best"], truth.settings.bands
        for name in FREE:
            pulls[name].append(
                (tree["maps"][name].values - truth.sky[name]) / tree["maps"][f"{name}_rms"].values
            )
        # Here the gain's error dominates the noise.
        pulls["brightest"].append(pulls["hot"][-1][np.argmax(truth.sky["hot"])])
        true_gain = [band.true_gain for band in bands.values()]
        pulls["gain"].append(
            (best["gain"].values - true_gain)[30:34] / best["gain_rms"].values[30:34]
        )
        true_monopole = [truth.true_monopole(name) for name in bands]
        pulls["monopole"].append(
            (best["monopole"].values - true_monopole) / best["monopole_rms"].values
        )
        pulls["chi2"].append(float((best["chi2"] - best["dof"]) / np.sqrt(2 * best["dof"])))
    widths = {name: float(np.sqrt(np.mean(np.square(values)))) for name, values in pulls.items()}
    print(widths)
    for name in ("gain", "chi2", "brightest"):
        assert widths[name] == pytest.approx(1, abs=0.28), name  # 3σ for 60 values
    if mask == "sky99":  # on its monopole mask, the simulated sky obeys the zero-level rules
        assert widths["monopole"] == pytest.approx(1, abs=0.12)
        # All of a dust map's pixels share the gain's error, so they do not average it down.
        assert [widths[name] for name in FREE] == pytest.approx([1] * 6, abs=0.08)


def test_the_sums_that_every_rank_is_sent_hold_no_maps(cache):
    problem = set_up(*configured(cache, "dataset.nside=64", NO_FIRAS)).problem
    assert len(pickle.dumps(LinearSums(problem))) < problem.pixels.blocks.nbytes / 4
