"""The files that dustsep writes by itself, against Zarr's own reader and index."""

import json

import numpy as np
import pytest
import zarr

from dustsep.results.store import Store, Variable, labels

NODE = {
    "scalar": Variable((), 1.5, "K", "a χ²"),
    "Flag": Variable((), True),
    "word": Variable((), "µK"),
    "empty": Variable(("none", "two"), np.empty((0, 2))),
    "strided": Variable(("two", "three"), np.arange(6, dtype=np.float32).reshape(3, 2).T),
    "swapped": Variable(("two",), np.array([np.nan, -np.inf], ">f8")),
    "counts": Variable(("two",), np.array([0, 300], np.int16)),
    "large": Variable(("pixel",), np.arange(100_000) % 3 == 0),
    **labels("three", ["", "β", "a longer name"]),
}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path, {"status": "running"})
    for path in ("a", "a/b", "a_b", "B/c/d"):
        store.write(path, NODE, {"about": path})
    return store


def test_zarr_reads_every_kind_of_array(store):
    for name, variable in NODE.items():
        array, values = zarr.open_array(store.path / "a/b" / name), np.asarray(variable.values)
        assert array.shape == values.shape
        np.testing.assert_equal(np.asarray(array[...]).tolist(), values.tolist())
        assert values.dtype.kind in "TU" or array.dtype.name == values.dtype.name
        assert (array.metadata.dimension_names or ()) == variable.dims
        assert dict(array.attrs) == variable.attributes


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_the_index_is_the_one_that_zarr_writes(store):
    store.consolidate(status="complete")
    ours = json.loads((store.path / "zarr.json").read_text())
    zarr.consolidate_metadata(store.path)
    theirs = json.loads((store.path / "zarr.json").read_text())
    assert ours == theirs
    assert ours["attributes"] == {"status": "complete"}
    first, second = (list(each["consolidated_metadata"]["metadata"]) for each in (ours, theirs))
    assert first == second
