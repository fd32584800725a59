"""Bandpasses and beams in the forms that observatories and libraries publish."""

import bz2
import gzip
import io
import shutil
from contextlib import suppress
from itertools import product

import h5py
import healpy
import numpy as np
import pytest
import yaml
from astropy import units
from astropy.io import fits
from astropy.table import Table

from dustsep import Band, Bandpass, UserError
from dustsep.sky.bandpass_files import describe_bandpass, read_bandpass
from dustsep.sky.beams import describe_beam, read_beam
from dustsep.sky.file_settings import BandpassFile, TableFile

C = 299792.458  # µm GHz
GHZ = np.arange(300, 401, 5.0)
PASSED = np.round(np.exp(-(((GHZ - 355) / 40) ** 4)), 6)
ERROR = np.round(0.01 + PASSED / 50, 6)
FLAG = np.where(PASSED < 0.1, "T", "F")
ROW = np.arange(len(GHZ))
ELL = np.arange(61)
WINDOW = healpy.gauss_beam(np.radians(10), 60)


def factor(bandpass, ghz=353, unit="K_CMB"):
    return Band("b", ghz, bandpass=bandpass).conversion(unit, "MJy/sr")


CLEAN = pytest.approx(factor(Bandpass.from_samples(GHZ, PASSED)), rel=1e-6)


def text(heading, *columns, between=" "):
    return heading + "".join(f"\n{between.join(map(str, r))}" for r in zip(*columns, strict=True))


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def hdf5(**datasets):
    def write(buffer):
        with h5py.File(buffer, "w") as file:
            file.update({name.replace("__", "/"): each for name, each in datasets.items()})

    return written(write)


def fits_table(*columns):
    table = fits.BinTableHDU.from_columns([fits.Column(*c[:3], array=c[3]) for c in columns])
    return written(table.writeto)


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="table"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return saved


def by_astropy(tmp_path, table, form):
    options = {"path": "band", "serialize_meta": True} if form == "hdf5" else {}
    table.write(tmp_path / "plain", format=form, overwrite=True, **options)
    return (tmp_path / "plain").read_bytes()


FORMS = [
    *("fits", "hdf5", "votable", "pandas.json", "pandas.csv"),
    *(
        f"ascii.{name}"
        for name in (
            *("aastex", "basic", "commented_header", "csv", "ecsv", "fixed_width", "ipac"),
            *("fixed_width_two_line", "latex", "mrt", "rdb", "rst", "tab"),
        )
    ),
]


@pytest.mark.parametrize(
    ("form", "pack"),
    [*product(FORMS, [bytes, gzip.compress]), ("ascii.csv", bz2.compress)],
)
def test_what_astropy_writes_is_read(tmp_path, saved, form, pack):
    band = Table(
        {"flag": FLAG, "error": ERROR, "response": PASSED, "wavelength": C / GHZ * units.um}
    )
    if "tex" in form:  # astropy cannot read back the units that it writes there
        band["wavelength"].unit = None
    file = saved(pack(by_astropy(tmp_path, band, form)))
    assert factor(read_bandpass(BandpassFile(file=file), 353)) == CLEAN
    beam = Table({"B_ell": WINDOW, "ell": ELL})[2:]
    file = saved(pack(by_astropy(tmp_path, beam, form)))
    assert read_beam(TableFile(file=file), None).table == pytest.approx(WINDOW, abs=1e-8)


