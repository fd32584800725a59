"""HEALPix files as people really have them: each gives the clean file's result, or names the cause."""

import gzip

import healpy
import numpy as np
import pytest
from astropy.io import fits
from helpers import band, coarser, nested_map, random_alm, write_table

from dustsep import UserError
from dustsep.sky.map_files import open_map
from dustsep.sky.masks import read_mask
from dustsep.sky.settings import Source

ALM = random_alm(24)
SKY = (5 + 3 * nested_map(ALM, 32)).astype(np.float32)  # MJy/sr
RING = healpy.reorder(SKY, n2r=True)
CLEAN = coarser(SKY.astype(float), 16)
RMS = np.linspace(0.01, 0.03, len(SKY), dtype=np.float32)


@pytest.fixture
def read(tmp_path, prepared):
    """Writes a band's file, and returns its data and variance at nside 16, in MJy/sr."""

    def read(columns=None, source=None, noise=None, name="a.fits", **cards):
        if columns is not None:
            write_table(tmp_path / name, columns, **cards)
        entry = band({"file": name} | (source or {})) | ({"noise": noise} if noise else {})
        group = prepared({"nside": 16, "bands": {"b": entry}}).main
        factor = group.bands[0].conversion(group.bands[0].unit, "MJy/sr")
        data, variance = group.band_map(0)
        return factor * data, factor**2 * variance

    return read


def plain(values=SKY, unit="MJy/sr"):
    return {"I_STOKES": (values, unit)}


@pytest.mark.parametrize(
    ("values", "cards"),
    [
        (RING, {"ORDERING": "RING"}),
        (SKY, {"ORDERING": "NEST"}),
        (SKY, {"ORDERING": "nested "}),
        (SKY, {"ORDERING": None, "primary": {"ORDERING": "NESTED"}}),
        (SKY, {"COORDSYS": "GALACTIC", "NSIDE": "32"}),
        (SKY, {"width": 1024, "NSIDE": None}),
        (RING, {"width": 1024, "ORDERING": "RING"}),
        (SKY.astype(float), {"name": "a.fits.gz"}),
    ],
)
def test_orderings_and_layouts(read, values, cards):
    data, variance = read(plain(values), **cards)
    assert data == pytest.approx(CLEAN, rel=1e-6)
    assert variance == pytest.approx(0.01**2 / 4)


@pytest.mark.parametrize(
    ("cards", "message", "remedy"),
    [
        ({"ORDERING": None}, "does not state its ordering", {"ordering": "nested"}),
        ({"ORDERING": "SPIRAL"}, "unknown ordering", {"ordering": "nest"}),
        ({"COORDSYS": None}, "does not state its frame", {"frame": "galactic"}),
    ],
)
def test_nothing_is_guessed(read, cards, message, remedy):
    with pytest.raises(UserError, match=message):
        read(plain(), **cards)
    assert read(source=remedy)[0] == pytest.approx(CLEAN, rel=1e-6)


def test_a_uint8_mask_survives_a_large_fall_in_nside(tmp_path):
    kept = np.random.default_rng(0).random(12 * 16**2) < 0.5
    fine = np.repeat(kept, 64**2).astype(np.uint8)
    fine[np.argmax(fine)] = 0
    write_table(tmp_path / "mask.fits", {"GAL040": (fine, None)}, width=1024)
    kept[np.argmax(kept)] = False
    assert np.array_equal(read_mask(Source(file=str(tmp_path / "mask.fits")), 16), kept)


@pytest.mark.parametrize(
    ("marker", "cards"),
    [
        (np.float32(healpy.UNSEEN), {}),
        (np.float64(np.float32(healpy.UNSEEN)), {}),
        (np.float32(np.nan), {}),
        (np.float32(np.inf), {}),
        (np.float32(-999.9), {"BAD_DATA": "-999.9"}),
    ],
)
def test_missing_values_get_no_weight_in_that_band_only(tmp_path, prepared, marker, cards):
    holed = SKY.astype(marker.dtype)
    holed[40:44] = holed[100] = marker
    files = [
        write_table(tmp_path / "a.fits", plain(holed), **cards),
        write_table(tmp_path / "b.fits", plain()),
    ]
    group = prepared({"nside": 16, "bands": {"a": band(files[0]), "b": band(files[1])}}).main
    (data, variance), (other, _) = group.band_map(0), group.band_map(1)
    assert np.flatnonzero(np.isnan(data)).tolist() == [10]
    assert other == pytest.approx(CLEAN, rel=1e-6)
    assert np.delete(data, [10, 25]) == pytest.approx(np.delete(CLEAN, [10, 25]), rel=1e-6)
    assert abs(data[25] - CLEAN[25]) < 5 * np.sqrt(variance[25])  # three of its four children


