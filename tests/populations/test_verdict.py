"""The verdict, on skies with one population that look like two, and on skies with several."""

import runpy

import healpy
import numpy as np
import pytest
from helpers import nested_map, random_alm
from scipy import stats
from twin import lines

from dustsep import Band, UserError, fit_mixture
from dustsep.model.instrument import Instrument
from dustsep.populations.analysis import MixtureAnalysis
from dustsep.populations.blackbody import Blackbody
from dustsep.populations.hump import fit_hump
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines, SpectrumRanges
from dustsep.populations.valleys import false_alarm, sphere_fields
from dustsep.report.findings import findings_of
from dustsep.sampling.hmc import Hmc

PAIR = ("model=mixture", "model.pairs=[[b857,b353]]", "model.compare=[]")
NODES = {"mixture/b857_x_b353": PAIR, "multiband": ("model=multiband",)}


@pytest.fixture
def case(run, data, tmp_path):
    """Fits one of the skies of `population_skies.py`."""
    skies = runpy.run_path(str(data.parent / "cases/population_skies.py"))

    def case(kind, seed, *overrides):
        skies["write"](kind, skies["make"](kind, seed), tmp_path)
        job = ("dataset=sky", "model.subtract_cmb=false", "sampler.draws=300", *overrides)
        return run(*job, config_dir=tmp_path / "conf")

    return case


@pytest.mark.parametrize("path", NODES)
@pytest.mark.parametrize(
    ("kind", "most", "allowed"),
    [
        ("line", 2, {1}),
        ("skewed", 2, {0, 1}),
        ("two", 2, {2}),
        pytest.param("radiation", 2, {0, 1}, marks=pytest.mark.slow),
        pytest.param("two_close", 2, {0, 2}, marks=pytest.mark.slow),
        pytest.param("two", 3, {2}, marks=pytest.mark.slow),
    ],
)
def test_the_cases_get_their_verdict(case, path, kind, most, allowed):
    tree = case(kind, 0, *NODES[path], f"model.populations={most}")
    node, found = tree[path], int(tree[path]["populations_found"])
    assert found in allowed
    assert (
        node.attrs["verdict"] == ["the data cannot tell", "one population", "2 populations"][found]
    )
    assert node.sizes["population"] == found or not found
    assert (node["false_alarm"] <= 0.01) == (found == 2)
    assert findings_of(tree).tables[0].rows[0][1] == node.attrs["verdict"]
    has_spectra = "spectra" in node.children or "T" in node["posterior"]
    assert has_spectra == (found == 2 or (path == "multiband" and node.sizes["population"] == 1))


def test_the_papers_fit_stands_beside_a_verdict_that_does_not_rest_on_it(case):
    tree = case("skewed", 0, *PAIR, "model.likelihood=paper", "model.compare=[{populations:1}]")
    node, models = tree["mixture/b857_x_b353"], tree["mixture_models/b857_x_b353"]
    assert (
        models["k2"]["ln_evidence"] > models["k1"]["ln_evidence"] + 100
    )  # the paper's test is fooled
    assert (node.sizes["population"], node.attrs["verdict"]) == (2, "one population")
    assert any("A sky with one population" in text for text in findings_of(tree).statements)


def test_one_population_separates_as_far_as_the_mock_skies_say(case):
    spectra = case("smooth", 1, *PAIR, "model.likelihood=paper")["mixture/b857_x_b353/spectra"]
    own, by_chance = (
        float(spectra[key][0, 1]) for key in ("separation", "separation_one_population")
    )
    assert own > 2.5
    assert by_chance == pytest.approx(own, rel=0.4)


@pytest.mark.parametrize("ratio", [0.02, 0.1, 0.5, 3])
def test_one_line_keeps_its_slope_whatever_the_noise_in_x(ratio):
    random = np.random.default_rng(round(100 * ratio))
    true = random.lognormal(0, 0.35, 20_000)
    y = random.normal(0.092 * true, 0.004)
    fit = fit_mixture(random.normal(true, 0.002 / ratio), y, 0.002 / ratio, 0.002, draws=250)
    slope = fit["posterior/slope"].values
    assert (slope.shape[2], fit["populations_found"] < 2) == (1, True)
    assert abs(slope.mean() - 0.092) < 3 * slope.std() < 0.02 * 0.092


@pytest.mark.parametrize("count", [1, 2, 3])
def test_as_many_lines_are_found_as_there_are(count):
    x, y, *noise, _ = lines(
        3, [900] * count, [0.1, 0.2, 0.3][:count], offsets=[0, 0.05, 0.1][:count]
    )
    order = np.random.default_rng(0).permutation(len(x))
    fit = fit_mixture(*(each[order] for each in (x, y, *noise)), populations=count + 1, draws=250)
    assert (fit["populations_found"], fit.sizes["population"]) == (count, count)
    assert fit["model"].values.tolist() == [
        "k1",
        "k1_skewed",
        *(f"k{k}" for k in range(2, count + 2)),
    ]


def test_parallel_lines_are_no_populations_of_dust():
    x, y, *noise, _ = lines(3, [900, 900], [0.1, 0.1], offsets=[0, 0.05])
    fit = fit_mixture(x, y, *noise, draws=250)
    assert (fit.attrs["verdict"], "same slope" in fit.attrs["verdict_reason"]) == (
        "the data cannot tell",
        True,
    )


