import os
from pathlib import Path

import pytest
import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited
import yaml
from helpers import configured
from hypothesis import settings
from threadpoolctl import threadpool_limits

import dustsep
from dustsep.app.cli import main
from dustsep.cluster.resources import spare_the_collector
from dustsep.workflows.inspection import preview
from dustsep.workflows.preparation import prepare

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
spare_the_collector()
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have workers of their own
    threadpool_limits(1, "blas")


@pytest.fixture(scope="session")
def data():
    if "DUSTSEP_TEST_DATA" not in os.environ:
        pytest.skip("DUSTSEP_TEST_DATA does not name the folder of observed and challenge maps")
    return Path(os.environ["DUSTSEP_TEST_DATA"])


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return f"cache_dir={tmp_path_factory.mktemp('cache')}"


@pytest.fixture(scope="session")
def run(tmp_path_factory, cache):
    """`dustsep.run` on a small sky, into a new folder."""

    def run(*overrides, config_dir=None):
        folder = tmp_path_factory.mktemp("run")
        is_default_sky = not any(text.startswith("dataset=") for text in overrides)
        defaults = [cache, f"output={folder}", "report=false", "threads=1"]
        defaults += ["dataset.nside=16"] * is_default_sky
        return dustsep.run([*defaults, *overrides], config_dir=config_dir, quiet=True)

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, cache):
    """The command line, run in an empty folder: its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def cli(*arguments):
        status = main([cache, "threads=1", *map(str, arguments)])
        return status, *capsys.readouterr()

    return cli


@pytest.fixture(scope="session")
def simulated(tmp_path_factory, run):
    """A folder that `task=simulate` wrote at nside 16. Tests must not change it."""
    folder = tmp_path_factory.mktemp("simulated")
    run("task=simulate", f"output={folder}")
    return folder


@pytest.fixture
def prepared(tmp_path):
    """Prepares a dataset given as a dict, whose files are in `tmp_path`."""

    def prepared(dataset, *overrides):
        (tmp_path / "conf/dataset").mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump({"root": str(tmp_path), **dataset}, sort_keys=False)
        (tmp_path / "conf/dataset/mine.yaml").write_text(text)
        overrides = ("dataset=mine", f"cache_dir={tmp_path}/cache", *overrides)
        config, context = configured(*overrides, config_dirs=[tmp_path / "conf"])
        preview(config)
        return prepare(config, context)

    return prepared