@pytest.mark.parametrize("bad", [0, np.inf, -1, np.nan])
def test_unusable_variances(read, bad):
    variance = RMS**2
    variance[40:44] = bad
    noise = {"file": "a.fits", "column": "II_COV", "kind": "variance"}
    data, _ = read(plain() | {"II_COV": (variance, "(Mjy/sr)^2")}, noise=noise)
    assert np.flatnonzero(np.isnan(data)).tolist() == [10]


@pytest.mark.parametrize(
    ("unit", "per_mjy"),
    [
        ("MJY/SR", 1),
        ("kJy/sr", 1e3),
        ("Kcmb", 1 / 1.4356),
        ("uK_CMB", 1e6 / 1.4356),
        ("mK_RJ", 0.044317),
    ],
)
def test_units(read, unit, per_mjy):
    data, _ = read(plain(SKY * np.float32(per_mjy), unit), noise={"rms": 0.01 * per_mjy})
    assert data == pytest.approx(CLEAN, rel=3e-4)


@pytest.mark.parametrize(
    ("values", "unit", "message"),
    [
        (SKY, "K", "could be CMB or Rayleigh-Jeans"),
        (SKY * 1000, "MJy/sr", "where the sky gives about"),
        (SKY / 1000, "MJy/sr", "far above the map's own scatter|where the sky gives about"),
        (SKY, "Jy/sr", "where the sky gives about"),
    ],
)
def test_ambiguous_and_implausible_units(read, values, unit, message):
    with pytest.raises(UserError, match=message):
        read(plain(values, unit), noise={"rms": 1e-3 * float(values.std())})


def test_noise_in_the_wrong_unit_and_a_trusted_unit(read):
    with pytest.raises(UserError, match="far above the map's own scatter"):
        read(plain(), noise={"rms": 1e4})
    assert read(plain(SKY * 1000), {"trust_unit": True})[0] == pytest.approx(1000 * CLEAN, rel=1e-6)


@pytest.mark.parametrize(
    ("values", "unit", "keys"),
    [
        (RMS**2, "(MJy/sr)^2", {"kind": "variance"}),
        (RMS**2 * 1e6, "(kJy/sr)^2", {"kind": "variance"}),
        (RMS, None, {"kind": "rms"}),
        (RMS / 1.5, "MJy/sr", {"kind": "rms", "scale": 1.5}),
        (RMS**-2, "1/(MJy/sr)^2", {"kind": "inverse_variance"}),
        ((2 / RMS) ** 2, "counts", {"kind": "hits", "rms": 2.0}),
    ],
)
def test_each_kind_of_noise_degrades_by_its_own_rule(read, values, unit, keys):
    _, variance = read(
        plain() | {"N": (values, unit)}, noise={"file": "a.fits", "column": "N"} | keys
    )
    assert variance == pytest.approx(coarser(RMS.astype(float) ** 2, 16) / 4, rel=1e-5)


def test_a_constant_rms_at_another_nside(read):
    assert read(plain(), noise={"rms": 0.1, "at_nside": 8})[1] == pytest.approx(0.2**2)


@pytest.mark.parametrize("is_white", [True, False])
@pytest.mark.parametrize(("kind", "count"), [("half_mission", 2), ("ensemble", 20)])
def test_noise_from_maps_that_differ_by_noise(read, tmp_path, kind, count, is_white):
    (tmp_path / "sims").mkdir()
    random, each = np.random.default_rng(0), np.sqrt(2) if kind == "half_mission" else 1
    for index in range(count):
        noise = (
            random.normal(size=len(SKY))
            if is_white
            else np.repeat(random.normal(size=len(CLEAN)), 4)
        )
        write_table(tmp_path / f"sims/{index}.fits", plain(SKY + 0.1 * index + each * RMS * noise))
    _, variance = read(plain(), noise={"kind": kind, "files": "sims"})
    ratio = np.sqrt(variance / coarser(RMS.astype(float) ** 2, 16) * (4 if is_white else 1))
    assert ratio.mean() == pytest.approx(1, abs=0.04)
    assert ratio.std() < 0.11


