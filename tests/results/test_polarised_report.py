"""What the terminal and the page say of polarised fits, their spectra and r."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.report.findings import findings_of
from dustsep.results.store import Store, Variable, labels, read_result

CONSTANT = ("model.components.dust.fit={beta:{},T:false}", "model.components.sync.fit.beta=false")
PATCHES = ("model.components.dust.fit={beta:{nside:1},T:false}", CONSTANT[1])
SKY = ("model=polarised", "dataset.nside=8", "mask=full")


@pytest.fixture(scope="module")
def varying(run):
    return Path(run(*SKY, *PATCHES).attrs["config"]["output"])


def add_cosmology(folder, r_best=0.001, bb_chi2=8.0, bias=0.0, coverage=0.95):
    """Store a Gaussian likelihood with σ(r) = 0.002, and realisations with this bias."""
    r, lensing, ell = np.linspace(0, 0.03, 121), np.linspace(0, 2, 81), np.arange(3, 21, 2)
    x, y = (r[:, None] - r_best) / 0.002, (lensing - 1) / 0.2
    likelihood = np.exp(-(x**2 + y**2 + 0.8 * x * y) / 2)
    lensed, tensor = cmb_spectra(30)["BB"][ell], cmb_spectra(30, 1, 0)["BB"][ell]
    parts = {"bb_lensing": lensed, "bb_noise": 2e-6 + 0 * ell, "bb_residual": 2e-5 / ell**2}
    total, random = sum(parts.values()) + abs(r_best) * tensor, np.random.default_rng(0)
    parts |= {"bb_tensor": tensor, "bb_rms": total / np.sqrt(2 * ell), "ell": ell}
    parts["bb"] = random.normal(total, parts["bb_rms"])
    scalars = {"r_best": r_best, "r_error": 0.002, "r_upper": r_best + 0.0037, "bb_chi2": bb_chi2}
    scalars |= {"lensing_best": 1.0, "lensing_error": 0.2, "bb_dof": 7}
    node = {name: Variable((), value) for name, value in scalars.items()}
    node |= {name: Variable(("ell",), values) for name, values in parts.items()}
    for axis, (name, values) in enumerate({"lensing": lensing, "r": r}.items()):
        marginal = likelihood.sum(axis=axis)
        node[name] = Variable((name,), values)
        node[f"{name}_likelihood"] = Variable((name,), marginal / marginal.max())
    store = Store(folder, {})
    store.write("cosmology", node | {"likelihood": Variable(("r", "lensing"), likelihood)})
    true_r = np.array([0, 0.01])
    found = random.normal(true_r[:, None] + bias, 0.002, (2, 100))
    each = {"r_best": found, "r_error": 0.002, "r_upper": found + 0.004, "lensing_best": 1.0}
    summary = {"true_r": true_r, "bias": bias, "bias_error": 0.0002, "sigma_r": 0.002}
    summary |= {"coverage_68": 0.68, "coverage_95": coverage}
    node = {k: Variable(("true_r", "realisation"), v + 0 * found) for k, v in each.items()}
    node |= {k: Variable(("true_r",), v + 0 * true_r) for k, v in summary.items()}
    store.write("realisations", node)
    node["reduced_chi2"] = node["lensing_best"]
    node = {
        name: Variable(("model", "highest_ghz", *each.dims), np.array([[each.values] * 2]))
        for name, each in node.items()
    } | {"true_r": node["true_r"], "highest_ghz": Variable(("highest_ghz",), [280.0, 402.0])}
    store.write("realisations_by_frequency", node | labels("model", ["one_dust"]))
    store.consolidate()


def test_q_and_u_alone(cli, varying, tmp_path):
    add_cosmology(shutil.copytree(varying, tmp_path / "run"))
    status, said, errors = cli("task=report", "output=run")
    assert (status, errors) == (0, "")
    assert {path.stem for path in tmp_path.glob("run/figures/*")} >= {
        *("map_cmb_q", "map_cmb_u", "map_dust_p", "map_sync_p", "map_dust_beta", "map_chi2"),
        *("residuals_q", "residuals_u", "r_likelihood", "bb_power", "realisations"),
        *("spectra_cmb", "spectra_dust", "spectra_sync", "realisations_by_frequency"),
    }
    assert "r < 0.0047 at 95%" in said
    assert "may bias r" in said  # twelve patches cannot follow this sky
    assert re.search(r"one_dust +402 +0.01 +0.00000 ± 0.00020 +0.002 ", said)
    assert "r over 100 realisations" in said
    maps = read_result(varying)["maps"]
    row = next(line for line in said.splitlines() if line.startswith("dust at 353 GHz"))
    expected = np.sqrt(np.mean(maps["dust_q"] ** 2 + maps["dust_u"] ** 2) / 2)
    assert float(row.split()[4]) == pytest.approx(float(expected), rel=0.01)
    text = (tmp_path / "run/report.html").read_text().split("<details>")[0]
    text = "".join(part.partition('"')[2] for part in text.split("base64,")) + said
    for word in ("Positivity", "monopole", "nan", "not quote r", "biased", "fallen off"):
        assert word not in text


def test_intensity_too_with_constant_spectra(cli, tmp_path):
    job = (*SKY, *CONSTANT, "dataset.stokes=IQU", "model.components.freefree={sed:freefree}")
    quick = "model.products={single_dust:[],varying_rivals:false,spectra:null}"
    status, said, errors = cli(*job, quick, "output=run")
    assert (status, errors) == (0, "")
    assert "Taken to have no Q or U: freefree" in said
    figures = {path.stem for path in tmp_path.glob("run/figures/*")}
    assert figures >= {"map_dust", "map_dust_p", "map_freefree", "residuals", "residuals_u"}
    assert "map_freefree_p" not in figures


def test_the_cmb_is_compared_with_theory(varying):
    tree = read_result(varying).load()
    node, theory = tree["spectra/cmb"], cmb_spectra(23)
    for mode, sigmas in (("EE", 2), ("BB", 0), ("EB", 1)):
        windows = node["bandpower_window"].sel(mode=mode)
        mean = sum(windows.sel(true_mode=each).values @ theory[each] for each in ("EE", "BB"))
        node["cl"].loc[mode] = mean + sigmas * node["cl_rms"].sel(mode=mode)
    bins = node.sizes["ell"]
    expected = f"χ² = {4 * bins}.0 in EE, 0.0 in BB, {bins}.0 in EB"
    assert expected in " ".join(findings_of(tree).statements)


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"r_best": 0.01}, "5.0 times its error"),
        ({"r_best": 0.029}, "has not fallen off"),
        ({"r_best": -0.007}, "stated noise is too large"),
        ({"bb_chi2": 40.0}, "do not quote r"),
        ({"bias": 0.003}, "biased by +1.5 times"),
        ({"coverage": 0.8}, "hold the truth in only 80%"),
    ],
)
def test_doubts_about_r_are_told(varying, tmp_path, changes, saying):
    add_cosmology(shutil.copytree(varying, tmp_path / "run"), **changes)
    findings = findings_of(read_result(tmp_path / "run"))
    assert saying in " ".join(findings.statements + findings.cautions)
