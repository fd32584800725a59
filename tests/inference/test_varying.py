"""Spectra that vary over the sky, against a dense twin and skies with known truth."""

import healpy
import numpy as np
import pytest
from helpers import assert_same_bits, launch, needs_mpi
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares
from varying_skies import (
    CMB,
    GHZ,
    bands,
    dust,
    pysm_sky,
    smooth_field,
    sync_pulls,
)

import dustsep
from dustsep import Band, Bandpass
from dustsep.errors import UserError
from dustsep.inference.varying.fitter import FieldFitter
from dustsep.report.findings import findings_of
from dustsep.sampling.sparse_gaussian import Pattern, SparseGaussian
from dustsep.sky.cells import clusters, patches

BARE = "model.products={systematics:null,single_dust:[]}"
SMALL = ("model=single", "dataset.nside=16", "model.components.dust.fit.beta.nside=2", BARE)


def fit(data, rms, own_bands, components, **settings):
    return dustsep.fit_components(
        data, rms, own_bands, components=components, threads=1, **settings
    )


def dust_model(**fits):
    return {"cmb": {"sed": "cmb"}, "dust": {"sed": "mbb", "T": 19.6, "beta": 1.55, "fit": fits}}


def dust_sky(temperature, beta, nside, seed=0):
    random, count = np.random.default_rng(seed), 12 * nside**2
    signal = random.lognormal(4, 0.7, count) * dust(temperature, beta)
    return random.normal(signal + np.outer(CMB, random.normal(0, 70, count)), 0.2)