def test_columns_are_chosen_by_name(read):
    columns = {"HPXINDEX": (np.arange(len(SKY)), None), "RA": (RMS, "deg"), "NHI": (SKY, "MJy/sr")}
    with pytest.raises(UserError, match="Give `column`: HPXINDEX, RA, NHI"):
        read(columns)
    with pytest.raises(UserError, match="has no column II_COV"):
        read(source={"column": "II_COV"})
    assert read(source={"column": "nhi"})[0] == pytest.approx(CLEAN, rel=1e-6)
    noise = {"file": "a.fits", "kind": "variance"}
    with pytest.raises(UserError, match="several columns"):
        read(plain() | {"SECOND": (RMS, None)}, noise=noise)
    variance = read(plain() | {"II_COV": (RMS**2, None)}, noise=noise)[1]
    assert variance == pytest.approx(coarser(RMS**2, 16) / 4, rel=1e-5)


def test_a_partial_sky_is_missing_elsewhere(read, tmp_path):
    seen = np.where(np.arange(len(SKY)) < 4000, SKY, healpy.UNSEEN)
    options = {"partial": True, "coord": "G", "column_units": "MJy/sr", "dtype": np.float32}
    healpy.write_map(tmp_path / "a.fits", healpy.reorder(seen, n2r=True), **options)
    data, _ = read()
    assert data[:1000] == pytest.approx(CLEAN[:1000], rel=1e-6)
    assert np.isnan(data[1000:]).all()


@pytest.mark.parametrize(("name", "frame"), [("C", "C"), ("Q", "C"), ("E", "E"), ("ECLIPTIC", "E")])
def test_other_frames_are_rotated(read, tmp_path, name, frame):
    rotator = healpy.Rotator(coord=["G", frame])
    data, _ = read(plain(5 + 3 * nested_map(rotator.rotate_alm(ALM), 32)), COORDSYS=name)
    assert data == pytest.approx(CLEAN, abs=5e-3)
    north = rotator.I(np.array(healpy.pix2vec(64, np.arange(49152), nest=True)))[2] > 0.3
    write_table(tmp_path / "mask.fits", {"MASK": (north.astype(np.uint8), None)}, COORDSYS=name)
    height = healpy.pix2vec(16, np.arange(3072), nest=True)[2]
    kept = read_mask(Source(file=str(tmp_path / "mask.fits")), 16)
    assert kept[height > 0.37].all()
    assert not kept[height < 0.3].any()


def test_a_coarse_or_wide_band_is_refused_or_kept_apart(tmp_path, prepared):
    fine = write_table(tmp_path / "a.fits", plain())
    coarse = write_table(tmp_path / "b.fits", plain(CLEAN))
    dataset = {
        "nside": 32,
        "bands": {"a": band(fine, fwhm_arcmin=100), "b": band(coarse, fwhm_arcmin=100)},
    }
    with pytest.raises(UserError, match=r"would invent information.*dataset\.bands\.b\.nside=16"):
        prepared(dataset)
    with pytest.raises(UserError, match="wider than the common one of 60"):
        prepared(dataset, "dataset.nside=16", "dataset.fwhm_arcmin=60")
    with pytest.raises(UserError, match="has no beam"):
        prepared(dataset, "dataset.nside=16", "~dataset.bands.b.fwhm_arcmin")
    both = prepared(dataset, "dataset.bands.b.nside=16", "dataset.bands.b.fwhm_arcmin=600")
    assert [each.name for each in both.main.bands] == ["a"]
    assert both.low.band_map(1)[0] == pytest.approx(CLEAN, rel=1e-6)
    expected = coarser(5 + 3 * nested_map(ALM, 32, np.sqrt(600**2 - 100**2)), 16)
    assert both.low.band_map(0)[0] == pytest.approx(expected, abs=0.01)


def test_a_coarse_template_is_interpolated_and_that_is_recorded(tmp_path, prepared):
    smooth = nested_map(random_alm(6), 32)
    maps = {
        "near": {
            "file": write_table(tmp_path / "t.fits", plain(coarser(smooth, 16), "mag")),
            "factor": 2,
        }
    }
    dataset = prepared(
        {"nside": 32, "bands": {"a": band(write_table(tmp_path / "a.fits", plain()))}, "maps": maps}
    )
    blocky = np.repeat(coarser(smooth, 16), 4)
    assert np.std(dataset.main.map("near") / 2 - smooth) < np.std(blocky - smooth) / 4
    assert dataset.notes == ("maps.near was interpolated from nside 16.",)
    assert dataset.main.map_info["near"].blur_arcmin > 200


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20_000])


