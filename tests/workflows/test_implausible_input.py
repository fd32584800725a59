"""Wrong orderings, units and frequencies are refused, and a band that spoils χ² is named."""

import shutil

import numpy as np
import pytest
from astropy.io import fits
from helpers import configured, write_table

from dustsep import UserError
from dustsep.sky.map_files import open_map
from dustsep.sky.ordering import judge_ordering
from dustsep.sky.settings import Source
from dustsep.workflows.inspection import inspect

SIMULATED = ("--config-dir", "files/conf", "dataset=simulated", "dataset.root=files")
CASE = ("--config-dir", ".", "dataset=case", "model=single", "grid=single", "mask=full")


@pytest.fixture
def files(simulated, tmp_path):
    """The folder of maps in a copy of the simulated dataset."""
    shutil.copytree(simulated, tmp_path / "files")
    return tmp_path / "files/maps"


@pytest.fixture
def case(data, tmp_path):
    """Copies one of the cases beside the test data into the working folder."""
    return lambda name: shutil.copytree(
        data.parent / "cases/files" / name, tmp_path, dirs_exist_ok=True
    )


def test_nested_pixels_under_a_ring_header(cli, case):
    case("nested_under_ring_header")
    status, _, errors = cli(*CASE, "task=check")
    assert (status, errors.count("\n")) == (2, 1)
    assert "dataset.bands.x.map" in errors
    assert "`ordering: NESTED`" in errors
    assert cli(*CASE, "task=check", "dataset.bands.x.map.ordering=NESTED")[0] == 0


def test_a_near_infrared_band_is_fitted(cli, case):
    case("near_infrared_band")
    assert cli(*CASE, "task=check")[0] == 0
    status, output, _ = cli(*CASE, "report=false")
    assert status == 0
    assert "reduced χ² = 0.99" in output


@pytest.mark.parametrize(
    ("folder", "model"),
    [("observed", "single"), ("microwave", "microwave"), ("challenge", "hotcold")],
)
def test_real_datasets_raise_no_doubt(data, folder, model):
    job = (f"dataset={folder}", f"dataset.root={data / folder}", f"model={model}", "task=check")
    config = configured(*job, config_dirs=[data / folder / "conf"])[0]
    assert inspect(config, lambda *_: None)[0].notes == []


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("observed/HFI_SkyMap_100_128_R2.00_RING.fits", 0),
        ("observed/HFI_SkyMap_857_128_R2.00_NESTED.fits", 0),
        ("observed/h1_nh_HI4PI_healpix_lowres.fits", 0),
        ("observed/GAL_PlanckMasks_64.fits", "GAL040"),
        ("microwave/survey_1420MHz_256.fits", 0),
        ("challenge/maps/hfi100_1.fits", "II_COV"),
    ],
)
def test_real_maps_pass_in_their_own_order_alone(data, name, column):
    source, is_mask = Source(file=str(data / name), column=column, frame="G"), "Mask" in name
    judge_ordering(file := open_map(source), is_mask=is_mask)
    other = source.model_copy(
        update={"ordering": "RING" if file.ordering == "NESTED" else "NESTED"}
    )
    with pytest.raises(UserError, match=f"`ordering: {file.ordering}`"):
        judge_ordering(open_map(other), is_mask=is_mask)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset.bands.hfi100_1.map.ordering=RING"], "hfi100_1.map: "),
        (["dataset.maps.near.ordering=RING"], "`ordering: NESTED`"),
        (["dataset.maps.near.factor=1e6"], "dataset.maps.near: it comes to"),
        (["dataset.maps.near.factor=1e-6"], "dataset.maps.near: it comes to"),
        (["dataset.maps.freefree.factor=1e6"], "dataset.maps.freefree: it comes to"),
        (["dataset.maps.freefree.factor=1e-6"], "dataset.maps.freefree: it comes to"),
        (["dataset.maps.hi.noise={rms:5e18}"], "dataset.maps.hi: its noise"),
        (["dataset.bands.hfi545_1.noise.scale=1e-6"], "far below any survey's"),
        (["dataset.bands.hfi545_1.frequency_ghz=545e9"], "If it is in Hz, write 545."),
        (["dataset.bands.hfi545_1.frequency_ghz=545000"], "If it is in MHz, write 545."),
        (["model.components.cold.reference_ghz=545e9"], "If it is in Hz, write 545."),
        (
            [
                "dataset.maps.zodi={file:maps/bands_hfi100_2.fits,column:0,unit:K_CMB,factor:1e6}",
                "dataset.bands.hfi100_1.subtract=[zodi]",
            ],
            "dataset.maps.zodi: it comes to",
        ),
    ],
)
def test_one_implausible_input_gives_one_problem(cli, files, overrides, message):
    status, _, errors = cli(*SIMULATED, "task=check", *overrides)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


def test_a_template_is_judged_from_the_cache_too(cli, files):
    job = (*SIMULATED, "dataset.maps.near.factor=1e6")
    assert cli(*job, "task=prepare")[0] == 0
    assert "dataset.maps.near: it comes to" in cli(*job)[2]


def test_check_gives_every_problem_once(cli, files):
    values = fits.getdata(files / "bands_hfi545_1.fits")["I_STOKES"].ravel().astype(float)
    write_table(files / "bare.fits", {"T": (values, None)}, ORDERING=None, COORDSYS=None)
    write_table(
        files / "wrong.fits", {"T": (1e6 * values, "MJy/sr")}, ORDERING="RING", COORDSYS=None
    )
    (files / "broken.txt").write_text("nothing\n")
    bands = {
        "hfi545_1": "map:{file:maps/bare.fits,column:T},noise:{rms:0.01,file:null,kind:null}",
        "hfi545_2": "map:{file:maps/wrong.fits,column:T},noise:{rms:0.01,file:null,kind:null}",
        "hfi545_4": "bandpass:{file:maps/broken.txt}",
        "hfi857_1": "bandpass:{file:maps/broken.txt},beam:maps/gone.txt",
    }
    overrides = [f"dataset.bands.{name}={{{keys}}}" for name, keys in bands.items()]
    status, _, errors = cli(*SIMULATED, "task=check", *overrides)
    expected = [
        ("hfi857_1.beam", "gone.txt is missing"),
        ("hfi545_1", "`ordering`"),
        ("hfi545_1", "`frame`"),
        ("hfi545_1", "no unit"),
        ("hfi545_2", "`frame`"),
        ("hfi545_2", "`ordering: NESTED`"),
        ("hfi545_2", "its values spread"),
        ("hfi545_4.bandpass, dataset.bands.hfi857_1.bandpass", "broken.txt"),
    ]
    lines = errors.splitlines()[1:]
    assert (status, len(lines)) == (2, len(expected)), errors
    for key, cause in expected:
        assert sum(key in line and cause in line for line in lines) == 1, errors


@pytest.mark.parametrize("band", ["hfi143_2", "hfi857_3", None])
def test_the_band_that_spoils_chi2_is_named(cli, files, band):
    """A band is turned about the pole, as in a wrong frame. With none, the model is wrong instead."""
    if band:
        with fits.open(files / f"bands_{band}.fits", mode="update") as hdus:
            values = hdus[1].data["I_STOKES"]
            values[...] = np.roll(values.ravel().reshape(3, 4, -1), 1, axis=1).reshape(values.shape)
    wrong_model = ["~model.components.cold", "~model.components.near"] * (band is None)
    status, output, _ = cli(*SIMULATED, "grid=single", "report=false", *wrong_model)
    assert status == 0
    assert "does not fit to the noise" in output
    assert f"The band {band} spoils χ²" in output if band else "spoils" not in output
