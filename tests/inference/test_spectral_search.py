"""The search and the posteriors over spectral parameters: refine, joint, moments and the plain sampler."""

import numpy as np
import pytest
from helpers import assert_same_bits, configured, launch, needs_mpi, responses_at
from scipy.stats import truncnorm
from twin import pixel_fits

import dustsep
from dustsep.likelihood.design import unblock
from dustsep.report.findings import findings_of
from dustsep.simulate.skies import observation_of
from dustsep.workflows.components.setup import set_up

NAMES = ("cold_T", "cold_beta", "hot_T", "hot_beta")
NO_FIRAS = "dataset.use_low_resolution=false"
BARE = (
    "model.products={jackknife:false,systematics:null,single_dust:[],varying_rivals:false,spectra:null}",
)
FREE_DUST = f"[{','.join(NAMES)}]"
JOINT = ("sampler=joint", f"sampler.parameters={FREE_DUST}")
REFINE = ("grid=refine", f"grid.refine.parameters={FREE_DUST}", "grid.refine.dense.plane_points=5")
GLOBAL_MINIMUM = 345377.2


@pytest.fixture
def challenge(run, data):
    folder = data / "challenge"
    return lambda *overrides: run(
        "dataset=challenge",
        f"dataset.root={folder}",
        "mask=full",
        *overrides,
        config_dir=folder / "conf",
    )


def starts():
    """The rival maximum, and then anywhere in the prior, hot and cold swapped or not."""
    drawn = (
        np.random.default_rng(0).uniform([10, 0.5, 10, 0.5], [35, 3.5, 35, 3.5], (4, 4)).round(2)
    )
    return [
        (11.1, 1.84, 19.65, 2.9),
        *(pytest.param(tuple(row), marks=pytest.mark.slow) for row in drawn),
    ]


@pytest.mark.parametrize("start", starts())
@pytest.mark.parametrize("method", [JOINT, REFINE], ids=["joint", "refine"])
def test_any_start_ends_at_the_global_minimum(challenge, method, start):
    model = [
        f"model.components.{name.replace('_', '.')}={value}"
        for name, value in zip(NAMES, start, strict=True)
    ]
    tree = challenge(*method, *model, *BARE)
    assert float(tree["best/chi2"]) == pytest.approx(GLOBAL_MINIMUM, abs=0.5)
    rival = tree["rivals"].to_dataset().isel(rival=0)
    assert [rival["hot_T"], rival["hot_beta"], rival["chi2"] - GLOBAL_MINIMUM] == pytest.approx(
        [19.65, 2.9, 33], rel=0.02
    )
    widths = tree["best/parameter_rms"].sel(parameter=list(NAMES)).values
    assert widths == pytest.approx([0.014, 0.0021, 0.036, 0.0044], rel=0.12)
    if method == JOINT:
        assert tree["best/sampler_converged"]
        assert tree["best/effective_draws"] > 400
        assert tree["posterior/hot_T"].dims == ("chain", "draw")


@pytest.mark.slow
def test_the_nearby_dusts_curved_ridge_is_sampled(challenge):
    tree = challenge(
        "sampler=joint",
        f"sampler.parameters=[{','.join(NAMES)},near_T,near_beta]",
        "sampler.draws=500",
        *BARE,
    )
    assert tree["best/sampler_converged"]
    low, high = np.percentile(tree["posterior/near_T"], [1, 99])
    assert low < 16.3 < 18 < high  # the truth is far out along the ridge


def test_a_scale_is_freed_only_when_the_data_ask_for_it(run):
    fitted = ("grid=single", "model.components.cold.fit.T=true", *BARE)
    right, wrong, held = (
        run(*fitted, *extra)
        for extra in (
            [],
            ["model.components.near.scale=1.1"],
            ["model.components.near={scale:1.1,fit:{scale:false}}"],
        )
    )
    assert (right["best"].attrs["freed"], wrong["best"].attrs["freed"]) == ([], ["near_scale"])
    assert "Freed because the data ask for it: near_scale." in findings_of(wrong).statements
    assert abs(wrong["best/near_scale"] - 1) < 3 * wrong["best/parameter_error"].sel(
        parameter="near_scale"
    )
    assert wrong["best/chi2"] < right["best/chi2"]
    assert (right["best/near_scale"], held["best/near_scale"]) == (1, 1.1)