def claim_nside(path):
    with fits.open(path, mode="update") as hdus:
        hdus[1].header["NSIDE"] = 16384


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "cut short"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())[:20_000]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "cut short"),
        (lambda path: path.write_bytes(b""), "not a FITS file"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a FITS file"),
        (lambda path: fits.writeto(path, np.zeros((64, 64)), overwrite=True), "not a HEALPix map"),
        (lambda path: write_table(path, plain(SKY[:1000]), NSIDE=None), "not a whole HEALPix map"),
        (lambda path: write_table(path, plain(), NSIDE=64), "header says nside 64"),
        (claim_nside, "the limit is 8192"),
    ],
)
def test_broken_files_are_refused_by_name(read, tmp_path, spoil, message):
    write_table(tmp_path / "a.fits", plain())
    spoil(tmp_path / "a.fits")
    with pytest.raises(UserError, match=rf"dataset\.bands\.b\.map: .*a\.fits: .*{message}"):
        read()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("kind", ["f4", "i4"])
def test_a_value_that_marks_missing_pixels(tmp_path, kind):
    values = np.arange(48).astype(kind)
    values[[3, 7]] = -32768
    write_table(tmp_path / "map.fits", {"I": (values, "K_RJ")})
    read = open_map(Source(file="map.fits", missing=-32768), str(tmp_path)).read(slice(0, 48))
    np.testing.assert_array_equal(read, np.where(values < 0, np.nan, values))


@pytest.mark.parametrize(
    ("unit", "per_mjy"),
    [
        *((unit, 1) for unit in ("MJy/ster", "MJY/STERADIAN", "MJy sr⁻¹", "MegaJy per sr")),
        *((unit, 1) for unit in ("10**6 Jy sr-1", "1.0E6 Jy/sr", "10+6Jy.sr-1", "10^{6} Jy/sr")),
        *((unit, 1e-20) for unit in ("W m-2 sr-1 Hz-1", "W/m^2/Hz/sr", "W M-2 SR-1 HZ-1")),
        ("erg s-1 cm-2 Hz-1 sr-1", 1e-17),
        ("mJy/arcsec2", 0.0235044),
        ("MJy/deg2", 3.04617e-4),
        ("1e-4 K_RJ", 0.44317),
        (r"$\mu\mathrm{K}_{\rm RJ}$", 44.317),
        ("microKelvin (Rayleigh-Jeans)", 44.317),
    ],
)
def test_unit_spellings(read, unit, per_mjy):
    source = {} if unit.isascii() else {"unit": unit}
    columns = plain(SKY * np.float32(per_mjy), None if source else unit)
    data, variance = read(columns, source, noise={"rms": 0.01 * per_mjy})
    assert data == pytest.approx(CLEAN, rel=3e-4)
    assert variance == pytest.approx(0.01**2 / 4, rel=3e-4)


@pytest.mark.parametrize("unit", ["Jy/beam", "nW m-2 sr-1", "MJy", "W m-2 sr-1 um-1", "0 MJy/sr"])
def test_units_that_are_no_intensity_are_refused(read, unit):
    with pytest.raises(UserError, match="not a known brightness unit"):
        read(plain(unit=unit))


def test_everything_about_a_band_in_si_units_follows_it_to_mjy(tmp_path, prepared):
    columns = plain(1e-20 * SKY, "W m-2 sr-1 Hz-1") | {
        "N": (1e-40 * RMS.astype(float) ** 2, "W2 m-4 sr-2 Hz-2")
    }
    file = write_table(tmp_path / "a.fits", columns)
    noise = {"file": file, "column": "N", "kind": "variance"}
    entry = band(file, noise=noise, monopole=2e-20, co_response={"co": 3e-22}, subtract=["half"])
    maps = {"half": {"file": file, "factor": 0.5, "noise": noise}}
    group = prepared({"nside": 32, "bands": {"a": entry}, "maps": maps}).main
    (read,), (data, variance) = group.bands, group.band_map(0)
    assert read.unit.name == "MJy/sr"
    assert (read.monopole, read.line_responses["co"]) == pytest.approx((2, 0.03))
    assert data == pytest.approx(SKY / 2, abs=1e-5)
    assert variance == pytest.approx(1.25 * RMS**2, rel=1e-5)