@given(st.sampled_from([1, 2, 4]), st.integers(0, 4), st.booleans(), st.integers(0, 99))
def test_the_sparse_gaussian_is_the_dense_one(nside, dense, has_leaves, seed):
    random, fine, coarse = np.random.default_rng(seed), patches(nside, 192), patches(1, 192)
    own, count = np.arange(fine.count), fine.count + 12
    parents = [own, fine.count + own // nside**2]
    families = np.transpose([*parents, fine.count + (own // nside**2 + 5) % 12])
    cliques = [families[:, pair].T for pair in ([0, 2], [1, 2])]
    links = cliques if has_leaves else [fine.neighbours]
    entries = np.unique(
        np.sort(np.hstack([[np.arange(count)] * 2, parents, *links]), axis=0), axis=1
    )
    whole = np.zeros((count + dense,) * 2)
    whole[*entries] = random.normal(size=entries.shape[1])
    whole[:, count:] = random.normal(size=(count + dense, dense))
    whole += whole.T
    np.fill_diagonal(whole, np.abs(whole).sum(axis=1) + 1)
    pattern = Pattern(
        entries,
        np.vstack([fine.centres, coarse.centres]),
        dense,
        families[::2] if has_leaves else None,
    )
    gaussian = SparseGaussian(
        pattern, whole[*entries], whole[:count, count:], whole[count:, count:]
    )
    covariance = np.linalg.inv(whole)
    assert gaussian.solve(np.eye(len(whole))) == pytest.approx(covariance, abs=1e-12)
    assert gaussian.covariances() == pytest.approx(covariance[*entries], abs=1e-12)
    assert gaussian.log_determinant == pytest.approx(np.linalg.slogdet(whole[:count, :count])[1])
    assert gaussian.draw(2000, random).var(axis=1) == pytest.approx(covariance.diagonal(), rel=0.2)


@pytest.mark.parametrize("beta_nside", [2, 4])
def test_the_fit_matches_a_dense_twin(beta_nside):
    """Fields on two layouts, a gain, monopoles and a template, all through top-hat bandpasses."""
    random, count, cells = np.random.default_rng(1), 192, 12 * beta_nside**2
    nodes = GHZ[2:, None] * np.linspace(0.85, 1.15, 201)
    weights = np.r_[0.5, np.ones(199), 0.5] * nodes**2
    template = random.lognormal(2, 0.5, count)

    def read(spectrum):  # in MJy/sr, for a flat transmission and ν I_ν constant
        power = np.trapezoid(GHZ[2:, None] / nodes, axis=1)[:, None]
        return 3.07236e-8 * np.einsum("bn,bnp->bp", weights, spectrum(nodes[..., None])) / power

    def design(values):
        temperature, beta, (index, gain, *monopoles) = np.split(values, [12, 12 + cells])
        x = 0.04799243 * nodes[..., None] / 2.7255
        own = read(lambda ghz: dust(temperature.repeat(16), beta.repeat(count // cells), ghz))
        columns = np.stack(
            np.broadcast_arrays(read(lambda _: x * x * np.exp(x) / np.expm1(x) ** 2), own)
        )
        gains = np.r_[1, 1, 1, 1, gain, 1, 1, 1][:, None]
        known = gains * read(lambda ghz: (ghz / 70) ** index) * template
        return gains * columns, known + np.r_[monopoles, np.zeros(6)][:, None]

    truth = np.r_[
        random.normal(19.6, 1, 12), random.normal(1.55, 0.05, cells), -3, 1.02, 1e-3, -1e-3
    ]
    columns, known = design(truth)
    amplitudes = np.array([random.normal(0, 70, count), random.lognormal(5, 0.7, count)])
    rms = 0.1 * read(lambda ghz: 1 + 0 * ghz)
    data = random.normal(np.einsum("kbp,kp->bp", columns, amplitudes) + known, rms)

    def residuals(values):
        columns, known = design(values)
        basis, left = np.linalg.qr((columns / rms).T)[0], ((data - known) / rms).T
        return (left - np.einsum("pbk,pck,pc->pb", basis, basis, left)).ravel()

    own_bands = [
        Band(
            f"b{i}",
            ghz,
            bandpass=Bandpass.from_samples(own, own**0),
            shift=0.0,
            gain=None if i == 4 else 1,
            monopole=None if i < 2 else 0,
        )
        for i, (ghz, own) in enumerate(zip(GHZ[2:], nodes, strict=True))
    ]
    model = dust_model(T={"nside": 1}, beta={"nside": beta_nside})
    model["sync"] = {
        "sed": "powerlaw",
        "beta": -2.9,
        "reference_ghz": 70,
        "template": "sync",
        "fit": {"beta": True, "scale": False},
    }
    tree = fit(data, rms[:, 0], own_bands, model, maps={"sync": template})
    best, maps = tree["best"], tree["maps"]
    ours, errors = (
        np.r_[maps[f"dust_T{end}"][::16], maps[f"dust_beta{end}"][:: count // cells], *rest]
        for end, rest in (
            ("", [best["sync_beta"], best["gain"][4], best["monopole"][:2]]),
            (
                "_rms",
                [
                    best["parameter_error"].sel(parameter="sync_beta"),
                    best["gain_error"][4],
                    best["monopole_error"][:2],
                ],
            ),
        )
    )
    twin = least_squares(residuals, ours.astype(float), x_scale=errors, max_nfev=2)
    expected = np.sqrt(np.linalg.inv(twin.jac.T @ twin.jac).diagonal()) * float(
        best["error_widening"]
    )
    assert float(best["chi2"]) == pytest.approx(2 * twin.cost, abs=0.1)
    assert (np.abs(ours - twin.x) < 0.1 * expected).all()
    assert errors == pytest.approx(expected, rel=0.15 if beta_nside == 4 else 0.02)
    assert float(best["dof"]) == pytest.approx(count * 6 - len(truth), abs=2)


def test_the_maps_errors_hold_and_their_draws_scatter_as_much():
    nside, random = 8, np.random.default_rng(0)
    beta, cmb = random.normal(1.55, 0.1, 48).repeat(16), random.normal(0, 70, 768)
    data = random.normal(random.lognormal(5, 0.5, 768) * dust(19.6, beta) + np.outer(CMB, cmb), 0.5)
    model = dust_model(beta={"nside": 2}, T={"nside": nside, "sigma": 1e-3})
    tree = fit(data[:8], 0.5, bands(monopole=0)[:8], model, sampler={"map_draws": 40})
    for name, truth in (("cmb", cmb), ("dust_beta", beta)):
        best, rms = tree["maps"][name].values, tree["maps"][f"{name}_rms"].values
        assert np.std((best - truth) / rms) == pytest.approx(1, abs=0.25)
        assert np.std((tree["map_draws"][name].values - best) / rms) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("layout", [{"nside": 2, "sigma": 0.15}, {"nside": 8, "smooth": True}])
def test_intervals_cover_in_faint_patches_as_in_bright_ones(layout):
    for pulls in sync_pulls(layout, range(12)):
        assert np.mean(pulls < 1) == pytest.approx(0.68, abs=0.08)
        assert np.mean(pulls < 2) == pytest.approx(0.95, abs=0.035)


def test_a_sky_with_constant_indices_comes_back_constant():
    model = dust_model(T={"smooth": True}, beta={"smooth": True})
    tree = fit(dust_sky(21, 1.6, 16), 0.2, bands(monopole=0), model)
    assert np.abs(tree["maps/dust_T"] - 21).max() < 0.02
    assert np.abs(tree["maps/dust_beta"] - 1.6).max() < 0.002
    assert (tree["fields/nside"] <= 8).all()


def test_the_evidence_finds_the_true_layout():
    beta = np.random.default_rng(0).normal(1.55, 0.03, 48).repeat(16)
    grid = {"scans": {"s": {"dust": {"fit": {"beta": {"nside": [0, 1, 2, 4, 8]}}}}}}
    tree = fit(dust_sky(19.6, beta, 8), 0.2, bands(monopole=0), dust_model(), grid=grid)
    scan = tree["scans/s"]
    assert (np.diff(scan["chi2"]) < 0).all()
    assert (
        scan["ln_evidence"].idxmax()
        == tree["grid_best/dust_beta_nside"]
        == tree["fields/nside"]
        == 2
    )


def test_clusters_are_compact_and_regions_are_the_users(tmp_path):
    region = np.abs(healpy.pix2vec(8, np.arange(768), nest=True)[2]) > 0.3
    cells = clusters(20, region)
    offsets = (
        np.transpose(healpy.pix2vec(8, np.arange(768), nest=True)) - cells.centres[cells.labels]
    )
    assert cells.count == 20
    assert np.linalg.norm(offsets[region], axis=1).max() < 0.8
    labels = np.digitize(smooth_field(8, 3), [-0.5, 0.7])
    healpy.write_map(
        tmp_path / "r.fits", healpy.reorder(7 * labels, n2r=True), coord="G", dtype=np.int32
    )
    beta = np.array([1.4, 1.55, 1.7])[labels]
    model = dust_model(beta={"regions": {"file": str(tmp_path / "r.fits")}})
    tree = fit(dust_sky(19.6, beta, 8), 0.2, bands(monopole=0), model)
    assert tree["maps/dust_beta"].values == pytest.approx(beta, abs=1e-3)


def test_moments_take_up_mixing_along_the_line_of_sight():
    random = np.random.default_rng(0)
    amplitude, betas = random.lognormal(5, 0.5, 192), random.normal(1.55, 0.03, (2, 192))
    data = random.normal(amplitude * (dust(19.6, betas[0]) + dust(19.6, betas[1]))[:9] / 2, 1e-3)
    model = {"dust": dust_model()["dust"], "first": {"sed": "moment", "of": "dust", "by": "beta"}}
    model["second"] = {"sed": "moment", "of": "dust", "by": ["beta", "beta"]}
    maps = fit(data, 1e-3, bands(monopole=0)[:9], model)["maps"]
    for name, power, error in (("first", 1, 3e-4), ("second", 2, 6e-4)):
        assert (maps[name] / maps["dust"]).values == pytest.approx(
            ((betas - 1.55) ** power).mean(axis=0), abs=error
        )
    assert (
        np.corrcoef(maps["second"] / maps["dust"], ((betas - 1.55) ** 2).mean(axis=0))[0, 1] > 0.95
    )


def test_the_default_refit_follows_pysm_and_the_summary_offers_varying_spectra(data):
    maps, rms, truth = pysm_sky(data, 16, has_sync=False)
    tree = dustsep.fit_components(
        maps, rms, bands(monopole=None), ["model=single", "grid=coarse", "threads=1"]
    )
    is_bright = truth["DUST_I"] > np.median(truth["DUST_I"])
    for name in ("T", "beta"):
        found = tree["single_dust/data"][name].values
        assert np.corrcoef(found[is_bright], truth[f"DUST_{name.upper()}"][is_bright])[0, 1] > 0.95
    assert tree["best/varied_reduced_chi2"] == pytest.approx(1, abs=0.1)
    assert "model.components.dust.fit.beta.smooth=true" in " ".join(findings_of(tree).lead)


def test_smooth_indices_fit_pysm_to_the_noise(data):
    maps, rms, truth = pysm_sky(data, 16, has_sync=True)
    model = dust_model(T={"smooth": True}, beta={"smooth": True})
    model["sync"] = {
        "sed": "powerlaw",
        "beta": -3,
        "reference_ghz": 30,
        "fit": {"beta": {"smooth": True}},
    }
    tree = fit(maps, rms, bands(monopole=None), model)
    error = tree["maps/cmb"].values - truth["CMB"]
    assert tree["best/chi2"] / tree["best/dof"] == pytest.approx(1, abs=0.05)
    assert 1 / 1.5 < np.std((error - np.median(error)) / tree["maps/cmb_rms"].values) < 1.5


@pytest.mark.parametrize(("case", "is_needed"), [("one_dust", False), ("moved", True)])
def test_two_dusts_or_one_that_varies(run, data, case, is_needed):
    folder = data.parent / "cases/components" / case
    tree = run("dataset=challenge", f"dataset.root={folder}", BARE, config_dir=folder / "conf")
    assert tree["best/two_dusts_needed"] == is_needed != ("one_dust" in tree.children)
    assert findings_of(tree).lead[0].startswith("Two dusts are" if is_needed else "One dust is")
    if not is_needed:
        assert float(tree["one_dust/T"].mean()) == pytest.approx(19.6, abs=0.6)
        assert float(tree["one_dust/T"].std()) == pytest.approx(2, abs=0.4)


def test_maps_reach_the_report_the_export_and_predictions(cli, tmp_path):
    assert cli(*SMALL, "output=run")[::2] == (0, "")
    assert cli("task=export", "output=run")[::2] == (0, "")
    assert cli("task=predict", "output=run", "predict.bands.b={frequency_ghz:100,unit:uK_RJ}")[
        ::2
    ] == (0, "")
    tree = dustsep.open_result(tmp_path / "run")
    beta, header = healpy.read_map(tmp_path / "run/export/maps/dust_beta.fits", nest=True, h=True)
    assert len(np.unique(beta)) == 48
    header = healpy.read_map(tmp_path / "run/export/maps/dust.fits", h=True)[1]
    assert dict(header)["SED_BETA"] == "dust_beta"
    expected = tree["maps/dust"].values * dust(float(tree["best/dust_T"]), beta, 100.0)
    assert healpy.read_map(tmp_path / "run/predicted/b.fits", nest=True) == pytest.approx(
        expected, rel=1e-5
    )
    assert (tmp_path / "run/figures/map_dust_beta_rms.png").exists()


LARGER = (
    "model=single",
    "dataset=sim_populations",
    "dataset.nside=64",
    "mask=full",
    "model.products.nside=8",
    BARE,
)
MIXED = (
    "model.components.dust.fit.T.nside=64",
    "model.components.dust.fit.beta={nside:4,smooth:true}",
)


@needs_mpi
def test_ranks_and_threads_change_no_bit(run, cache, tmp_path):
    done = launch(2, *LARGER, *MIXED, cache, "threads=2", "report=false", f"output={tmp_path}/two")
    assert done.returncode == 0, done.stderr
    assert_same_bits(run(*LARGER, *MIXED), dustsep.open_result(tmp_path / "two"))


def test_a_stopped_fit_resumes_from_its_last_stage(run, tmp_path, monkeypatch):
    job, calls, descend = (
        (*SMALL, "model.components.dust.fit.beta.smooth=true"),
        [],
        FieldFitter._descend,
    )

    def counted(*arguments):
        calls.append(1)
        return descend(*arguments)

    def stop(*_):
        raise UserError("stopped")

    monkeypatch.setattr(FieldFitter, "_descend", counted)
    whole, needed = run(*job), len(calls)
    with monkeypatch.context() as patch:
        patch.setattr("dustsep.inference.varying.stages._refined", stop)
        with pytest.raises(UserError, match="stopped"):
            run(*job, f"output={tmp_path}/run")
    assert_same_bits(whole, run(*job, f"output={tmp_path}/run"))
    assert len(calls) == 2 * needed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.components.dust.fit.beta.nside=32", "finer than the dataset's 16"),
        ("model.components.dust.fit.beta.clusters=5", "only one of"),
        ("model.components.dust.fit.T.clusters=5000", "more than the mask's"),
        ("sampler=joint", "any sampler but gibbs"),
        ("grid.scans.s.dust.beta=[1,2]", "which varies over the sky"),
        ("grid.scans.s.dust.fit.T.nside=[3]", "nside cannot be 3"),
        ("model.components.m={sed:moment,of:dusts,by:beta}", "which is none of"),
        ("model.components.m={sed:moment,of:dust,by:index}", "that law has: T, beta"),
    ],
)
def test_mistakes(cli, override, message):
    status, _, errors = cli(*SMALL, override)
    assert status != 0
    assert message in errors
