"""Q, U and their noise are read from every form in which they are published."""

import healpy
import numpy as np
import pytest
from astropy.io import fits
from helpers import configured, write_table

from dustsep.errors import UserError
from dustsep.physics.emission import solar_dipole
from dustsep.sky import sphere
from dustsep.sky.loading import Files
from dustsep.sky.masks import cut_pixels
from dustsep.sky.settings import Cut, FileDataset
from dustsep.workflows.inputs import resolved

COUNT = 12 * 8**2
RANDOM = np.random.default_rng(0)
SKY = RANDOM.normal(size=(3, COUNT)) * [[50], [3], [3]]
ROOTS = np.eye(3) * 2 + RANDOM.uniform(-0.5, 0.5, (COUNT, 3, 3))
COVARIANCE = ROOTS @ ROOTS.swapaxes(1, 2)
ENTRIES = ("II", "IQ", "IU", "QQ", "QU", "UU")
STOKES = ("I_STOKES", "Q_STOKES", "U_STOKES")


def planes(names=STOKES, values=SKY, unit="uK_CMB"):
    return {name: (row, unit) for name, row in zip(names, values[-len(names) :], strict=True)}


def matrix(values=COVARIANCE, name="{}_COV", unit="uK_CMB^2"):
    return {
        name.format(entry): (values[:, "IQU".index(entry[0]), "IQU".index(entry[1])].copy(), unit)
        for entry in ENTRIES
    }


def covariance_of(layer):
    count = len(layer.values)
    result = np.tile(np.eye(count), (layer.values.shape[1], 1, 1))
    if layer.correlation is not None:
        upper = np.triu_indices(count, 1)
        result[:, upper[0], upper[1]] = result[:, upper[1], upper[0]] = layer.correlation.T
    rms = np.sqrt(layer.variance.T)
    return result * rms[:, None] * rms[:, :, None]


@pytest.fixture
def write(tmp_path):
    return lambda name, columns, **cards: write_table(tmp_path / f"{name}.fits", columns, **cards)


@pytest.fixture
def read(tmp_path):
    def read(map, noise=None, stokes="IQU", maps=(), **keys):
        band = {"frequency_ghz": 100, "map": map, "noise": noise or {"rms": 2}} | keys
        dataset = {"nside": 8, "stokes": stokes, "bands": {"a": band}, "maps": dict(maps)}
        files = Files(FileDataset(root=str(tmp_path), **dataset))
        return files.layer("bands.a", lambda name: files.layer(f"maps.{name}", None))

    return read


@pytest.mark.parametrize("stokes", ["QU", "IQU"])
@pytest.mark.parametrize("band", ["V", "W"])
def test_wmap_is_read_as_healpy_reads_it(data, prepared, band, stokes):
    path = data / f"microwave/wmap_band_iqumap_r9_7yr_{band}_v4_udgraded32.fits"
    entry = {
        "frequency_ghz": {"V": 61, "W": 94}[band],
        "map": {"file": str(path), "unit": "mK_CMB", "frame": "galactic"},
        "noise": {"rms": 0.004},
    }
    dataset = prepared({"nside": 32, "stokes": stokes, "bands": {"a": entry}})
    values = [dataset.main.band_map(0, plane=plane)[0] for plane in range(len(stokes))]
    assert np.array_equal(values, healpy.read_map(path, None, nest=True)[-len(stokes) :])
    assert ["`rms_qu`" in note for note in dataset.notes] == [True]


@pytest.mark.parametrize(
    "names",
    [
        STOKES,
        ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"),
        ("TEMPERATURE", "Q-POLARISATION", "U-POLARISATION"),
        ("T", "q_polarization", "u_polarization"),
        ("Q", "U"),
    ],
)
def test_columns_are_found_by_name_in_any_order(write, read, names):
    file = write("a", dict(reversed(planes(names).items())))
    assert read(file, stokes="QU").values == pytest.approx(SKY[1:])
    expected = np.where([[len(names) == 3], [True], [True]], SKY, np.nan)
    assert read(file).values == pytest.approx(expected, nan_ok=True)


def test_an_intensity_run_on_q_and_u_names_the_remedy(write, read):
    with pytest.raises(UserError, match=r"set dataset\.stokes=QU"):
        read(write("a", planes("QU")), stokes="I")


