"""The CMB and the gains in a mixture's axes, on skies that are made without dustsep's physics."""

from dataclasses import replace
from functools import cache as cached

import healpy
import numpy as np
import pytest
import yaml
from astropy import units as u
from astropy.modeling.models import BlackBody
from helpers import band as band_entry
from helpers import configured, write_table

import dustsep
from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust, KinematicQuadrupole
from dustsep.model.sky_model import SkyModel
from dustsep.physics.bands import Band, Bandpass
from dustsep.populations.axes import Axes, template_cleaner
from dustsep.settings import Prior
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import ResolutionGroup, to_blocks
from dustsep.workflows.preparation import prepare

NSIDE = 32
GHZ = (100, 143, 217, 353, 545, 857)
NOISE = 1e-3  # MJy/sr


def mjy_per_kelvin(ghz):
    equivalence = u.thermodynamic_temperature(ghz * u.GHz, 2.7255 * u.K)
    return (1 * u.K).to_value(u.MJy / u.sr, equivalence)


def dust_colour(ghz):
    """Intensity over that at 857 GHz."""
    here, there = (BlackBody(19.6 * u.K)(each * u.GHz) * each**1.55 for each in (ghz, 857))
    return float(here / there)


@cached
def fields():
    """The CMB in K, and dust in MJy/sr at 857 GHz."""
    random, ell = np.random.default_rng(3), healpy.Alm.getlm(2 * NSIDE)[0]

    def field(slope):
        alm = random.normal(size=2 * len(ell)).view(complex) * (ell + 2.0) ** (slope / 2)
        values = healpy.reorder(healpy.alm2map(alm, NSIDE), r2n=True)
        return (values - values.mean()) / values.std()

    height = healpy.pix2vec(NSIDE, np.arange(12 * NSIDE**2), nest=True)[2]
    return 6e-5 * field(-2), np.exp(0.6 * field(-2.6)) / (abs(height) + 0.03)


def reading(ghz, cmb=1.0, gain=1.0):
    return gain * (dust_colour(ghz) * fields()[1] + cmb * mjy_per_kelvin(ghz) * fields()[0])


def group_of(readings, cmb=None, noise=NOISE):
    """`readings` has each band's noiseless map, in MJy/sr."""
    data = np.array(list(readings.values()))
    rms = np.broadcast_to(np.reshape(noise, (-1, 1)), data.shape)
    data = np.random.default_rng(4).normal(data, rms)
    maps = np.array([fields()[0] if cmb is None else cmb], np.float32)
    info = {"cmb": MapInfo("K_CMB")}
    return ResolutionGroup(NSIDE, tuple(readings), to_blocks(data, rms**2)[None], maps, info)


def planck(shares=None, **changes):
    """Six bands, with these shares of the CMB by frequency, and these changes by name."""
    return {
        Band(f"b{ghz}", ghz, **changes.get(f"b{ghz}", {})): reading(ghz, (shares or {}).get(ghz, 1))
        for ghz in GHZ
    }


def axes_of(group, subtract_cmb=True):
    return Axes(group, template_cleaner(group, subtract_cmb=subtract_cmb))


def assert_dust_alone(axes, name, ghz):
    assert np.std(axes[name].values - reading(ghz, cmb=0)) == pytest.approx(NOISE, rel=0.05)


def smoothed(values, arcmin):
    ring = healpy.smoothing(healpy.reorder(values, n2r=True), np.radians(arcmin / 60))
    return healpy.reorder(ring, r2n=True)


def test_bands_with_the_cmb_lose_it_in_silence():
    axes = axes_of(group_of(planck()))
    assert axes.clean.notes == []
    assert axes.clean.cmb_responses == pytest.approx([mjy_per_kelvin(f) for f in GHZ], rel=1e-3)
    assert_dust_alone(axes, "b143", 143)
    assert axes["b143"].gain_rms == 0
    assert not axes_of(axes.group, subtract_cmb=False).clean.cmb_responses.any()


