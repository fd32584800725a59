"""One point's fit on simulated skies: calibration, zero levels, statistics and error bars."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from helpers import configured
from twin import best_calibration, pixel_fits

from dustsep.cluster.team import SERIAL
from dustsep.inference.gibbs import Gibbs, sample_point
from dustsep.inference.problem import Physicality, Problem
from dustsep.likelihood.compression import unblock
from dustsep.likelihood.coverage import survey_sky
from dustsep.likelihood.sky_model import SkyModel
from dustsep.simulate.skies import observation_of
from dustsep.workflows.components.setup import set_up

NO_FIRAS = "dataset.use_low_resolution=false"
FREE = ("cmb", "cold", "hot", "co10", "co21", "co32")


def holed_problem(cache, strike):
    config, context = configured(cache, "dataset.nside=4", "mask=full", NO_FIRAS)
    setup = set_up(config, context)
    blocks = setup.dataset.main.blocks.copy()
    blocks[np.broadcast_to(strike(np.random.default_rng(0))[:, :, None], blocks.shape)] = 0
    group = replace(setup.dataset.main, blocks=blocks)
    sky = SkyModel(group, config.model.components)
    problem = Problem(group, sky, survey_sky(group, sky, setup.masks, SERIAL), Physicality())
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
    model = problem.sky.at(parameters)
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
    fit, model = problem.fit(parameters), problem.sky.at(parameters)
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
    tree = run("grid=single", "grid.scans.scale.near.scale=[1,2]", "grid.scans.T.hot.T=[30,35,36]")
    assert tree["scans/scale/physical"].values.tolist() == [True, False]
    assert tree["scans/scale/negative_fraction"][1].max() > 0.05
    assert tree["scans/T/physical"].values.tolist() == [True, True, False]


def test_weak_gain_draws_follow_the_exact_posterior(cache):
    """With 20% errors the posterior is skewed, and the Metropolis test must find that."""
    held = [
        f"dataset.bands.hfi857_{horn}.gain={gain}"
        for horn, gain in ((2, 1.10242), (3, 1.02393), (4, 1.1347))
    ]
    deep = ["dataset.nside=4", "mask=full", "dataset.bands.hfi857_1.depth=700", NO_FIRAS, *held]
    config, context = configured(cache, *deep)
    problem = set_up(config, context).problem
    posterior = sample_point(problem, {}, Gibbs(chains=2, draws=1000), 0)
    gains = np.linspace(0.05, 2.5, 200)
    held = (
        problem.variation({}, lambda band, gain=gain: replace(band, gain=band.gain or gain))
        for gain in gains
    )
    chi2 = [each.fit({}).chi2 for each in held]
    density = np.exp((min(chi2) - np.array(chi2)) / 2)
    mean = np.average(gains, weights=density)
    width = np.sqrt(np.average((gains - mean) ** 2, weights=density))
    draws = posterior.draws[..., -1]
    assert 0.05 < width < 0.4
    assert draws.mean() == pytest.approx(mean, abs=0.1 * width)
    assert draws.std() == pytest.approx(width, rel=0.08)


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