@pytest.mark.parametrize(
    ("cards", "frame"),
    [
        ({"COORDSYS": "Galactic coordinates"}, "galactic"),
        ({"COORDSYS": "b'G'"}, "galactic"),
        ({"COORDSYS": "unknown", "primary": {"SKYCOORD": "Galactic"}}, "galactic"),
        ({"COORDSYS": None, "COORD": "gal"}, "galactic"),
        *(({"COORDSYS": text}, "equatorial") for text in ("EQU", "J2000", "RA/Dec", "fk5")),
        ({"COORDSYS": "Celestial (equatorial)"}, "equatorial"),
        ({"COORDSYS": "Ecliptic J2000.0"}, "ecliptic"),
        *(
            ({"COORDSYS": text}, None)
            for text in ("FK4", "Equatorial B1950", "C,G", "Spacecraft coords")
        ),
        ({"COORDSYS": "C", "EQUINOX": 1950.0}, None),
    ],
)
def test_frame_spellings(tmp_path, cards, frame):
    source = Source(file=write_table(tmp_path / "a.fits", plain(), **cards))
    if frame:
        assert open_map(source, str(tmp_path)).frame == frame
    else:
        with pytest.raises(UserError, match="ive `frame`"):
            open_map(source, str(tmp_path))


@pytest.mark.parametrize("name", [None, "xtension"])
def test_tables_without_names_of_their_own_are_told_by_number(read, tmp_path, name):
    write_table(tmp_path / "a.fits", plain(2 * SKY), EXTNAME=name)
    fits.append(
        tmp_path / "a.fits",
        np.rec.fromarrays([SKY], names="I_STOKES"),
        fits.getheader(tmp_path / "a.fits", 1),
    )
    for source in ({}, {"hdu": name}):
        with pytest.raises(UserError, match=r"Give `hdu`: 1, 2\."):
            read(source=source)
    for hdu in (2, "2"):
        assert read(source={"hdu": hdu, "unit": "MJy/sr"})[0] == pytest.approx(CLEAN, rel=1e-6)


def test_a_column_without_a_name(read, tmp_path):
    write_table(path := tmp_path / "a.fits", plain())
    path.write_bytes(path.read_bytes().replace(b"TTYPE1  =", b"COMMENT  "))
    assert read()[0] == pytest.approx(CLEAN, rel=1e-6)


@pytest.mark.parametrize("name", ["PIXEL", "HPXINDEX", "ipix"])
@pytest.mark.parametrize("count", [4000, len(SKY)])
def test_pixel_numbers_are_followed_and_never_taken_for_a_map(read, name, count):
    pixels = np.random.default_rng(0).permutation(count)
    columns = {name: (pixels.astype(float if name == "ipix" else "i4"), None)} | plain(SKY[pixels])
    for source in ({}, {"column": 0}, {"column": 1}):
        data, _ = read(columns, source, NSIDE=32)
        assert data[: count // 4] == pytest.approx(CLEAN[: count // 4], rel=1e-6)
        assert np.isnan(data[count // 4 :]).all()
    with pytest.raises(UserError, match=r"holds the pixels' numbers\. Give `column`: I_STOKES, N"):
        read(columns | {"N": (RMS[pixels], None)}, {"column": 0}, NSIDE=32)


def test_headers_that_speak_of_part_of_the_sky(read):
    data, _ = read(plain() | {"N": (RMS, None)}, INDXSCHM="EXPLICIT")
    assert data == pytest.approx(CLEAN, rel=1e-6)
    data, _ = read(plain(SKY[400:800]), NSIDE=32, OBJECT="PARTIAL", FIRSTPIX=400, LASTPIX=799)
    assert np.flatnonzero(np.isfinite(data)).tolist() == list(range(100, 200))
    assert data[100:200] == pytest.approx(CLEAN[100:200], rel=1e-6)


def test_four_channels_are_not_taken_for_a_finer_map(read):
    with pytest.raises(UserError, match="spectral cube, with 4 values"):
        read(plain(), width=4, NSIDE=None)
    assert read(plain(), width=4)[0] == pytest.approx(CLEAN, rel=1e-6)