@pytest.mark.parametrize("leftover", [0, 0.01])
def test_a_band_without_the_cmb_is_noticed(leftover):
    axes = axes_of(group_of(planck({143: leftover, 353: leftover})))
    (note,) = axes.clean.notes
    assert [ghz for ghz in GHZ if f"b{ghz}" in note] == [143, 353]
    assert "`has_cmb: false`" in note
    assert list(axes.clean.cmb_responses == 0) == [ghz in (143, 353) for ghz in GHZ]
    for ghz in (100, 143, 217, 353):
        assert_dust_alone(axes, f"b{ghz}", ghz)


@pytest.mark.parametrize("highest", [0, 1])
def test_the_cmb_in_the_dust_tracer_does_not_mislead(highest):
    readings = {Band("b143", 143): reading(143), Band("b217", 217): reading(217, highest)}
    assert axes_of(group_of(readings)).clean.cmb_responses[0] > 0


def test_a_band_can_say_that_it_has_no_cmb():
    absent = {"has_cmb": False}
    axes = axes_of(group_of(planck({143: 0, 857: 0}, b143=absent, b857=absent)))
    assert (axes.clean.notes, axes.clean.cmb_responses[-1]) == ([], 0)
    assert_dust_alone(axes, "b143", 143)


def test_a_band_that_wrongly_says_so_gets_a_note():
    cleaner = axes_of(group_of(planck(b143={"has_cmb": False}))).clean
    assert "yet show the CMB" in cleaner.notes[0]
    assert "b143" in cleaner.notes[0]
    assert cleaner.cmb_responses[1] == 0


@pytest.mark.parametrize(("ghz", "factor"), [(100, 0.777), (217, 2.99), (143, 1e-3), (143, -1)])
def test_a_wrong_unit_is_refused(ghz, factor):
    """The first two mistake K_RJ and K_CMB for each other."""
    readings = {
        band: values * (factor if band.frequency_ghz == ghz else 1)
        for band, values in planck().items()
    }
    noise = [NOISE * (abs(factor) if each == ghz else 1) for each in GHZ]
    with pytest.raises(UserError, match=rf"bands\.b{ghz} holds .* `unit`") as caught:
        axes_of(group_of(readings, noise=noise))
    assert float(str(caught.value).split()[2]) == pytest.approx(factor, rel=0.01)


def test_dust_in_the_cmb_map_is_not_taken_for_the_cmb():
    """With no higher band to stand for the dust, 857 GHz seems to hold many times the CMB."""
    dust = fields()[1]
    group = group_of(planck(), fields()[0] + 3e-6 * np.minimum(dust, 10))
    assert axes_of(group).clean.notes == []


def test_a_somewhat_different_beam_passes():
    assert axes_of(group_of(planck(), smoothed(fields()[0], 110))).clean.notes == []
    blurred = {band: smoothed(values, 110) for band, values in planck().items()}
    assert axes_of(group_of(blurred)).clean.notes == []


@pytest.mark.parametrize("fault", ["noise", "patch", "blank"])
def test_where_the_data_cannot_tell_the_settings_stand(fault):
    cmb = fields()[0] * (fault != "blank")
    if fault == "patch":
        cmb[40:] = np.nan
    group = group_of(planck({143: 0}), cmb, noise=1 if fault == "noise" else NOISE)
    cleaner = axes_of(group).clean
    assert (cleaner.notes, cleaner.cmb_responses.all()) == ([], True)


@pytest.mark.parametrize("name", ["sim", "sim_populations"])
@pytest.mark.parametrize("nside", [16, 32])
def test_the_simulations_hold_the_cmb_that_they_claim(cache, name, nside):
    overrides = (cache, "model=mixture", f"dataset={name}", f"dataset.nside={nside}")
    cleaner = axes_of(prepare(*configured(*overrides)).main).clean
    assert [note for note in cleaner.notes if "CMB" in note] == []
    assert cleaner.cmb_responses.all()