SVO = """<?xml version="1.0"?>
<VOTABLE version="1.1" xmlns="http://www.ivoa.net/xml/VOTable/v1.1"><RESOURCE type="results">
<TABLE utype="photdm:PhotometryFilter.transmissionCurve.spectrum">
<PARAM name="WavelengthUnit" value="Angstrom" datatype="char" arraysize="*"/>
<FIELD name="Wavelength" ucd="em.wl" unit="Angstrom" datatype="double"/>
<FIELD name="Transmission" ucd="phys.transmission" unit="" datatype="double"/>
<DATA><TABLEDATA>{}</TABLEDATA></DATA></TABLE></RESOURCE></VOTABLE>""".format(
    "".join(
        f"<TR><TD>{1e4 * C / g}</TD><TD>{p}</TD></TR>" for g, p in zip(GHZ, PASSED, strict=True)
    )
)
BANDPASSES = {
    "SVO": (SVO, {}),
    "LFI's RIMO, whose wavenumbers are in GHz": (
        fits_table(
            ("WAVENUMBER", "D", "GHz", GHZ),
            ("TRANSMISSION", "D", "n/a", PASSED),
            ("UNCERTAINTY", "D", "n/a", ERROR),
            ("FLAG", "1A", None, FLAG),
        ),
        {},
    ),
    "one row of vectors": (
        fits_table(("T", "21D", None, [PASSED]), ("LAMBDA", "21D", "m", [C / GHZ / 1e6])),
        {},
    ),
    "FITS image": (written(fits.PrimaryHDU(np.array([GHZ, PASSED])).writeto), {}),
    "SO's IPAC": (
        text(
            "\\ SO\n|bandpass_frequency|bandpass_weight|\n|double            |double         |\n"
            "|GHz               |               |",
            [f"{each:19}" for each in GHZ],
            [f"{each:15}" for each in PASSED],
        ),
        {},
    ),
    "Commander's instrument": (
        hdf5(
            a__bandpassx=GHZ,
            a__bandpass=PASSED,
            a__fwhm=[5.0],
            b__bandpassx=GHZ,
            b__bandpass=ERROR,
        ),
        {"hdu": "a"},
    ),
    "HDF5 array": (hdf5(band=np.array([GHZ, PASSED])), {}),
    "npy": (written(lambda file: np.save(file, np.array([GHZ, PASSED]).T)), {}),
    "npz": (written(lambda file: np.savez(file, weights=PASSED, nu=GHZ, centre=353)), {}),
    "WMAP's two detectors": (text("# WMAP\n# K11", GHZ, ERROR, PASSED), {"column": 2}),
    "bands side by side": (
        text("GHz,217GHz,353GHz", GHZ, ERROR, PASSED, between=","),
        {"column": "353GHz"},
    ),
    "unit row": (text("e_resp resp x\n- - cm-1", ERROR, PASSED, GHZ * 1e4 / C), {}),
    "short unit row": (text("x,y\nmm,", C / GHZ / 1e3, PASSED, between=","), {"column": "y"}),
    "units in brackets": (text("Response (arb)  Wavelength (A)", PASSED, 1e4 * C / GHZ), {}),
    "a name with its unit": (text("# frequency GHz", GHZ, PASSED), {}),
    "both axes": (text("lambda_um nu_GHz frequency_response", C / GHZ, GHZ, PASSED), {}),
    "pandas without names": (text(",0,1", ROW, GHZ, PASSED, between=","), {}),
    "row numbers last": (text("weight,nu,", PASSED, GHZ, ROW, between=","), {}),
    "R": (text('"weight" "nu"', [f'"{each + 1}"' for each in ROW], PASSED, GHZ), {}),
    "a label first": (text("band freq resp", ["f353"] * 21, GHZ, PASSED), {}),
    "an error missing": (
        text("nu,resp,err,flag", GHZ, PASSED, ["nan", "", *ERROR[2:]], FLAG, between=","),
        {},
    ),
    "decibels": (text("GHz dB", GHZ, 10 * np.log10(PASSED)), {}),
    "shuffled": (text("", *np.random.default_rng(0).permutation([GHZ, PASSED], axis=1)), {}),
    "a leak, trimmed": (
        text("GHz", [*GHZ, 800, 900, 1000], [*PASSED, 0, 1, 0]),
        {"range_ghz": (300, 400)},
    ),
}


@pytest.mark.parametrize("name", BANDPASSES)
def test_bandpasses_give_the_clean_result(saved, name):
    content, keys = BANDPASSES[name]
    assert factor(read_bandpass(BandpassFile(file=saved(content), **keys), 353)) == CLEAN


