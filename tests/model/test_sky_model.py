"""The mixing matrix and its derivatives, against bands that are moved and integrated by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dustsep import Band, Bandpass, Prior
from dustsep.model.laws import Cmb, Dust, FreeFree, Line, PowerLaw, SpinningDust
from dustsep.model.parameters import Space, with_parameters
from dustsep.model.planes import Template
from dustsep.model.sky_model import SkyModel
from dustsep.simulate.observation import horn_bandpass

LAWS = {
    "cmb": Cmb(),
    "dust": Dust(T=19.6, beta=1.53),
    "ame": SpinningDust(),
    "co": Line(frequency_ghz=115.27),
    "sync": PowerLaw(beta=-3, curvature=0.1, reference_ghz=30, template="radio", scale=1.2),
    "freefree": FreeFree(template="halpha"),
}
BANDS = [
    Band(
        f"b{ghz}", ghz, unit, horn_bandpass(unit, 0.85 * ghz, 1.15 * ghz), gain=None, shift=Prior()
    )
    for ghz, unit in (
        (30, "mK_RJ"),
        (100, "K_CMB"),
        (110, "uK_CMB"),
        (353, "K_CMB"),
        (857, "MJy/sr"),
    )
] + [Band("single", 44, "uK_RJ", shift=Prior())]
SKY = SkyModel(
    BANDS,
    np.ones(6),
    6,
    LAWS,
    {"sync": Template({"I": 0}, 3.0), "freefree": Template({"I": 1}, 1.0)},
)


def random_vector(seed):
    layout, random = SKY.parameters, np.random.default_rng(seed)
    vector = layout.start * random.uniform(0.9, 1.1, len(layout.start))
    vector[layout.shift], vector[layout.monopole] = random.uniform(-0.03, 0.03, (2, 6))
    return vector


@given(st.integers(0, 10**6))
def test_a_shifted_band_reads_what_its_moved_bandpass_would(seed):
    vector, layout = random_vector(seed), SKY.parameters
    laws, matrix = with_parameters(LAWS, layout.named(vector)), SKY.matrix(vector)
    for column, (band, shift, gain) in enumerate(
        zip(BANDS, vector[layout.shift], vector[layout.gain], strict=True)
    ):
        moved = Band("moved", 44 * (1 + shift), band.unit)
        if band.bandpass:
            bandpass = Bandpass(band.bandpass.ghz * (1 + shift), band.bandpass.transmission)
            moved = Band("moved", band.frequency_ghz, band.unit, bandpass)
        for name in ("cmb", "dust", "sync", "freefree"):
            expected = (
                gain
                * moved.response(laws[name].spectrum)
                * laws[name].scale
                * (3 if name == "sync" else 1)
            )
            assert matrix[SKY.order.index(name), column] == pytest.approx(expected, rel=1e-7)


@given(st.integers(0, 10**6))
def test_every_derivative_is_the_matrixs_own(seed):
    vector, space = random_vector(seed), Space(SKY.parameters, range(len(SKY.parameters.start)))
    assert {each.role for each in space.entries} == {
        "spectral",
        "shift",
        "line",
        "gain",
        "monopole",
    }
    mixing = SKY.mixing(vector[None], space)
    for place, size in enumerate(1e-5 * np.abs(vector) + 1e-7 * (np.abs(vector) < 0.04)):
        step = np.eye(len(vector))[place] * size
        change = (SKY.matrix(vector + step) - SKY.matrix(vector - step)) / 2
        found = np.outer(mixing.by_component[0, place], mixing.by_band[0, place]) * size
        assert (
            np.abs(found - change) <= 1e-5 * np.abs(change) + 1e-12 * np.abs(mixing.matrix[0])
        ).all()


def test_spinning_dusts_intensity_peaks_at_nu_peak_with_its_width():
    ghz, law = np.geomspace(5, 100, 2001), SpinningDust(nu_peak=25, width=0.5)
    intensity = law.spectrum(ghz) * ghz**2
    assert ghz[intensity.argmax()] == pytest.approx(25, rel=1e-3)
    assert np.interp(25 * np.exp(0.5), ghz, intensity) / intensity.max() == pytest.approx(
        np.exp(-0.5), rel=1e-4
    )
    assert law.spectrum(np.array([22.8])) == pytest.approx(1e-6)