def test_refine_says_when_it_ends_on_an_edge(run):
    tree = run(
        "grid=refine",
        "grid.refine.bounds.cold_beta=[1.0,1.84]",
        "grid.refine.parameters=[cold_beta]",
        "model.components.near.fit.scale=false",
        "grid.refine.dense={plane_points:3,line_points:3}",
        *BARE,
    )
    assert "cold_beta lies on an edge of its prior." in findings_of(tree).cautions
    assert 1.8 < tree["best/parameter_limit"].sel(parameter="cold_beta") < 1.84
    assert {row[0]: row[1] for row in findings_of(tree).tables[0].rows}["cold_beta"].startswith(
        "> 1.8"
    )


@pytest.mark.slow
def test_joint_errors_cover_the_truth(run, cache):
    pulls = {name: [] for name in (*NAMES, "gain", "cold", "hot")}
    for seed in range(16):
        job = (
            f"seed={seed}",
            "dataset.nside=16",
            *JOINT,
            "sampler.chains=2",
            "sampler.draws=150",
            *BARE,
        )
        tree, sky = run(*job), observation_of(configured(cache, *job)[0].dataset).sky
        for name, true in zip(NAMES, (11, 1.85, 30, 1.75), strict=True):
            pulls[name].append(
                (tree["posterior"][name].mean() - true) / tree["posterior"][name].std()
            )
        pulls["gain"].append(
            ((tree["best/gain"] - 1.1347) / tree["best/gain_rms"]).sel(band="hfi857_4")
        )
        for name in ("cold", "hot"):
            pulls[name].append(
                (tree["maps"][name].values - sky[name]) / tree["maps"][f"{name}_rms"].values
            )
    widths = {name: np.sqrt(np.mean(np.square(values))) for name, values in pulls.items()}
    print(widths)
    assert list(widths.values()) == pytest.approx([1] * 7, abs=0.5)  # 3σ for 16 values


def test_a_poor_fit_leads_with_the_widened_range(run):
    tree = run(*JOINT, "grid.polish=false", "sampler.draws=50", "~model.components.freefree", *BARE)
    best = tree["best"].to_dataset().sel(parameter="cold_T")
    reduced = float(tree["best/chi2"] / tree["best/dof"])
    assert reduced > 1.3
    assert "errors are widened" in findings_of(tree).lead[0]
    assert best["parameter_error"] > np.sqrt(reduced) * best["parameter_rms"]
    assert best["range_high"] - best["cold_T"] == pytest.approx(
        np.sqrt(10 * reduced) * float(best["parameter_rms"])
    )
    assert tree["sample_stats/physical"].dims == ("chain", "draw")


def test_firas_counts_once(cache):
    """χ² gains what FIRAS adds at its own resolution, and the horns' own χ² there is not added again."""
    with_firas, without = (
        set_up(*configured(cache, "dataset.nside=32", "mask=full", *extra)).problem
        for extra in ([], [NO_FIRAS])
    )
    fit, low = with_firas.fit({}), with_firas.low
    assert fit.dof - without.fit({}).dof == 6 * 3072 - 6
    model, chi2 = responses_at(with_firas, {}), []
    for group, count in ((with_firas.group, 34), (low, 40), (low, 34)):
        data, weight = (unblock(group.blocks, row)[:count] for row in (0, 1))
        known = (
            fit.gain[:, None]
            * (model.template_response @ group.maps[list(with_firas.sky.template_rows)])
            + fit.monopole[:, None]
        )
        chi2.append(
            (
                weight
                * pixel_fits(
                    data, weight, (fit.gain[:, None] * model.response)[:count], known[:count]
                )[2]
                ** 2
            ).sum()
        )
    assert fit.chi2 == pytest.approx(chi2[0] + chi2[1] - chi2[2], abs=0.1)
    assert (chi2[1] - chi2[2]) / (6 * 3072) == pytest.approx(1, abs=0.04)


def test_firas_narrows_the_gain_and_hot_temperature(run):
    trees = [run(*JOINT, "sampler.draws=100", *BARE, *extra) for extra in ([], [NO_FIRAS])]
    with_firas, without = (
        [float(tree["posterior/hot_T"].std()), tree["best/gain_rms"].sel(band="hfi857_1").item()]
        for tree in trees
    )
    print(with_firas, without)
    assert (np.array(with_firas) < 0.9 * np.array(without)).all()
    residual = trees[0]["low_resolution/residual"].sel(band="firas857")
    assert float(residual.std()) == pytest.approx(0.8 / 3.66, rel=0.1)