PACKED = gzip.compress(text("", GHZ, PASSED).encode(), mtime=0)
PACKED_FITS = gzip.compress(BANDPASSES["FITS image"][0], mtime=0)
NOT_BANDPASSES = {
    "cannot be told": text("wavelength filter detector system", C / GHZ, PASSED, ERROR, PASSED),
    "do not seem to come first": text("", PASSED, GHZ),
    "several curves": text("", [*GHZ, *GHZ + 7], [*PASSED, *PASSED]),
    "row 6 .* lacks a value": text("", GHZ, [*PASSED[:5], "nan", *PASSED[6:]]),
    "line 7": text("", GHZ, [*PASSED[:5], "#N/A", *PASSED[6:]], between=","),
    "line 2": text("", ["3OO", *GHZ[1:]], PASSED),
    "line 2 .*about": text("", GHZ, ["about 0.03", *PASSED[1:]]),
    "far below zero": text("", GHZ, [-999, *PASSED[1:]]),
    "between thousands": text("", [f"{1e3 * each:,.0f}" for each in GHZ], PASSED, between=";"),
    "cut short: it ends at 340": text("", GHZ[8:], PASSED[8:]),
    "leak above 800 GHz": text("", [*GHZ, 405, 800, 850, 900], [*PASSED, 0, 0, 0.3, 0]),
    "one of its tables: a, b": BANDPASSES["Commander's instrument"][0],
    "differ in length": hdf5(frequency=GHZ, weight=PASSED[1:]),
    "CRC check failed": PACKED[:-8] + bytes(4) + PACKED[-4:],
    "damaged or cut short": PACKED_FITS[:-8] + bytes(4) + PACKED_FITS[-4:],
    "damaged": PACKED[:-30],
    "cannot be read as a VOTable": SVO[:-200],
    "Save it as FITS, HDF5": b"\x89PNG\xff",
    "cannot be read as a NumPy array": written(lambda file: np.save(file, np.array([{}]))),
}


@pytest.mark.parametrize("message", NOT_BANDPASSES)
def test_doubtful_bandpasses_name_the_cause(saved, message):
    with pytest.raises(UserError, match=message):
        read_bandpass(BandpassFile(file=saved(NOT_BANDPASSES[message])), 353)


@pytest.mark.parametrize(
    ("ghz", "passed"),
    [([310, 400], [1, 1]), ([309.9, 310, 400], [0, 1, 1]), (GHZ, (GHZ / 400) ** 2)],
)
def test_a_top_hat_is_not_cut_short(saved, ghz, passed):
    bandpass = read_bandpass(BandpassFile(file=saved(text("", ghz, passed))), 353)
    assert bandpass.centre_ghz == pytest.approx(355, abs=3)


def test_unnamed_microns_near_545_ghz_are_not_taken_for_ghz(saved):
    file = saved(text("", GHZ + 145, PASSED))
    with pytest.raises(UserError, match="could be in GHz or um"):
        read_bandpass(BandpassFile(file=file), 600)
    described = describe_bandpass(BandpassFile(file=file, unit="micron"), 600)
    assert described.startswith("column 1 against micron, centred on 60")


def test_flat_k_rj_reads_a_flat_sky_as_it_is():
    bandpass = Bandpass.from_samples(GHZ, PASSED, k_rj="flat")
    band = Band("b", 353, "uK_RJ", bandpass)
    for each in (band, band.shifted(0.02)):
        assert each.response(np.ones_like) == pytest.approx(1e6, rel=1e-12)
    assert factor(bandpass) == CLEAN