def test_the_observed_sky_with_and_without_its_cmb(data, prepared):
    dataset = yaml.safe_load((data / "observed/conf/dataset/observed.yaml").read_text())
    dataset["root"] = str(data / "observed")
    assert (
        axes_of(
            prepared(dataset, "model=mixture", "model.pairs=[[ghz857,ghz100]]").main
        ).clean.notes
        == []
    )
    dataset["maps"]["smica"] = dataset["maps"]["cmb"]
    dataset["bands"]["hfi100"]["subtract"] = ["smica"]
    cleaner = axes_of(
        prepared(dataset, "model=mixture", "model.pairs=[[ghz857,ghz100]]").main
    ).clean
    assert ("hfi100" in cleaner.notes[0], cleaner.cmb_responses[0]) == (True, 0)


@pytest.mark.parametrize("ghz", [100, 353, 857])
def test_a_gain_is_fitted_against_a_horn_of_the_same_frequency(ghz):
    """The two horns differ in colour, and the known one has a gain of its own."""
    near = ghz + 0.45
    axes = axes_of(
        group_of(
            {
                Band("known", ghz, gain=0.9): reading(ghz, gain=0.9),
                Band("free", near, gain=None): reading(near, gain=1.12),
            }
        )
    )
    assert axes.clean.gains[1] == pytest.approx(1.12, abs=0.002)
    assert 0.01 <= axes["free"].gain_rms < 0.03
    assert axes[f"ghz{ghz}"].gain_rms == pytest.approx(axes["free"].gain_rms / 2)
    assert np.std(axes["free"].values - reading(near, cmb=0)) < 1.5 * NOISE
    assert "(against known)" in axes.clean.notes[0]


def test_a_horns_colour_is_not_taken_for_its_gain():
    def horn(name, centre, **keys):
        ghz = np.linspace(0.9 * centre, 1.1 * centre, 41)
        seen = np.trapezoid([dust_colour(each) for each in ghz], ghz) / np.trapezoid(353 / ghz, ghz)
        band = Band(name, 353, bandpass=Bandpass(ghz, np.ones(41)), **keys)
        return band, seen * fields()[1]

    group = group_of(dict([horn("known", 353), horn("free", 368, gain=None)]))
    axes = axes_of(group, subtract_cmb=False)
    assert axes.clean.gains[1] == pytest.approx(1, abs=0.002)
    assert 0.02 < axes["free"].gain_rms < 0.06


@pytest.mark.parametrize(("noise", "source"), [(0.3, "against known"), (30, "no prior")])
def test_a_noisy_reference_widens_the_error(noise, source):
    readings = {
        Band("known", 857): reading(857),
        Band("free", 857, gain=None): reading(857, gain=1.12),
    }
    cleaner = axes_of(group_of(readings, noise=[noise, NOISE])).clean
    assert source in cleaner.notes[0]
    assert abs(1.12 / cleaner.gains[1] - 1) < 1.5 * cleaner.gain_rms[1]


@pytest.mark.parametrize(
    ("prior", "gain", "source"),
    [
        (Prior(mean=1.1, sigma=0.02), 1.11, "with its prior"),
        (Prior(mean=1, sigma=0.01), 1.12, "in conflict"),
        (Prior(bounds=(0.98, 1.02)), 1.12, "in conflict"),
    ],
)
def test_a_fitted_gain_meets_its_prior(prior, gain, source):
    free = Band("free", 857, gain=None, gain_prior=prior)
    readings = {Band("known", 857): reading(857), free: reading(857, gain=1.12)}
    cleaner = axes_of(group_of(readings)).clean
    assert cleaner.gains[1] == pytest.approx(gain, abs=0.002)
    assert source in cleaner.notes[0]


@pytest.mark.parametrize(
    ("prior", "gain", "rms"),
    [
        (None, 1, 0.1),
        (Prior(mean=1.25, sigma=0.05), 1.25, 0.05),
        (Prior(sigma=0.02), 1, 0.02),
        (Prior(bounds=(0.2, 5)), 1, 0.1),
        (Prior(bounds=(1.1, 1.4)), 1.25, 0.3 / 12**0.5),
        (Prior(mean=1, sigma=0.1, bounds=(1, 9)), 1.0798, 0.0603),  # half a Gaussian
    ],
)
def test_a_gain_that_cannot_be_fitted_carries_its_prior(prior, gain, rms):
    free = Band("free", 857, gain=None, gain_prior=prior)
    group = group_of({Band("b353", 353): reading(353), free: reading(857, gain=gain)})
    axes = axes_of(group)
    assert axes["free"].values == pytest.approx(reading(857, cmb=0), rel=1e-3, abs=5 * NOISE)
    assert axes["free"].gain_rms == pytest.approx(rms / gain, rel=1e-3)
    assert f"free {gain:.3f} ± {rms:.3f}" in axes.clean.notes[0]
    assert (axes["b353"].gain_rms, axes["cmb"].gain_rms) == (0, 0)
    filtered = Axes(group, axes.clean, np.ones(12 * NSIDE**2, bool))
    assert filtered["free"].gain_rms == axes["free"].gain_rms
    assert Axes(group, lambda factors: axes.clean(factors))["free"].gain_rms == 0