def test_nothing_is_claimed_without_a_comparison():
    fit = fit_mixture(*lines(3, [900, 900], [0.1, 0.3])[:4], fit_rival=False, draws=100)
    assert (fit["populations_found"], fit.attrs["verdict"], fit.sizes["population"]) == (
        0,
        "not tested",
        2,
    )


def test_arrays_that_are_maps_are_judged_on_the_sky():
    random, label = np.random.default_rng(0), nested_map(random_alm(24, slope=0), 16) > 0.5
    x = random.lognormal(0, 0.3, len(label))
    y = random.normal(np.where(label, 0.12, 0.10) * x, 0.004)
    assert fit_mixture(x, y, 0, 0.002, draws=250, ordering="nested")["populations_found"] == 2
    with pytest.raises(UserError, match="whole maps"):
        fit_mixture(x[1:], y[1:], 0, 0.002, ordering="nested")


def test_a_hump_is_recovered_with_the_likelihood_of_its_density():
    random = np.random.default_rng(0)
    level, normal = random.uniform(-2, 2, 20_000), random.normal(size=20_000)
    values = 0.1 * level**2 + np.exp(0.2 * level) * np.sinh((np.arcsinh(normal) + 0.4) / 0.8)
    hump = fit_hump(values, level)
    assert (hump.skew, hump.tail) == pytest.approx((0.4, 0.8), abs=0.04)
    stretch = (
        np.exp(0.2 * level)
        * np.cosh((np.arcsinh(normal) + 0.4) / 0.8)
        / (0.8 * np.hypot(1, normal))
    )
    true_gain = (stats.norm.logpdf(normal) - np.log(stretch) - stats.norm.logpdf(values)).sum()
    assert 0 < hump.gain - true_gain < 15


def smooth_field(random, nside, slope):
    ell = healpy.Alm.getlm(3 * nside - 1)[0]
    alm = (
        random.normal(size=2 * len(ell)).view(complex)
        * (ell > 1)
        * np.maximum(ell, 1.0) ** (slope / 2)
    )
    values = healpy.reorder(healpy.alm2map(alm, nside), r2n=True)
    return values / values.std()


CAPS = np.abs(healpy.pix2vec(16, np.arange(3072), nest=True)[2]) > 0.5


def test_mock_fields_have_the_spectrum_of_the_real_one():
    random = np.random.default_rng(0)

    def spectrum(values):
        whole = np.zeros(3072)
        whole[CAPS] = (values - values.mean()) / values.std()
        power = healpy.anafast(healpy.reorder(whole, n2r=True), iter=0)
        return np.add.reduceat(power * np.arange(48), [2, 8, 16, 32])

    fields = [smooth_field(random, 16, -2.6)[CAPS] for _ in range(20)]
    draws = [sphere_fields(stats.zscore(each), CAPS)(random) for each in fields for _ in range(3)]
    real, mock = (np.mean([spectrum(each) for each in both], axis=0) for both in (fields, draws))
    assert mock == pytest.approx(real, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, -2.6, -4])
def test_false_alarms_come_no_more_often_than_they_claim(slope):
    """Shuffled, the steep fields' chance valleys look real: the test must know of their patches."""
    random, chances = np.random.default_rng(1), []
    for _ in range(120):
        field = stats.zscore(np.exp(0.2 * smooth_field(random, 16, slope))[CAPS])
        level = random.normal(size=len(field))
        chances.append(
            [
                false_alarm(each, level, CAPS, True, 1, random)
                for each in (field, random.permutation(field))
            ]
        )
    real, shuffled = np.transpose(chances)
    assert (real <= 0.01).mean() <= 0.035
    assert (real <= 0.1).mean() <= 0.17
    assert slope > -4 or (shuffled <= 0.01).mean() > 0.15


def test_the_rival_bends_as_the_blackbody_does():
    random, ghz = np.random.default_rng(0), np.array([857, 217, 353, 545, 2998])[:, None]
    dust, heat, beta = (
        random.lognormal(0, 0.3, 4000),
        *random.normal([[20], [1.5]], [[2], [0.1]], (2, 4000)),
    )
    sky = (
        dust * (ghz / 857) ** (beta + 3) * np.expm1(41.13 / heat) / np.expm1(0.0479924 * ghz / heat)
    )
    rms = 2e-3 * np.median(sky, axis=1, keepdims=True) + 0 * sky
    points = Points.of_axes(random.normal(sky, rms), rms**2, None)
    bands = [Band(f"b{each}", each, unit="MJy/sr") for each in ghz.ravel()]
    straight, bent = (
        MixtureAnalysis(points, Lines(), Hmc(), 0, "", blackbody=each).decide().verdict
        for each in (None, Blackbody(Instrument(bands), np.eye(5), SpectrumRanges()))
    )
    assert straight.evidence["k2"].log_value > straight.evidence["k1_skewed"].log_value
    assert bent.evidence["k1_skewed"].log_value > bent.evidence["k2"].log_value + 100
    assert bent.text == "one population"
