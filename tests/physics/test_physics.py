import astropy.units as u
import numpy as np
import pytest
from astropy.modeling.physical_models import BlackBody
from hypothesis import given
from hypothesis import strategies as st

from dustsep import Band, Bandpass, UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust, FreeFree, KinematicQuadrupole
from dustsep.physics.emission import quadrupole_template
from dustsep.physics.units import parse_unit, parse_unit_power
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.file_settings import BandpassFile

FREQUENCIES = (100, 143, 217, 353, 545, 857)


@pytest.fixture(scope="module")
def hfi(data):
    file = str(data / "observed/HFI_RIMO_R1.10_onlybandpasses.fits.gz")
    return {
        ghz: Band(
            f"hfi{ghz}",
            ghz,
            bandpass=read_bandpass(BandpassFile(file=file, hdu=f"BANDPASS_F{ghz}"), ghz),
        )
        for ghz in FREQUENCIES
    }


def planck(ghz, temperature):
    return BlackBody(temperature * u.K)(ghz * u.GHz).to_value("MJy/sr")


def test_unit_table_from_the_rimo(hfi):
    factors = [band.conversion("K_CMB", "MJy/sr") for band in hfi.values()]
    assert factors == pytest.approx([244.10, 371.73, 483.68, 287.44, 58.033, 2.2679], rel=3e-5)


def test_co_responses_from_the_rimo(hfi):
    lines = {100: 115.2712018, 217: 230.538, 353: 345.7959899}
    responses = [
        hfi[ghz].line_response("co", line) * hfi[ghz].conversion("MJy/sr", "uK_CMB")
        for ghz, line in lines.items()
    ]
    assert responses == pytest.approx([14.78, 45.85, 175.1], rel=4e-4)


def test_dust_slopes_from_the_rimo(hfi):
    dust = Instrument(list(hfi.values())).mixing_matrix({"dust": Dust(T=19.6, beta=1.53)})[:, 0]
    dust = dict(zip(FREQUENCIES, dust, strict=True))
    pairs = [(857, 545), (857, 353), (857, 217), (545, 353), (545, 217)]
    slopes = [dust[y] / dust[x] for x, y in pairs]
    assert slopes == pytest.approx([0.3551, 0.1027, 0.0224, 0.2893, 0.0630], abs=5e-5)


@given(st.floats(5, 60), st.floats(0.5, 3.5))
def test_short_quadrature_is_the_trapezoid_rule(hfi, temperature, beta):
    laws = {"dust": Dust(T=temperature, beta=beta), "cmb": Cmb(), "freefree": FreeFree()}
    matrix = Instrument(list(hfi.values())).mixing_matrix(laws)
    for row, band in zip(matrix, hfi.values(), strict=True):
        ghz, passed = band.bandpass.ghz, band.bandpass.transmission
        to_intensity = (1 * u.K).to_value("MJy/sr", u.brightness_temperature(ghz * u.GHz))
        norm = np.trapezoid(passed * band.frequency_ghz / ghz, ghz)
        exact = [
            np.trapezoid(passed * to_intensity * law.spectrum(ghz), ghz) / norm
            for law in laws.values()
        ]
        assert row == pytest.approx(exact, rel=1e-9, abs=0)


@pytest.mark.parametrize("ghz", FREQUENCIES)
def test_one_frequency_converts_as_astropy_does(ghz):
    band, frequency = Band("b", ghz), ghz * u.GHz
    cmb = (1 * u.K).to_value("MJy/sr", u.thermodynamic_temperature(frequency, 2.7255 * u.K))
    rayleigh_jeans = (1 * u.mK).to_value("MJy/sr", u.brightness_temperature(frequency))
    assert band.conversion("K_CMB", "MJy/sr") == pytest.approx(cmb, rel=1e-9)
    assert band.conversion("mK_RJ", "MJy/sr") == pytest.approx(rayleigh_jeans, rel=1e-9)


def test_dust_is_a_modified_blackbody():
    ghz = np.array([100.0, 545.0, 3000.0])
    expected = (ghz / 545) ** (1.7 - 2) * planck(ghz, 18) / planck(545, 18)
    assert Dust(T=18, beta=1.7).spectrum(ghz) == pytest.approx(1e-6 * expected, rel=1e-9)


def test_quadrupole_is_the_second_order_of_the_doppler_shift():
    cosine, weights = np.polynomial.legendre.leggauss(12)
    speed, ghz = 369.82 / 299792.458, np.array([353.0])
    boosted = planck(ghz, 2.7255 * np.sqrt(1 - speed**2) / (1 - speed * cosine))
    second_legendre = 2.5 * np.sum(weights * boosted * (1.5 * cosine**2 - 0.5))
    lon, lat = np.radians([264.021, 48.253])
    apex = np.array([[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]])
    response = Instrument([Band("b", 353)]).mixing_matrix({"quadrupole": KinematicQuadrupole()})
    assert response[0, 0] * quadrupole_template(apex)[0] == pytest.approx(second_legendre, rel=1e-4)


@pytest.mark.parametrize(
    ("convention", "power"), [("intensity", 0), ("photon", -1), ("rayleigh_jeans", -2)]
)
def test_colour_correction_of_a_top_hat(convention, power):
    ghz = np.linspace(80, 120, 4001)
    band = Band("b", 100, bandpass=Bandpass.from_samples(ghz[::-1], np.ones(4001), convention))

    def integral(index):
        return (
            np.log(1.5) if index == -1 else (1.2 ** (index + 1) - 0.8 ** (index + 1)) / (index + 1)
        )

    # So hot that the spectrum is ν^(2 + β).
    correction = band.colour_correction(temperature=1e9, beta=1.5)
    assert correction == pytest.approx(integral(power - 1) / integral(power + 3.5), rel=1e-6)


@pytest.mark.parametrize(
    ("text", "name", "power"),
    [
        ("Kcmb", "K_CMB", 1),
        ("K_CMB ", "K_CMB", 1),
        ("uK_CMB", "uK_CMB", 1),
        ("µK_{CMB}", "uK_CMB", 1),
        ("mK_RJ", "mK_RJ", 1),
        ("mK, thermodynamic", "mK_CMB", 1),
        ("MJy/sr", "MJy/sr", 1),
        ("MJY/SR", "MJy/sr", 1),
        ("MJy sr-1", "MJy/sr", 1),
        ("mJy/sr", "mJy/sr", 1),
        ("Kcmb^2", "K_CMB", 2),
        ("(Mjy/sr)^2", "MJy/sr", 2),
        ("MJy2 / sr2", "MJy/sr", 2),
        ("1/uK_CMB**2", "uK_CMB", -2),
        ("(MJy/sr)^-2", "MJy/sr", -2),
    ],
)
def test_unit_spellings(text, name, power):
    unit, found = parse_unit_power(text)
    assert (unit.name, found) == (name, power)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("K", "CMB or Rayleigh"),
        ("uK", "CMB or Rayleigh"),
        ("mjy/sr", "MJy or mJy"),
        ("mag", "not a known"),
        ("Kcmb^2", "noise column"),
    ],
)
def test_ambiguous_units_are_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_unit(text)