BEAMS = {
    "WMAP": text("# From the radial profile\n# Column 1 = multipole", ELL, WINDOW, WINDOW / 99),
    "ACT, in steradians": text("", ELL, 3e-7 * WINDOW, 1e-9 * WINDOW, -1e-9 * WINDOW),
    "from 2": text("", ELL[2:], WINDOW[2:]),
    "from 2, and 1 there": text("l bl", ELL[2:], WINDOW[2:] / WINDOW[2]),
    "from 2, alone": text("", WINDOW[2:]),
    "zeros below 2": text("", [0, 0, *WINDOW[2:]]),
    "swapped, without names": text("", WINDOW, ELL),
    "falling ℓ": text("", ELL[::-1], WINDOW[::-1]),
    "row numbers from 1": text('"","bl"', ELL + 1, WINDOW, between=","),
    "row numbers before ℓ": text("", ELL[:-2], ELL[2:], WINDOW[2:]),
    "error first": text("multipole sigma_bl bl", ELL, WINDOW / 99, WINDOW),
    "squared": text("ell B_l^2", ELL, WINDOW**2),
    "Planck's window matrix": fits_table(
        ("TT_2_TT", "61D", None, [WINDOW**2]), ("TT_2_EE", "61D", None, [0 * WINDOW])
    ),
    "NaN after its end": text("", [*WINDOW, "nan", "nan"]),
    "npy": written(lambda file: np.save(file, WINDOW)),
    "HDF5": hdf5(bl=WINDOW, ell=ELL),
}


@pytest.mark.parametrize("name", BEAMS)
def test_beams_give_the_clean_result(saved, name):
    source = TableFile(file=saved(BEAMS[name]))
    assert read_beam(source, None).table == pytest.approx(WINDOW, abs=1e-9)
    assert describe_beam(source, None) == "B_ℓ up to ℓ = 60, with a FWHM of 600′"


NOT_BEAMS = {
    "is a radial profile": text("x y\ndeg -", ELL, WINDOW),
    "is a radial profile,": text("# The radial profile of W1", ELL, WINDOW),
    "not whole multipoles": text("", ELL / 4, WINDOW),
    "B_ℓ or its square": text("ell W_l", ELL, WINDOW**2),
    "lacks a value at ℓ = 9": text("", [*WINDOW[:9], "nan", *WINDOW[10:]]),
    "line 2": text("bl", ["１．０", *WINDOW[1:]]),
    "two values at ℓ = 1": text("", [*ELL, *ELL], [*WINDOW, *WINDOW**2]),
    "is not a beam": text("", ELL[20:], WINDOW[20:]),
    "is not a beam:": text("", [f"{each:.6f}".replace(".", ",") for each in WINDOW]),
    "image of shape": written(fits.PrimaryHDU(np.ones((99, 99))).writeto),
}


@pytest.mark.parametrize("message", NOT_BEAMS)
def test_doubtful_beams_name_the_cause(saved, message):
    with pytest.raises(UserError, match=message):
        read_beam(TableFile(file=saved(NOT_BEAMS[message])), None)


def test_the_real_rimo_beam(data):
    file = str(data / "observed/HFI_RIMO_R1.10_onlybandpasses.fits.gz")
    beam = read_beam(TableFile(file=file, hdu="BEAMWF_100X100"), None)
    assert beam.fwhm_arcmin == pytest.approx(9.66, rel=0.05)  # it is not quite Gaussian


SCRAPS = [
    *(
        b"",
        b" ",
        b"\n",
        b"\r",
        b"\t",
        b",",
        b";",
        b"|",
        b'"',
        b"#",
        b"(",
        b"]",
        b"-",
        b"\0",
        b"\xff",
    ),
    *(b"nan", b"inf", b"1e999", b"1e308", b"1e-320", b"0", b"-1", b"GHz", b"ell", b"dB", b"0 m"),
]