def test_columns_that_are_named_or_related_win(write, read):
    others = planes([f"{name}_INP" for name in STOKES], 2 * SKY) | planes("ABC", 3 * SKY)
    file = write("a", planes() | others)
    assert read({"file": file, "column": "I_STOKES_INP"}).values == pytest.approx(2 * SKY)
    named = {"file": file, "column": "A", "column_q": "B", "column_u": 8}
    assert read(named).values == pytest.approx(3 * SKY)


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (("I", "Q", "V"), {}, "but no U. Give `column_u`"),
        (("Q", "Q_STOKES", "U"), {}, "may be Q. Give `column_q`: Q, Q_STOKES"),
        (("A", "B", "C"), {}, "Give `column_q` and `column_u`: A, B, C"),
        (("A", "Q", "U"), {"column": "A"}, "may not go with A"),
        (STOKES, {"convention": "north"}, "Give `convention`: COSMO or IAU"),
        (STOKES, {"column_q": "U_STOKES", "column_u": "U_STOKES"}, "same column"),
    ],
)
def test_nothing_ambiguous_is_guessed(write, read, names, keys, message):
    with pytest.raises(UserError, match=message):
        read({"file": write("a", planes(names)), **keys})


@pytest.mark.parametrize(
    ("own", "given", "noises"),
    [
        ("COSMO", None, "COSMO"),
        ("IAU", None, "IAU"),
        ("IAU", None, "COSMO"),
        ("COSMO", None, "IAU"),
        ("IAU", None, None),
        ("COSMO", "IAU", "beside"),
    ],
)
@pytest.mark.parametrize("stokes", ["QU", "IQU"])
def test_iau_gives_what_cosmo_gives(write, read, stokes, own, given, noises):
    def signs(convention):
        return np.array([1, 1, -1 if convention == "IAU" else 1])

    flip = signs(noises if noises in ("IAU", "COSMO") else given or own)
    noise = matrix(COVARIANCE * np.outer(flip, flip))
    file = write("a", planes(values=SKY * signs(given or own)[:, None]) | noise, POLCCONV=own)
    noise_file = file if noises == "beside" else write("n", noise, POLCCONV=noises)
    layer = read(
        {"file": file, "convention": given}, {"file": noise_file, "kind": "variance"}, stokes
    )
    kept = slice(-len(stokes), None)
    assert layer.values == pytest.approx(SKY[kept])
    np.testing.assert_allclose(covariance_of(layer), COVARIANCE[:, kept, kept], rtol=1e-5)


def test_every_kind_of_noise(write, read, tmp_path):
    file, diagonal = write("a", planes()), COVARIANCE * np.eye(3)
    rms, hits = np.sqrt(np.einsum("pii->ip", COVARIANCE)), RANDOM.uniform(1, 9, COUNT)
    side = np.sqrt(healpy.nside2pixarea(8, degrees=True)) * 60
    forms = [
        ({"kind": "variance"}, matrix(1e-12 * COVARIANCE, "{}", "K_CMB^2"), COVARIANCE),
        (
            {"kind": "variance", "scale": 2, "scale_qu": 3},
            matrix(),
            COVARIANCE * np.outer(*[[2, 3, 3]] * 2),
        ),
        ({"kind": "inverse_variance"}, matrix(np.linalg.inv(COVARIANCE), "{}", None), COVARIANCE),
        ({"kind": "rms"}, planes(("I_RMS", "Q_RMS", "U_RMS"), rms), diagonal),
        ({"kind": "rms"}, planes(values=rms), diagonal),
        (
            {"kind": "hits", "rms": 2, "rms_qu": 3},
            {"T": (hits, None)},
            np.diag([4, 9, 9]) / hits[:, None, None],
        ),
        ({"rms": 2, "rms_qu": 3}, None, np.diag([4, 9, 9])),
        ({"depth": 2 * side, "depth_qu": 3 * side}, None, np.diag([4, 9, 9])),
    ]
    for index, (noise, columns, expected) in enumerate(forms):
        layer = read(file, noise | ({"file": write(f"n{index}", columns)} if columns else {}))
        np.testing.assert_allclose(
            covariance_of(layer), expected + np.zeros((COUNT, 1, 1)), rtol=1e-4
        )
        assert not any("rms_qu" in note or "depth_qu" in note for note in layer.notes)
    with pytest.raises(UserError, match="`scale_qu` is usually"):
        read(file, {"kind": "rms", "file": write("one", {"T": (rms[0], None)})})
    with pytest.raises(UserError, match="Give the intensity's `rms`"):
        read(file, {"rms_qu": 3})


