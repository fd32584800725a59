"""Results that earlier releases wrote. `stored/format-1.tar.xz` is from 0.1.0, and never changes."""

import shutil
from pathlib import Path

import pytest
from helpers import snapshot

import dustsep

RUNS = {
    "components": "model=single dataset.nside=4 dataset.use_low_resolution=false sampler.draws=10 "
    "sampler.chains=1 sampler.map_draws=1 grid.around_model.plane_points=2",
    "mixture": "model=mixture dataset.nside=8 model.pairs=[[ghz857,ghz353]] "
    "model.compare=[{populations:1}] model.spectra=null sampler.draws=20 sampler.chains=2",
    "multiband": "model=multiband dataset.nside=8 model.bands=[ghz857,ghz545,ghz353] "
    "sampler.draws=20 sampler.chains=2",
}


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_whole_and_its_command_finds_it_complete(cli, tmp_path, name):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", tmp_path, filter="data")
    store = tmp_path / name / "result.zarr"
    before, tree = snapshot(store), dustsep.open_result(store)
    read = {
        Path(node.path[1:], key): variable.values
        for node in tree.subtree
        for key, variable in node.variables.items()
    }
    assert set(read) >= {path.parent.relative_to(store) for path in store.rglob("c")}
    status, output, errors = cli(*RUNS[name].split(), f"output={name}")
    assert (status, errors, "already holds this run" in output) == (0, "", True)
    assert "Findings" in (tmp_path / name / "report.html").read_text()
    assert cli("task=export", f"output={name}")[::2] == (0, "")
    assert snapshot(store) == before
