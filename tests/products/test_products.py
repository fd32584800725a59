"""What is made of a fit: robustness, the single spectrum, predictions, new laws and array calls."""

import healpy
import numpy as np
import pytest
from helpers import configured
from scipy.optimize import least_squares

import dustsep
from dustsep import Band, UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust, PowerLaw, Tabulated
from dustsep.simulate.observation import horn_bandpass
from dustsep.simulate.skies import observation_of

BANDS = [
    Band(f"b{ghz}", ghz, bandpass=horn_bandpass("b", 0.85 * ghz, 1.15 * ghz))
    for ghz in (100, 143, 217, 353, 545, 857, 3000)
]
FREE_DUST = "sampler.parameters=[cold_T,cold_beta,hot_T,hot_beta]"
PLANES = ("grid.around_model.plane_points=3", "grid.around_model.line_points=3")


def dust_in_bands(amplitude, temperature, beta):
    return (
        amplitude * Instrument(BANDS).mixing_matrix({"dust": Dust(T=temperature, beta=beta)})[:, 0]
    )


def test_single_dust_gives_scipys_answers():
    random = np.random.default_rng(0)
    truth = random.uniform([30, 9, 1], [3000, 40, 2.6], (37, 3))
    data = np.transpose([dust_in_bands(*row) for row in truth])
    rms = 0.01 * data + 1e-3
    data = random.normal(data, rms)
    data[1, :5], data[2:, 5] = np.nan, np.nan
    fit = dustsep.fit_single_dust(data, rms, BANDS, priors={"T": {}, "beta": {}})
    assert np.isnan(fit["T"][5])
    for pixel in np.delete(np.arange(37), 5):
        found = least_squares(
            lambda p, pixel=pixel: np.nan_to_num(
                (dust_in_bands(*p) - data[:, pixel]) / rms[:, pixel]
            ),
            truth[pixel],
            x_scale="jac",
            ftol=1e-13,
        )
        errors = np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))
        ours = np.array(
            [
                [fit[name + end].values[pixel] for name in ("amplitude", "T", "beta")]
                for end in ("", "_rms")
            ]
        )
        assert (np.abs(ours[0] - found.x) < 1e-3 * errors).all()
        assert ours[1] == pytest.approx(errors, rel=1e-3)


def test_products_describe_the_stored_maps(run):
    tree = run("dataset.nside=32", *PLANES, "model.products.nside=16")
    best, maps, residuals = tree["best"], tree["maps"], tree["residuals"]
    assert residuals["residual"].sizes == {"band": 34, "pixel": 3072}
    pulls = (residuals["residual"] / residuals["noise_rms"]).std("pixel")
    assert ((pulls > 0.6) & (pulls < 1.05)).all()
    left = residuals["frequency_residual"].var("pixel") / residuals["frequency_dust"].var("pixel")
    assert (left < 1 - best["efficiency"].values[[0, 4, 11, 19, 27, 30]]).all()
    assert tree["dust/share"].sum("dust").values == pytest.approx(1, abs=1e-5)
    matrix = tree["dust/correlation_matrix"]
    assert matrix.sel(map="cold", other_map="hi") == best["correlation"].sel(pair="cold_x_hi")
    assert matrix.sel(map="near", other_map="halpha") == pytest.approx(
        np.corrcoef(maps["near"], maps["halpha"])[0, 1], abs=0.1
    )
    model, data = (tree["single_dust"][source] for source in ("model", "data"))
    assert np.std((data["T"] - model["T"]) / data["T_rms"]) < 1
    assert 11 < model["T"].median() < 20


@pytest.mark.slow
def test_the_jackknife_matches_noise_on_a_true_model_and_grows_on_a_false_one(run):
    job = (
        "dataset.nside=32",
        "sampler=joint",
        FREE_DUST,
        "sampler.draws=100",
        "model.products.systematics=null",
    )
    true, false = (run(*job, *extra)["best"] for extra in ([], ["~model.components.halpha"]))
    ratios = [
        (best["parameter_jackknife"] / best["parameter_rms"]).dropna("parameter")
        for best in (true, false)
    ]
    assert ratios[0].values == pytest.approx(1, abs=0.45)
    assert ratios[1].max() > 3


def test_a_systematic_shift_is_what_a_whole_refit_finds(run):
    job = (
        "dataset.nside=32",
        "sampler=joint",
        FREE_DUST,
        "grid.polish=false",
        "sampler.draws=20",
        "model.products.jackknife=false",
    )
    before, after = (
        run(*job, *(f"dataset.bands.hfi545_{horn}.gain={gain}" for horn in "124"))
        for gain in (1, 1.006)
    )
    table = before["systematics"].to_dataset()
    assert list(table["shift"].values) == [
        "gain_545",
        "bandpass_centre",
        "co_response",
        "zero_level",
    ]
    for name in table["parameter"].values:
        change = table["parameter_change"].sel(shift="gain_545", parameter=name).item()
        noise = before["best/parameter_rms"].sel(parameter=name).item()
        refitted = float(after["best"][name] - before["best"][name])
        assert change == pytest.approx(refitted, abs=0.7 * noise)
    cold = table["parameter_change"].sel(shift="gain_545", parameter="cold_T")
    assert cold > 5 * before["best/parameter_rms"].sel(parameter="cold_T")
    assert abs(table["chi2_change"].sel(shift="zero_level")) < 0.1
    assert table["chi2_change"].sel(shift="co_response") > 100