def test_weights_in_a_second_table_are_inverted(write, read, tmp_path):
    """WMAP gives a matrix of hits for Q and U, and the noise of one hit."""
    expected = COVARIANCE * np.array([[1, 0, 0], [0, 1, 1], [0, 1, 1]])
    hits = matrix(np.linalg.inv(expected) * np.outer(*[[2, 3, 3]] * 2), "{}", "counts")
    write("n", {"N_OBS": hits["II"]} | {key: hits[key] for key in ("QQ", "QU", "UU")})
    file = write("a", planes(("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")))
    fits.append(tmp_path / file, *fits.getdata(tmp_path / "n.fits", header=True))
    noise = {"file": file, "hdu": 2, "kind": "hits", "rms": 2, "rms_qu": 3}
    layer = read({"file": file, "hdu": 1}, noise)
    np.testing.assert_allclose(covariance_of(layer), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("kind", "count", "share"), [("half_mission", 2, 0.5), ("ensemble", 4, 1)])
def test_the_covariance_is_measured_on_realisations(write, read, kind, count, share):
    root = np.array([[1, 0, 0], [0.5, 1.5, 0], [-0.5, 0.7, 1]])
    noises = root @ np.random.default_rng(count).normal(size=(count, 3, COUNT))
    files = [write(f"n{n}", planes(values=SKY + each)) for n, each in enumerate(noises)]
    found = covariance_of(read(write("a", planes()), {"kind": kind, "files": files})).mean(axis=0)
    assert found / share == pytest.approx(root @ root.T, abs=0.25)


def test_an_impossible_covariance_or_a_marker_is_a_missing_pixel(write, read):
    covariance, values = COVARIANCE.copy(), SKY.copy()
    covariance[0, 1, 2] = 9  # QU
    covariance[1, 0, 1] = 9  # IQ
    covariance[2, 0, 0] = covariance[3, 2, 2] = 0
    values[1, 4] = values[0, 5] = healpy.UNSEEN
    file = write("a", planes(values=values) | matrix(covariance))
    layer = read(file, {"file": file, "kind": "variance"})
    missing = [np.flatnonzero(np.isnan(row)).tolist() for row in layer.values]
    assert missing == [[1, 2, 5], [0, 1, 3, 4], [0, 1, 3, 4]]
    assert layer.correlation[2, 2] != 0
    assert not layer.correlation[:2, :6].any()


def test_what_is_unpolarised_is_removed_from_the_intensity_alone(write, read):
    dipole = np.outer([1e6, 0, 0], solar_dipole(sphere.directions(8)))
    file = write("a", planes(values=SKY + dipole) | matrix())
    half = write("h", planes(values=SKY / 2e3, unit="mK_CMB") | matrix())
    maps = {
        "plain": {"file": half, "polarised": False, "noise": {"rms": 1e-3}},
        "whole": {"file": half, "noise": {"file": half, "kind": "variance"}},
    }
    keys = {"maps": maps, "subtract": list(maps), "solar_dipole": True}
    expected = 2 * COVARIANCE + np.diag([1, 0, 0])
    for stokes in ("IQU", "QU"):
        layer, kept = (
            read(file, {"file": file, "kind": "variance"}, stokes, **keys),
            slice(-len(stokes), None),
        )
        assert layer.values == pytest.approx((SKY * [[0], [0.5], [0.5]])[kept], abs=1e-3)
        np.testing.assert_allclose(covariance_of(layer), expected[:, kept, kept], atol=1e-5)


def test_implausible_q_and_u_are_refused(write, read):
    with pytest.raises(UserError, match="Give the right `unit`"):
        read(write("a", planes("QU", unit="mK_CMB")), stokes="QU")
    with pytest.raises(UserError, match=r"in Q: its noise, 3e\+03, is far above"):
        read(write("b", planes()), {"rms": 2, "rms_qu": 3000})
    with pytest.raises(UserError, match="its Q is 0 everywhere"):
        read(write("c", planes(values=SKY * [[1], [0], [0]])))


@pytest.fixture
def mixed(write):
    """A dataset of a polarised band, two others, a low-resolution one, a CMB map and a tracer."""
    whole, plain = write("a", planes() | matrix()), write("b", {"T": (SKY[0], "uK_CMB")})
    band = {"frequency_ghz": 100, "noise": {"rms": 2}}
    return {
        "nside": 8,
        "bands": {
            "whole": band | {"map": whole, "noise": {"file": whole, "kind": "variance"}},
            "plain": band | {"map": plain},
            "told": band | {"map": whole, "polarised": False},
            "low": band | {"map": whole, "nside": 4},
        },
        "maps": {"cmb": whole, "hi": write("hi", {"NHI": (5 + SKY[1] ** 2, None)})},
    }