@pytest.mark.parametrize(
    "firas", [NO_FIRAS, pytest.param("dataset.use_low_resolution=true", marks=pytest.mark.slow)]
)
def test_the_plain_sampler_agrees_where_it_can_mix(run, firas):
    held = ("grid=single", "dataset.nside=8", firas, "dataset.bands.hfi857_1.gain=0.99362", *BARE)
    plain, blocked = (
        run(*held, f"sampler={name}", "sampler.draws=1500") for name in ("gibbs_plain", "gibbs")
    )
    assert plain["best/sampler_converged"]
    for name in ("gain", "monopole"):
        ours, theirs = (
            tree["posterior"][name].values.reshape(6000, -1) for tree in (plain, blocked)
        )
        free = theirs.std(axis=0) > 1e-15
        assert (
            np.abs(ours.mean(axis=0) - theirs.mean(axis=0))[free] < 0.25 * theirs.std(axis=0)[free]
        ).all()
        assert ours.std(axis=0)[free] == pytest.approx(theirs.std(axis=0)[free], rel=0.15)


def test_the_plain_sampler_says_that_four_free_gains_do_not_mix(run):
    tree = run("grid=single", "dataset.nside=8", NO_FIRAS, "sampler=gibbs_plain", *BARE)
    assert not tree["best/sampler_converged"]
    assert any(
        "gibbs_plain sampler has not converged" in text for text in findings_of(tree).cautions
    )


@pytest.mark.parametrize("extra", [[], ["dataset.bands.hfi545_1.monopole=0"]])
def test_moments_agree_with_exact_points(run, extra):
    job = ("dataset.nside=32", "grid.polish=false", *BARE, *extra)
    quick, exact = run("sampler=moments", "sampler.recomputed=8", *job), run(*job)
    assert quick["best/chi2"] == exact["best/chi2"]
    for name, scan in exact["scans"].items():
        ours, lowest = quick["scans"][name], float(exact["best/chi2"])
        np.testing.assert_allclose(ours["chi2"] - lowest, scan["chi2"] - lowest, rtol=0.06, atol=8)
        np.testing.assert_allclose(ours["correlation"], scan["correlation"], atol=0.01)
        np.testing.assert_allclose(ours["negative_fraction"], scan["negative_fraction"], atol=0.015)
        np.testing.assert_allclose(ours["gain_rms"], scan["gain_rms"], rtol=0.25)
        np.testing.assert_allclose(ours["gain"], scan["gain"], atol=0.002)
        assert (ours["chi2"] == scan["chi2"]).values[ours["exact"].values].all()
    assert any("were fitted again exactly" in text for text in findings_of(quick).statements)


@needs_mpi
@pytest.mark.parametrize(
    "job",
    [
        ("sampler=joint", "sampler.draws=30"),
        ("grid=refine", "grid.refine.dense={plane_points:5,line_points:3}", "sampler=moments"),
        ("grid=single", "sampler=gibbs_plain", "sampler.draws=50", "sampler.warmup=5"),
    ],
)
def test_ranks_change_no_bit(run, tmp_path, cache, job):
    done = launch(3, *job, *BARE, "dataset.nside=16", "report=false", cache, f"output={tmp_path}")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(tmp_path), run(*job, *BARE))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampler=joint", "mask=cosmoglobe"], "needs one mask"),
        (["sampler=joint", "sampler.parameters=[warm_T]"], "no parameter warm_T"),
        (["dataset.bands.firas857.gain=fit"], "calibrates the others"),
    ],
)
def test_mistakes(run, overrides, message):
    with pytest.raises(dustsep.UserError, match=message):
        run(*overrides)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0.0, 2.0])
def test_a_bound_through_the_posterior_truncates_it(run, cut):
    job = (
        "sampler=joint",
        "sampler.parameters=[cold_T,cold_beta]",
        "model.products.systematics=null",
    )
    job += ("model.products.jackknife=false", "sampler.draws=400")
    free = run(*job)["posterior/cold_T"].values
    low = free.mean() + cut * free.std()
    tree = run(*job, f"sampler.bounds={{cold_T:[{low},20]}}")
    pulls, law = (
        (tree["posterior/cold_T"].values - free.mean()) / free.std(),
        truncnorm(cut, np.inf),
    )
    assert tree["best/effective_draws"] > 200
    assert (pulls.mean(), pulls.std()) == pytest.approx((law.mean(), law.std()), abs=0.1)
