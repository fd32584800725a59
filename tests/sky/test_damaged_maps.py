"""A damaged file or a strange header gives a map or a `UserError`, and never anything else."""

import bz2
import gzip
import lzma

import numpy as np
import pytest
from astropy.io import fits
from helpers import write_table

from dustsep import UserError
from dustsep.physics.units import parse_unit_power
from dustsep.sky.map_files import open_map
from dustsep.sky.settings import Source

VALUES = np.random.default_rng(0).normal(5, 1, 192).astype("f4")
KEYWORDS = [
    *("NSIDE", "ORDERING", "COORDSYS", "INDXSCHM", "OBJECT", "BAD_DATA", "FIRSTPIX", "LASTPIX"),
    *("XTENSION", "BITPIX", "NAXIS", "NAXIS1", "NAXIS2", "PCOUNT", "GCOUNT", "TFIELDS"),
    *("BUNIT", "EQUINOX", "EXTNAME", "DATASUM"),
    *(
        key + n
        for key in ("TTYPE", "TFORM", "TUNIT", "TNULL", "TSCAL", "TZERO", "TDIM")
        for n in "12"
    ),
]
TEXTS = [
    *(
        "",
        "x",
        "NaN",
        "inf",
        "RING",
        "NUNIQ",
        "EXPLICIT",
        "PARTIAL",
        "PIXEL",
        "C",
        "IMAGE",
        "TABLE",
    ),
    *("(2,2)", "4", "K", "E", "0E", "2I", "4A", "4L", "32X", "PE(3)", "J", "D", "4B"),
]
CARD_VALUES = [
    *("0", "1", "-1", "2", "3", "4", "12", "191", "4.5", "1E300", "99999999999", "T", "(1,2)"),
    *("", "'open", *map(repr, TEXTS)),
]
UNIT_PIECES = [
    *(
        "MJy",
        "Jy",
        "K",
        "_CMB",
        "u",
        "/sr",
        "sr",
        "-1",
        "2",
        "^",
        "**",
        "(",
        ")",
        "/",
        "10",
        "1e99",
    ),
    *("0", "-", ".", "W", "m", "Hz", "mag", "dex", "²", "{", " ", "MJy/sr", "K_RJ"),
]


def read(path, **keys):
    file = open_map(Source(file=str(path), **keys), is_observed=True, is_read_whole=True)
    return file.read(slice(0, min(12 * file.nside**2, 4096)))


def is_refused(path, **keys):
    try:
        values = read(path, **keys)
    except UserError as error:
        message = str(error)
    else:
        assert not np.isinf(values).any()
        return False
    assert path.name in message
    return True


@pytest.fixture(params=["whole", "partial"])
def sound(tmp_path, request):
    """The path of a sound file, and its bytes."""
    columns = {"I": (VALUES, "MJy/sr"), "HITS": (np.ones(192, "i4"), None)}
    if request.param == "partial":
        columns = {"PIXEL": (np.arange(100, dtype="i4"), None), "I": (VALUES[:100], "MJy/sr")}
    write_table(tmp_path / "a.fits", columns, NSIDE=4)
    return tmp_path / "a.fits", (tmp_path / "a.fits").read_bytes()


def test_fuzzed_headers(sound):
    (path, content), random, refused = sound, np.random.default_rng(1), []
    cards = [content[start : start + 80].decode() for start in range(2880, 5760, 80)]
    for _ in range(400):
        header = {card[:8].strip(): card for card in cards if card[8] == "="}
        for key in random.choice(KEYWORDS, random.integers(1, 4)):
            header[key] = f"{key:8}= {random.choice(CARD_VALUES):>20}".ljust(80)
            if random.random() < 0.2:
                del header[key]
        text = ("".join(header.values()) + "END").ljust(2880)
        path.write_bytes(content[:2880] + text.encode() + content[5760:])
        keys = [{}, {}, {"column": 0}, {"hdu": 1}, {"format": "firas", "ghz": 857.06}]
        refused.append(is_refused(path, **keys[random.integers(len(keys))]))
    assert 0.1 < np.mean(refused) < 0.9


def test_fuzzed_bytes(sound):
    (path, content), random, refused = sound, np.random.default_rng(2), []
    for _ in range(200):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(7300, size=3)] = random.integers(256, size=3)
        path.write_bytes(damaged[: random.integers(3 * len(content))].tobytes())
        refused.append(is_refused(path))
    assert 0.1 < np.mean(refused) < 0.9


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_damaged_archive_never_gives_other_values(sound, compress):
    (path, content), random = sound, np.random.default_rng(3)
    clean, packed = read(path), compress(content)
    for number, place in enumerate([None, -5, *random.integers(len(packed), size=30)]):
        damaged = bytearray(packed)
        if place is not None:
            damaged[place] ^= 1 << random.integers(8)
        (path := path.with_name(f"{number}.fits.gz")).write_bytes(damaged)
        if place is None or not is_refused(path):
            np.testing.assert_array_equal(read(path), clean)


def test_a_fits_checksum_shows_damage_but_a_copied_one_is_ignored(sound):
    path, _ = sound
    with fits.open(path) as hdus:
        hdus.writeto(summed := path.with_name("summed.fits"), checksum=True)
    np.testing.assert_array_equal(read(summed), read(path))
    content = bytearray(summed.read_bytes())
    content[5760 + 7] ^= 1
    (damaged := path.with_name("damaged.fits")).write_bytes(content)
    with pytest.raises(UserError, match="do not match the checksum"):
        read(damaged)
    (copied := path.with_name("copied.fits")).write_bytes(content.replace(b"MJy/sr", b"kJy/sr"))
    assert read(copied)[1] == VALUES[1]


def test_fuzzed_units():
    random, known = np.random.default_rng(4), 0
    for _ in range(1500):
        text = "".join(random.choice(UNIT_PIECES, random.integers(1, 5)))
        try:
            unit, _ = parse_unit_power(text)
        except UserError:
            continue
        known += 1
        assert parse_unit_power(unit.name) == (unit, 1)
    assert known > 20