def test_prediction_in_a_new_band(cli, cache, tmp_path):
    job = ("dataset.nside=16", "grid=single", "report=false", "output=run")
    assert cli(*job)[0] == 0
    (tmp_path / "so.txt").write_text("250 1\n280 1\n310 1\n")
    bands = (
        "predict.bands.so280={frequency_ghz:280,unit:uK_CMB,bandpass:so.txt}",
        "predict.bands.line={frequency_ghz:545,unit:uK_RJ}",
    )
    assert cli("task=predict", "output=run", *bands)[0] == 0
    truth = observation_of(configured(cache, *job)[0].dataset)
    laws = {
        name: law for name, law in truth.settings.truth.components.items() if isinstance(law, Dust)
    }
    values, header = healpy.read_map(tmp_path / "run/predicted/line.fits", nest=True, h=True)
    assert dict(header)["TUNIT1"] == "uK_RJ"
    assert values == pytest.approx(sum(truth.sky[name] for name in laws), rel=0.01, abs=0.2)
    band = Band("b", 280, "uK_CMB", dustsep.Bandpass.from_samples([250, 280, 310], [1, 1, 1]))
    expected = Instrument([band]).mixing_matrix(laws)[0] @ [truth.sky[name] for name in laws]
    assert healpy.read_map(tmp_path / "run/predicted/so280.fits", nest=True) == pytest.approx(
        expected, rel=0.01, abs=0.5
    )


def test_a_table_of_a_power_law_is_that_power_law():
    ghz, bands = np.array([10.0, 90, 111, 5000]), Instrument(BANDS)
    laws = {
        "power": PowerLaw(beta=-3.1, reference_ghz=30),
        "table": Tabulated(ghz=ghz, values=7 * ghz**-1.1, quantity="intensity", reference_ghz=30),
    }
    power, table = bands.mixing_matrix(laws).T
    assert table == pytest.approx(power, rel=1e-8)


def test_arrays_in_with_synchrotron_and_spinning_dust():
    random = np.random.default_rng(0)
    peak = {"ghz": [5, 15, 25, 40, 80], "values": [0.1, 0.7, 1, 0.5, 0.02]}
    bands = [
        Band(f"b{ghz}", ghz, "uK_RJ", monopole=0, gain=None if ghz == 44 else 1)
        for ghz in (11, 17, 23, 30, 44, 70, 100, 143, 353, 545)
    ]
    spinning = {"sed": "table", "quantity": "intensity", "reference_ghz": 23, **peak}
    laws = {
        "cmb": Cmb(),
        "dust": Dust(T=19.6, beta=1.53),
        "sync": PowerLaw(beta=-3.0, reference_ghz=23),
        "ame": Tabulated(**spinning),
    }
    truth = random.uniform(50, 500, (4, 768))
    data = random.normal(Instrument(bands).mixing_matrix(laws) @ truth, 1.0)
    data[4] *= 1.02
    overrides = [
        "model=single",
        "model.components.sync={sed:powerlaw,beta:-2.7,reference_ghz:23}",
        f"model.components.ame={spinning}".replace("'", "").replace(" ", ""),
        "grid.scans.sync.sync.beta=[-3.1,-3.0,-2.9]",
    ]
    tree = dustsep.fit_components(data, np.ones(10), bands, overrides, region=np.arange(768) > 9)
    assert (tree["grid_best/sync_beta"], tree["best/region_pixels"]) == (-3.0, 758)
    assert abs(tree["best/sync_beta"] + 3) < 3 * tree["best/parameter_error"].sel(
        parameter="sync_beta"
    )
    assert tree["best/gain"].sel(band="b44") == pytest.approx(1.02, abs=0.002)
    assert np.std((tree["maps/ame"] - truth[3]) / tree["maps/ame_rms"]) == pytest.approx(1, abs=0.1)
    with pytest.raises(UserError, match="12 nside² pixels"):
        dustsep.fit_components(data[:, :700], 1.0, bands, overrides)


@pytest.mark.parametrize("name", ["hotcold", "panels"])
def test_each_recipe_runs_to_its_report(run, tmp_path, name):
    run(f"+experiment={name}", *PLANES, "report=true", f"output={tmp_path}")
    figures = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert {
        "sed",
        "correlations",
        "scatter_hot",
        "shares",
        "single_T_model",
        "frequencies",
        "residuals",
        "efficiency",
    } <= figures
    assert ("kept_near_cold" in figures) == (name == "panels")
