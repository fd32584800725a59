"""Laws that users write, priors, and the mistakes that can be made in both."""

import os
import sys

import numpy as np
import pytest
from helpers import assert_same_bits, launch, needs_mpi

import dustsep
from dustsep import Band, Prior, UserError

SOURCE = """
import math
import numpy as np

def grey_body(ghz, t_dust=25.0, index=1.6):
    math.log(t_dust)  # a plain number, which no array would pass for
    return ghz ** (index + 1) / np.expm1(0.04799243073366221 * ghz / t_dust)
"""
OWN = (
    "~model.components.hot",
    "model.components.warm={sed:my_laws.grey_body,reference_ghz:545,t_dust:29,index:1.7,fit:{t_dust:true,index:true}}",
)
BUILT_IN = ("model.components.hot={T:29,beta:1.7,fit:{T:true,beta:true}}",)
JOB = (
    "grid=single",
    "dataset.nside=8",
    "model.products={systematics:null,single_dust:[],varying_rivals:false,spectra:null}",
    "sampler.draws=30",
)


@pytest.fixture
def laws(tmp_path, monkeypatch):
    (tmp_path / "my_laws.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "my_laws", raising=False)
    monkeypatch.setattr("dustsep.model.registry._registered", {})
    return tmp_path


@pytest.mark.parametrize(
    "sampler",
    [
        ("sampler=gibbs",),
        ("sampler=joint", "sampler.scan=compressed"),
        pytest.param(("sampler=gibbs_plain", "sampler.warmup=5"), marks=pytest.mark.slow),
        pytest.param(
            ("sampler=cg", "sampler.posterior=joint", "dataset.nside=16"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_function_fits_as_the_built_in_law_does(run, laws, sampler):
    own = run(*JOB, *sampler, *OWN, "grid.scans.a.warm.t_dust=[29,30]", config_dir=laws)
    built_in = run(*JOB, *sampler, *BUILT_IN, "grid.scans.a.hot.T=[29,30]")
    assert own["scans/a/chi2"].values == pytest.approx(built_in["scans/a/chi2"].values, abs=0.5)
    assert float(own["best/chi2"]) == pytest.approx(float(built_in["best/chi2"]), abs=0.1)
    error = built_in["best/parameter_error"].sel(parameter="hot_T").item()
    assert float(own["best/warm_t_dust"]) == pytest.approx(
        float(built_in["best/hot_T"]), abs=0.1 * error
    )
    assert own["best/parameter_error"].sel(parameter="warm_t_dust") == pytest.approx(error, rel=0.2)


@needs_mpi
def test_ranks_import_it_too_and_a_changed_function_is_another_run(run, laws, cache):
    job = (*JOB, *OWN, "sampler=joint", cache, "report=false", "output=run")
    done = launch(2, *job, cwd=laws)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(laws / "run"), run(*job[:-1], config_dir=laws))
    (laws / "my_laws.py").write_text(SOURCE.replace("index + 1", "index + 1.25"))
    assert "model.components.warm.sed has changed" in launch(1, *job, cwd=laws).stderr
    os.remove(laws / "my_laws.py")  # reading a result runs none of the user's code
    assert launch(1, "task=report", "output=run", cwd=laws).returncode == 0


def test_a_registered_law_and_a_gain_prior_on_arrays(laws):
    def broken(ghz, index=-3.0, knee=40.0):
        return np.where(ghz < knee, (ghz / knee) ** index, (ghz / knee) ** (index - 0.5))

    dustsep.register_law("broken", broken, reference_ghz=23, units={"knee": "GHz"})
    ghz, random = np.array([11.0, 17, 23, 30, 44, 70, 100]), np.random.default_rng(0)
    data = random.normal(np.outer(broken(ghz, -2.8, 35), random.uniform(10, 50, 768)), 0.1)
    priors = {11: Prior(mean=1.02, sigma=1e-7), 17: Prior(sigma=0.1)}
    bands = [
        Band(f"b{f:.0f}", f, "uK_RJ", gain=None if f in priors else 1, gain_prior=priors.get(f))
        for f in ghz
    ]
    data[0] *= 1.02
    model = {"sync": {"sed": "broken", "fit": {"index": True, "knee": {"bounds": [31, 43]}}}}
    best = dustsep.fit_components(data, 0.1, bands, components=model, threads=1)["best"]
    errors = best["parameter_error"].values
    assert (np.abs([best["sync_index"] + 2.8, best["sync_knee"] - 35]) < 3 * errors).all()
    assert best["sync_knee"].units == "GHz"
    assert best["gain"].values[:2] == pytest.approx([1.02, 1], abs=1e-3)
    assert best["gain_rms"].values[0] == pytest.approx(1e-7, rel=0.02)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.components.hot.sed=mbbb", "Choose from cmb, mbb"),
        ("model.components.x={sed:absent.law}", "cannot be loaded: No module named 'absent'"),
        (
            "model.components.x={sed:my_laws.grey_body}",
            "model.components.x.reference_ghz is missing",
        ),
        (
            "model.components.x={sed:my_laws.grey_body,reference_ghz:9,t_dust:-1}",
            "the law my_laws.grey_body failed",
        ),
        ("model.components.hot.fit.scale=true", "fit.scale is no parameter of this component"),
        ("model.components.hot.fit.T={mean:3}", "a prior with a `mean` needs a `sigma`"),
        ("model.components.hot.fit.T={bounds:[0,3]}", "fit.T.bounds has the value 0"),
        ("model.components.hot.fit.T={sigm:3}", "Did you mean sigma?"),
        ("dataset.bands.hfi100_1.shift=0.3", "a fraction within ±0.05"),
        ("dataset.bands.hfi100_1.shift={bounds:[-1,1]}", "between -0.05 and 0.05"),
        ("dataset.bands.hfi100_1.gain={sigma:-1}", "hfi100_1.gain.sigma = -1"),
        ("sampler.tolerance=0.1", "no effect without sampler.native=true"),
    ],
)
def test_a_mistake_gives_one_message(run, laws, override, message):
    with pytest.raises(UserError, match=message) as caught:
        run(*JOB, override, config_dir=laws)
    assert "\n" not in str(caught.value)