def test_bands_without_q_and_u(mixed, prepared, tmp_path):
    alone, both, polarised = (prepared(mixed | {"stokes": each}) for each in ("I", "IQU", "QU"))
    assert np.array_equal(both.main.planes[0], alone.main.planes[0])
    assert np.array_equal(both.low.planes, alone.low.planes)
    assert both.main.planes[1:, :, :, 1].any(axis=(0, 1, 3)).tolist() == [True, False, False]
    assert list(both.main.map_info) == ["cmb", "hi", "cmb_q", "cmb_u"]
    assert ([band.name for band in polarised.main.bands], polarised.low) == (["whole"], None)
    assert np.array_equal(polarised.main.planes[:, :, 0], both.main.planes[1:, :, 0])
    assert list(polarised.main.map_info) == ["hi", "cmb_q", "cmb_u"]
    assert polarised.main.map("cmb_u") == pytest.approx(SKY[2])
    notes = " ".join(resolved(configured("dataset=mine", config_dirs=[tmp_path / "conf"])[0])[1])
    for text in ("only in I: low.", "no Q and U: plain, told.", "no POLCCONV: whole, maps.cmb."):
        assert text in notes
    del mixed["bands"]["whole"]
    with pytest.raises(UserError, match="no full-resolution band has Q and U"):
        prepared(mixed | {"stokes": "QU"})


def test_a_brightness_mask_goes_by_polarised_intensity(write, prepared):
    x, y, z = sphere.directions(8).T
    angle, strength = 9 * x + 5 * y, 1 + 9 * np.exp(-20 * z**2)
    file = write(
        "a", planes(values=np.array([SKY[0], strength * np.cos(angle), strength * np.sin(angle)]))
    )
    bands = {
        "a": {
            "frequency_ghz": 100,
            "map": {"file": file, "find_missing": False},
            "noise": {"rms": 1},
        }
    }
    kept = cut_pixels(
        Cut(sky_fraction=0.6), prepared({"nside": 8, "stokes": "QU", "bands": bands}).main
    )
    assert kept[np.abs(z) > 0.5].all()
    assert not kept[np.abs(z) < 0.3].any()


def test_a_masked_source_spreads_nowhere_and_the_native_map_is_not_smoothed(write, tmp_path):
    bright, kept = SKY.copy(), np.ones(COUNT, np.uint8)
    bright[1:, 100], kept[100] = 500, 0
    band = {"frequency_ghz": 100, "noise": {"rms": 2}, "fwhm_arcmin": 60, "apodise_arcmin": 600}
    bands = {
        name: band | {"map": write(name, planes(values=values))}
        for name, values in (("a", SKY), ("b", bright))
    }
    dataset = {"nside": 4, "stokes": "QU", "fwhm_arcmin": 900, "bands": bands}
    masks = [write("mask", {"T": (kept, None)})]
    files = Files(FileDataset(root=str(tmp_path), source_masks=masks, **dataset))
    assert files.layer("bands.a", None).values == pytest.approx(files.layer("bands.b", None).values)
    native, _ = files.native("bands.b", None, 16)
    assert native.values == pytest.approx(np.where(kept, SKY[1:], np.nan), nan_ok=True)
    assert native.noise_window is None


def test_noise_that_is_not_white_in_q_and_u_alone(write, tmp_path):
    random = np.random.default_rng(1)
    noises = random.normal(size=(4, 3, COUNT))
    # In each four pixels the noise is then one value, but for the turning of the axes.
    noises[:, 1:] = np.repeat(noises[:, 1:, ::4], 4, axis=2)
    files = [write(f"n{n}", planes(values=each)) for n, each in enumerate(noises)]
    noise = {"kind": "ensemble", "files": files, "find_missing": False}
    bands = {"a": {"frequency_ghz": 100, "map": write("a", planes()), "noise": noise}}
    dataset = FileDataset(root=str(tmp_path), nside=4, stokes="IQU", bands=bands)
    layer = Files(dataset).layer("bands.a", None)
    assert layer.variance.mean(axis=1) == pytest.approx([0.25, 1, 1], rel=0.15)
    assert sum("in Q and U is not white" in note for note in layer.notes) == 1