def test_the_errors_of_co_added_horns_do_not_average_down():
    horns = {Band(f"h{number}", 857, gain=None): reading(857) for number in range(4)}
    assert axes_of(group_of(horns))["ghz857"].gain_rms == pytest.approx(0.1)


def test_a_component_fit_honours_has_cmb(tmp_path, run):
    random, bands = np.random.default_rng(5), {}
    for ghz in GHZ:
        has_cmb = ghz not in (143, 353)
        kelvin = random.normal(reading(ghz, has_cmb), NOISE) / mjy_per_kelvin(ghz)
        file = write_table(tmp_path / f"{ghz}.fits", {"I": (kelvin, "K_CMB")})
        rms = float(NOISE / mjy_per_kelvin(ghz))
        bands[f"b{ghz}"] = band_entry(file, rms, ghz, monopole=0, has_cmb=has_cmb)
    (tmp_path / "dataset").mkdir()
    dataset = {"root": str(tmp_path), "nside": NSIDE, "bands": bands}
    (tmp_path / "dataset/mine.yaml").write_text(yaml.safe_dump(dataset))
    dust = ("model.components.dust.T=19.6", "model.components.dust.beta=1.55")
    tree = run(
        "dataset=mine", "model=single", *dust, "mask=full", "grid=single", config_dir=tmp_path
    )
    assert tree["best/chi2"] / tree["best/dof"] == pytest.approx(1, abs=0.03)
    pulls = (tree["maps/cmb"] - 1e6 * fields()[0]) / tree["maps/cmb_rms"]
    assert np.std(pulls) == pytest.approx(1, abs=0.05)


def test_has_cmb_changes_the_cmb_alone_even_in_a_shifted_band():
    bands = [Band(f"b{ghz}", ghz, "K_CMB", shift=0.01) for ghz in (100, 143)]
    bands[1] = replace(bands[1], has_cmb=False)
    laws = {"cmb": Cmb(), "quadrupole": KinematicQuadrupole(), "dust": Dust(T=19.6, beta=1.55)}
    sky = SkyModel(bands, np.ones(2), 2, laws, {})
    for matrix in (sky.matrix(sky.parameters.start), Instrument(bands).mixing_matrix(laws).T):
        assert matrix[0] == pytest.approx([1e-6, 0], abs=1e-12)
        assert matrix[1:3].all()
    assert bands[1].conversion("K_CMB", "MJy/sr") == pytest.approx(mjy_per_kelvin(143), rel=1e-4)


def test_a_cmb_that_no_band_has_cannot_be_fitted():
    bands = [Band(f"b{ghz}", ghz, has_cmb=False) for ghz in GHZ]
    with pytest.raises(UserError, match="every band has `has_cmb: false`"):
        dustsep.fit_components(np.ones((6, 192)), 1.0, bands, ["model=single"])


def test_a_simulated_band_without_the_cmb_says_so_in_its_files(run, tmp_path):
    sky = ("dataset=sim_populations", "dataset.nside=16", "+dataset.bands.hfi143.has_cmb=false")
    run("task=simulate", *sky, f"output={tmp_path}/sky")
    overrides = ("dataset=simulated", "model=mixture", f"cache_dir={tmp_path}")
    group = prepare(*configured(*overrides, config_dirs=[tmp_path / "sky/conf"])).main
    assert [band.name for band in group.bands if not band.has_cmb] == ["hfi143"]
    assert axes_of(group).clean.notes == []