@pytest.mark.parametrize("seed", range(4))
def test_a_mangled_file_gives_a_result_or_a_user_error(saved, seed):
    random = np.random.default_rng(seed)
    samples = [*(content for content, _ in BANDPASSES.values()), *BEAMS.values(), PACKED]
    samples = [each.encode() if isinstance(each, str) else each for each in samples]
    # HDF5 is parsed by its own C library, which is not under test.
    samples = [each for each in samples if not each.startswith(b"\x89HDF")]
    results = 0
    for _ in range(200):
        content = samples[random.integers(len(samples))]
        for _ in range(random.integers(1, 4)):
            start = int(len(content) * random.random() ** 3)  # mostly in the heading
            length = random.choice([0, 1, 3, 20, len(content)], p=[0.3, 0.3, 0.2, 0.15, 0.05])
            content = (
                content[:start] + SCRAPS[random.integers(len(SCRAPS))] + content[start + length :]
            )
        file, column = saved(content), [None, None, None, 0, 1, 2][random.integers(6)]
        with suppress(UserError):
            bandpass = read_bandpass(BandpassFile(file=file, column=column), 353)
            assert 353 / 1.35 < bandpass.centre_ghz < 353 * 1.35
            results += 1
        with suppress(UserError):
            assert 0 < read_beam(TableFile(file=file, column=column), None).fwhm_arcmin < np.inf
            results += 1
    assert results > 10


@pytest.fixture
def case(data, tmp_path):
    """Copies a case from the folder beside the test data, and gives its band `x`."""

    def case(name):
        if not (source := data.parent / "cases/files" / name).is_dir():
            pytest.skip(f"{source} is missing")
        shutil.copytree(source, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
        return yaml.safe_load((tmp_path / "dataset/case.yaml").read_text())["bands"]["x"]

    return case


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("microns_read_as_ghz", {}, 32.459),
        ("csv_row_index", {}, 296.46),
        ("csv_row_index", {"column": "weight"}, 296.46),
        ("csv_row_index", {"column": None}, 296.46),
        ("flag_column", {}, 296.46),
        ("flag_column", {"column": None}, 296.46),
        ("votable", {}, 296.46),
        ("hdf5", {}, 296.46),
        ("npy", {}, 296.46),
        ("low_frequency_junk", {"range_ghz": (300, 400)}, 296.46),
    ],
)
def test_bandpass_cases(case, tmp_path, name, keys, expected):
    band = case(f"bandpass_{name}")
    source, ghz = BandpassFile(**band["bandpass"] | keys), band["frequency_ghz"]
    tolerance = 1e-3 if "range_ghz" in keys else 2e-5  # that curve has other samples
    found = factor(read_bandpass(source, ghz, str(tmp_path)), ghz)
    assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bandpass_cut_short", "is cut short"),
        ("bandpass_low_frequency_junk", "below 50 GHz, with"),
        ("beam_radial_profile", "is a radial profile"),
    ],
)
def test_refused_cases(case, cli, name, message):
    case(name)
    status, _, errors = cli(*CHECK)
    assert (status, errors.count(message)) == (2, 1)
    assert "bands.x." in errors


CHECK = ("--config-dir=.", "dataset=case", "model=single", "grid=single", "mask=full", "task=check")


@pytest.mark.parametrize(
    ("name", "overrides", "printed"),
    [
        ("beam_columns_swapped", [], "bands.x.beam: B_ℓ up to ℓ = 40, with a FWHM of 600′"),
        ("beam_as_image", [], "bands.x.beam: B_ℓ up to ℓ = 60, with a FWHM of 600′"),
        ("bandpass_microns_read_as_ghz", [], "column response against um, centred on 6"),
        (
            "k_rj_flat_convention",
            ["dataset.bands.x.bandpass={file: band.txt, k_rj: flat}"],
            "4060.4",
        ),
    ],
)
def test_check_prints_what_it_read(case, cli, name, overrides, printed):
    case(name)
    status, output, errors = cli(*CHECK, *overrides)
    assert (status, errors) == (0, "")
    assert printed in output


def test_flat_k_rj_survives_preparation(case, prepared):
    band = case("k_rj_flat_convention") | {"bandpass": {"file": "band.txt", "k_rj": "flat"}}
    (read,) = prepared({"nside": 8, "bands": {"x": band}}).main.bands
    assert read.conversion("K_RJ", "MJy/sr") == pytest.approx(4060.4, abs=0.05)
