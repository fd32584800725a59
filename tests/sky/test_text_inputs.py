"""Bandpass tables, beams and YAML, as editors and spreadsheets save them."""

import healpy
import numpy as np
import pytest
from helpers import configured

from dustsep import Band, Bandpass, UserError
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.beams import read_beam
from dustsep.sky.file_settings import BandpassFile, TableFile

GHZ = np.arange(300, 401, 5.0)
PASSED = np.round(np.exp(-(((GHZ - 355) / 30) ** 4)), 6)
C = 299792.458  # µm GHz


def factor(bandpass):
    return Band("b", 353, bandpass=bandpass).conversion("K_CMB", "MJy/sr")


def rows(axis=GHZ, form="{:.10g} {:.6f}", step=1):
    return (
        "\n".join(form.format(*row) for row in list(zip(axis, PASSED, strict=True))[::step]) + "\n"
    )


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", ghz=353, **keys):
        (tmp_path / "b.txt").write_bytes(text.encode(encoding))
        return read_bandpass(BandpassFile(file=str(tmp_path / "b.txt"), **keys), ghz)

    return read


@pytest.mark.parametrize(
    "text",
    [
        rows(step=-1),
        "My horn, 2019\n\nfrequency (GHz)   response\n-----\n" + rows() + "\n\n",
        "\ufeffGHz,tau\r\n" + rows(form="{:.10g},{:.6f}").replace("\n", "\r\n"),
        '"GHz";"tau"\n' + rows(form="{:.1f};{:.6f}").replace(".", ","),
        rows(form="{:.1f}\t{:.6f}").replace(".", ","),
        rows(form='"{:.10g}","{:.6f}",,') + ",,,\n",
        rows(form="  {:.9E}\t{:.6E}  # measured").replace("E", "D"),
        "0 0.0\n" + rows().replace("300 0.000012", "299.9999 0\n300 0.000012"),
        "# wavenumber [cm-1]\n" + rows(GHZ * 1e4 / C),
        "# λ (µm)\n" + rows(C / GHZ),
        "# Angstrom\n" + rows(1e4 * C / GHZ, step=-1),
        rows(GHZ * 1e9),
        rows(C / GHZ),
    ],
)
def test_tables_give_the_clean_result(read, text):
    assert factor(read(text)) == pytest.approx(factor(Bandpass.from_samples(GHZ, PASSED)), rel=1e-8)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (rows().replace("350 ", "350 x"), {}, "line 11"),
        (rows().replace("300 0.0", "300 O.0"), {}, "line 1 "),
        (rows() + "Total 12.3\n", {}, "line 22"),
        (rows(form="{:g} {:.6f} 0.01"), {}, "Give `column`"),
        (rows(), {"encoding": "utf-16"}, "not UTF-8"),
        ("# GHz\n" + rows(GHZ / 2), {}, "centred on 17"),
        (rows(), {"unit": "furlongs"}, "unknown `unit`"),
        (rows(GHZ + 200), {"ghz": 545}, "could be in GHz or um"),
        ("nothing here\n", {}, "no row of 2 or more numbers"),
        ("300 0\n400 0\n", {}, "transmits nothing"),
    ],
)
def test_ambiguous_tables_name_the_cause(read, text, keys, message):
    if "could be" in message:  # GHz is the default, unless the file speaks of both
        assert read(text, **keys).centre_ghz == pytest.approx(555, abs=0.1)
        text = "# In GHz or um\n" + text
    with pytest.raises(UserError, match=message):
        read(text, **keys)


def test_the_real_iras_and_dirbe_tables(data):
    iras = read_bandpass(BandpassFile(file=str(data / "observed/IRAS4.dat")), 2998)
    dirbe = read_bandpass(
        BandpassFile(file=str(data / "observed/dirbe_spectral_response.dat"), column="10"), 1249
    )
    assert C / iras.centre_ghz == pytest.approx(97, abs=4)
    assert C / dirbe.centre_ghz == pytest.approx(235, abs=15)


@pytest.mark.parametrize("form", ["fits", "one column", "two columns"])
def test_beam_files(tmp_path, form):
    window = healpy.gauss_beam(np.radians(1), 800)
    path = tmp_path / f"beam.{'fits' if form == 'fits' else 'txt'}"
    if form == "fits":
        healpy.write_cl(path, window)
    else:
        np.savetxt(
            path, window if form == "one column" else np.column_stack([np.arange(801), window])[::2]
        )
    beam = read_beam(TableFile(file=str(path)), None)
    assert beam.fwhm_arcmin == pytest.approx(60, rel=1e-3)
    widening = beam.widening_to(100, 256)
    assert widening == pytest.approx(
        healpy.gauss_beam(np.radians(80 / 60), len(widening) - 1), abs=2e-4
    )


YAML = """\
root: /données/planck
nside: 16
bands:
  a:
    frequency_ghz: 857
    map: {file: a.fits, column: I_STOKES}
    noise: {rms: 6.0e-6}
"""


def dataset_from(tmp_path, text, encoding="utf-8"):
    (tmp_path / "dataset").mkdir(exist_ok=True)
    (tmp_path / "dataset/mine.yaml").write_bytes(text.encode(encoding))
    return configured("dataset=mine", config_dirs=[tmp_path])[0].dataset


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + YAML,
        YAML.replace("\n", "\r\n"),
        "---\n" + YAML.replace("\n", "  \n\n") + "...\n",
        YAML.replace("6.0e-6", "6e-6").replace("16", "16.0").replace("857", "'857'"),
        YAML.rstrip(),
    ],
)
def test_yaml_gives_the_clean_result(tmp_path, text):
    assert dataset_from(tmp_path, text) == dataset_from(tmp_path, YAML)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (YAML.replace("    noise", "\tnoise"), "utf-8", r"mine\.yaml.*line 7"),
        (YAML + "nside: 32\n", "utf-8", "duplicate key nside"),
        (YAML, "cp1252", r"mine\.yaml is not UTF-8"),
        (YAML, "utf-16", r"mine\.yaml is not UTF-8"),
        (YAML.replace("857", "857,5"), "utf-8", "frequency_ghz = '857,5'"),
        (YAML.replace("  a:", "  857:"), "utf-8", r"dataset\.bands\.857"),
        (YAML.replace("nside: 16", "nside: yes"), "utf-8", "nside = True"),
    ],
)
def test_broken_yaml_names_the_cause(tmp_path, text, encoding, message):
    with pytest.raises(UserError, match=message):
        dataset_from(tmp_path, text, encoding)
