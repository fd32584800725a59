"""`model=mixture` and `model=hotcold_mixture` on maps."""

import json

import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from helpers import assert_same_bits, configured, launch, needs_mpi

import dustsep
from dustsep.model.laws import Dust
from dustsep.populations import membership
from dustsep.populations.axes import Axes, Axis, high_pass, template_cleaner
from dustsep.products.cleaning import CleanedSky
from dustsep.report.findings import findings_of
from dustsep.report.mixture_checks import models_of
from dustsep.simulate.skies import observation_of
from dustsep.sky.masks import build_masks
from dustsep.workflows.components.setup import set_up
from dustsep.workflows.preparation import prepare

PAIR = "ghz857_x_ghz353"
ONE_PAIR = (
    "model=mixture",
    "model.pairs=[[ghz857,ghz353]]",
    "model.compare=[]",
    "sampler.draws=300",
)


def observed(run, data, *overrides):
    folder = data / "observed"
    return run(
        "dataset=observed",
        f"dataset.root={folder}",
        "model=mixture",
        f"mask.file={folder}/GAL_PlanckMasks_64.fits",
        "model.pairs=[[hi,hfi857],[hfi857,hfi100]]",
        *overrides,
        config_dir=folder / "conf",
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_observed_maxima(run, data, seed):
    tree = observed(
        run,
        data,
        f"seed={seed}",
        "model.likelihood=paper",
        "model.compare=[{populations:1}]",
        "sampler.draws=400",
    )
    answers = json.loads((data / "observed/answers.json").read_text())
    for pair, by_count in answers["mixture_maximum_likelihood_inside_prior"].items():
        for count, expected in by_count.items():
            node = tree[f"mixture_models/{pair}/k{count}"]
            assert float(node["ln_likelihood"]) == pytest.approx(
                expected.pop("ln_likelihood"), abs=0.06
            )
            for name, values in expected.items():
                assert node[f"ml_{name}"].values == pytest.approx(values, rel=1e-3)
    cautions = " ".join(findings_of(tree).cautions)
    assert "hi × hfi857: variance of population 1 is at its upper prior bound" in cautions
    assert "hi × hfi857: with one line flat, ln L is 1,978 higher" in cautions
    cloud = healpy.query_disc(
        64, healpy.ang2vec(302.8, -44.3, lonlat=True), np.radians(2), nest=True
    )
    assert np.nanmean(tree["mixture/hi_x_hfi857/probability"].values[1, cloud]) > 0.99


def test_two_true_populations_are_found(run, cache):
    tree = run(*ONE_PAIR, "dataset.nside=64")
    node, config = tree["mixture"][PAIR], configured(cache, "model=mixture")[0]
    assert (node["populations_found"], node.attrs["verdict"]) == (2, "2 populations")
    assert node["ml_slope"].values == pytest.approx([0.093, 0.110], rel=0.06)
    assert node["ml_fraction"].values == pytest.approx([0.78, 0.22], abs=0.04)
    label = observation_of(config.dataset).fields["label"]
    probability = node["probability"].values[1]
    for low in (0.0, 0.25, 0.5, 0.75):  # the probabilities are calibrated
        members = (probability > low) & (probability <= low + 0.25)
        assert label[members].mean() == pytest.approx(probability[members].mean(), abs=0.1)
    assert node["coherence"] > node["coherence_shuffled"] + 20 * node["coherence_shuffled_rms"]
    smoothed = node["probability_smoothed"].values[1]
    assert np.mean((smoothed > 0.5) == label) > np.mean((probability > 0.5) == label)
    spectra, truth = node["spectra"], config.dataset.truth.populations.values()
    assert spectra["best_T"].values == pytest.approx([each.T for each in truth], abs=0.6)
    assert spectra["best_beta"].values == pytest.approx([each.beta for each in truth], abs=0.05)
    assert spectra["separation"][0, 1] > 2 * spectra["separation_one_population"][0, 1] > 2


def test_fractions_that_follow_brightness_do_not_bias_the_slopes():
    random = np.random.default_rng(0)
    x = random.lognormal(0.2, 0.5, 20_000)
    label = random.random(len(x)) < 1 / (1 + np.exp(1 + 2 * (x - 1.3)))
    y = np.where(label, 0.11, 0.10) * x + random.normal(0, 0.006, len(x))
    pulls = []
    for has_trend in (False, True):
        fit = dustsep.fit_mixture(
            x, y, 0, 0.003, fraction_trend=has_trend, draws=250, fit_rival=False
        )
        slope = fit["posterior/slope"].values.reshape(-1, 2)
        pulls.append(np.abs((slope.mean(axis=0) - [0.10, 0.11]) / slope.std(axis=0)).max())
    assert pulls[0] > 8
    assert pulls[1] < 3
    assert fit["posterior/fraction"][..., 1].mean() == pytest.approx(label.mean(), abs=0.03)


def true_slopes(cache, x, y):
    bands = {band.name: band for band in prepare(*configured(cache, "model=mixture")).main.bands}
    readings = [
        [b.response(law.spectrum) * b.conversion(b.unit, "MJy/sr") for b in (bands[x], bands[y])]
        for law in (Dust(T=22.0, beta=1.50), Dust(T=21.5, beta=1.32))
    ]
    return np.array([up / across for across, up in readings])


@pytest.mark.parametrize(("x", "y"), [(545, 353), (353, 857)])
def test_scatter_in_x_does_not_bias_the_slopes(run, cache, x, y):
    job, pulls = (*ONE_PAIR, "dataset.nside=64", f"model.pairs=[[ghz{x},ghz{y}]]"), []
    for uses in (True, False):
        tree = run(
            *job, "model.spectra=null", "model.fit_rival=false", f"model.use_reference={uses}"
        )
        slopes = np.concatenate(tree[f"mixture/ghz{x}_x_ghz{y}/posterior/slope"].values)
        truth = np.sort(true_slopes(cache, f"hfi{x}", f"hfi{y}"))
        pulls.append(np.abs((slopes.mean(axis=0) - truth) / slopes.std(axis=0)).max())
    assert pulls[0] < 2 < pulls[1]


@pytest.mark.parametrize("job", [ONE_PAIR, ("model=multiband", "sampler.draws=300")])
def test_a_gain_that_is_not_known_widens_every_slope_alike(run, job):
    known, loose = (
        run(*job, "model.fit_rival=false", *gain)
        for gain in ([], ["dataset.bands.hfi857.gain=fit"])
    )
    path = "multiband" if "multiband" in known.children else f"mixture/{PAIR}"
    before, after = (
        np.concatenate(tree[path]["posterior/slope"].values) for tree in (known, loose)
    )
    factors = np.log(np.abs(after / before)).reshape(len(after), -1)
    assert factors.std(axis=0) == pytest.approx(0.1, rel=0.1)
    assert np.ptp(factors, axis=1).max() < 1e-6
    assert any("hfi857" in note for note in loose.attrs["notes"])


def test_threads_change_no_bit(run):
    job = (*ONE_PAIR, "dataset.nside=64", "sampler.draws=100", "model.spectra=null")
    assert_same_bits(run(*job), run(*job, "threads=3"))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_one_population_with_a_varying_slope_is_not_called_two(run, seed):
    # A change of 0.056 in β moves this slope by 5%.
    truth = ("~dataset.truth.populations.clouds", "dataset.truth.beta_variation=0.056")
    tree = run(
        *ONE_PAIR,
        *truth,
        "dataset.nside=64",
        f"seed={seed}",
        "model.compare=[{populations:1}]",
        "model.likelihood=paper",
    )
    models = models_of(tree, PAIR)
    assert (
        models["k2"]["ln_evidence"] > models["k1"]["ln_evidence"] + 20
    )  # the paper's test is fooled
    assert tree["mixture"][PAIR]["populations_found"] < 2


def test_labels_that_follow_brightness_alone_are_not_coherent():
    random, used = np.random.default_rng(0), np.ones(3072, bool)
    x = healpy.pix2vec(16, np.arange(3072), nest=True)[2]
    probability = random.beta(1.1 + x, 1.1 - x)
    test = membership.coherence(np.array([probability, 1 - probability]), used, x, random)
    assert test.observed > 0.3
    assert test.p_value > 0.02


def test_high_pass_is_the_papers_window():
    directions = np.array(healpy.pix2vec(64, np.arange(49152), nest=True))
    kept = np.abs(directions[2]) > 0.4
    for ell, expected in ((1, 0), (8, 0), (20, (1 - np.cos(2 * np.pi * 12 / 50)) / 2), (40, 1)):
        values = np.polynomial.legendre.Legendre.basis(ell)(directions[0])
        whole = high_pass(Axis(values + 5, np.ones(49152), ""), np.ones(49152, bool))
        assert whole.values == pytest.approx(expected * values, abs=2e-3)
    masked = high_pass(Axis(directions[0] + 5 + 1e6 * ~kept, np.ones(49152), ""), kept)
    assert np.abs(masked.values[kept]).max() < 1e-9


def test_masks_of_the_mixture_paper(cache):
    def region(name):
        config, context = configured(cache, "model=mixture", "dataset.nside=32", f"mask={name}")
        return build_masks(config.mask, prepare(config, context).main).region

    assert [region(name).mean() for name in ("lr40", "lr60", "spider")] == pytest.approx(
        [0.4, 0.6, 0.049], abs=1e-3
    )
    lon, lat = healpy.pix2ang(32, np.arange(12288), nest=True, lonlat=True)
    sky = SkyCoord(lon, lat, unit="deg", frame="galactic").icrs
    assert np.array_equal(
        region("spider"), (abs(sky.ra.deg - 50) < 30) & (abs(sky.dec.deg + 36.5) < 21.5)
    )


@pytest.mark.parametrize("cleaning", ["template", "fit"])
def test_cleaned_bands_have_the_noise_that_they_claim(cache, cleaning):
    """Two noise levels on one sky differ by noise alone."""
    results = []
    for scale in (1, 1e-3):
        sky = ("dataset.nside=32", f"dataset.noise_scale={scale}", "mask=full")
        setup = set_up(*configured(cache, *sky, "dataset.bands.hfi100_1.depth=2e-5"))
        problem, group = setup.problem, setup.dataset.main
        cleaner = template_cleaner(group, subtract_cmb=True)
        if cleaning == "fit":
            cleaner = CleanedSky(problem, problem.fit({}).vector)
        results.append(
            [Axes(group, cleaner)[name] for name in ("ghz100", "ghz217", "hfi353_2", "ghz545")]
        )
    for noisy, quiet in zip(*results, strict=True):
        errors = noisy.values - quiet.values
        assert np.std((errors - errors.mean()) / np.sqrt(noisy.variance)) == pytest.approx(
            1, abs=0.04
        )


def test_the_evidence_recipe_gives_table_3(run, tmp_path):
    tree = run("+experiment=evidence", "sampler.draws=100", "report=true", f"output={tmp_path}")
    assert len(tree["mixture"].children) == 5
    for pair in tree["mixture"].children:
        assert list(models_of(tree, pair)) == [
            "k1",
            "k2",
            "k1_noscatter",
            "k2_noscatter",
            "k3_noscatter",
        ]
    assert all(
        "units" in variable.attrs for node in tree.subtree for variable in node.variables.values()
    )
    assert {"spectra.png", f"corner_{PAIR}.png", f"trace_{PAIR}.png"} <= {
        f.name for f in (tmp_path / "figures").iterdir()
    }


def test_the_evidence_recipe_takes_dynesty(run):
    tree = run(
        "+experiment=evidence",
        *ONE_PAIR[1:3],
        "sampler=dynesty",
        "sampler.live_points=30",
        "model.populations=1",
    )
    assert 0.1 < tree["mixture"][PAIR]["ln_evidence_error"] < 2
    assert tree["mixture"][PAIR]["posterior"].sizes["chain"] == 1


HOTCOLD = (
    "model=hotcold_mixture",
    "grid=single",
    "grid.scans.cold.cold.T=[10.5,11]",
    "population_sampler.draws=100",
)


def test_hotcold_mixture(run, tmp_path):
    two = (*HOTCOLD, "model.fit_rival=false")
    tree = run(*two, "grid.polish=false", "report=true", f"output={tmp_path}")
    scan = tree["scans/cold"].to_dataset()
    assert scan["slope"].dims == ("cold_T", "mixture_pair", "population")
    best = scan.sel(cold_T=11, mixture_pair=PAIR)
    assert best["ln_evidence"] == tree["mixture"][PAIR]["ln_evidence"]
    correlation = tree["mixture"][PAIR]["correlation"].sel(map="hot_share")
    assert best["hot_share_correlation"].values == pytest.approx(correlation.values, nan_ok=True)
    maps = tree["maps"]
    dust = maps["hot"] + maps["cold"] + maps["near"] + maps["halpha"]
    assert maps["hot_share"].values[dust > 1] == pytest.approx(
        (maps["hot"] / dust).values[dust > 1], abs=1e-3
    )
    assert "by construction" in (tmp_path / "report.html").read_text()
    # After the search, the mixture is fitted at its minimum, which lies just off the grid.
    searched = run(*two)["mixture"][PAIR]["ln_evidence"].item()
    assert searched != best["ln_evidence"]
    assert searched == pytest.approx(best["ln_evidence"].item(), rel=0.01)


def test_the_scans_hold_the_model_that_won(run):
    tree = run(*HOTCOLD, "grid.polish=false")
    best, node = (
        tree["scans/cold"].to_dataset().sel(cold_T=11, mixture_pair=PAIR),
        tree["mixture"][PAIR],
    )
    assert (node.sizes["population"], best["false_alarm"]) == (1, node["false_alarm"])
    assert best["populations_found"] == node["populations_found"]
    assert best["slope"].values == pytest.approx(
        [float(node["posterior/slope"].mean()), np.nan], nan_ok=True
    )


@needs_mpi
@pytest.mark.parametrize("job", [ONE_PAIR, HOTCOLD])
def test_ranks_change_no_bit(run, tmp_path, cache, job):
    """Three ranks share one pair's chains."""
    done = launch(3, *job, "dataset.nside=16", "report=false", cache, f"output={tmp_path}")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(tmp_path), run(*job))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampler=gibbs"], "cannot use sampler=gibbs"),
        (["grid=dense"], "no components to scan"),
        (["model.pairs=[[ghz857,ghz900]]"], "the dataset has no ghz900"),
        (["model.pairs=[[ghz857,hfi857]]"], "share a band"),
        (["dataset=sim_lines", "model.pairs=[[x,y]]"], "needs a map `cmb`"),
        (["dataset.nside=4", "mask.sky_fraction=0.03"], "usable points cannot constrain"),
        (["model=hotcold", "sampler=hmc"], "cannot use sampler=hmc"),
    ],
)
def test_mistakes(cli, tmp_path, overrides, message):
    status, _, errors = cli("model=mixture", *overrides)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not list(tmp_path.iterdir())
