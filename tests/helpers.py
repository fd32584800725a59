"""Small things that several test files need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import healpy
import numpy as np
import pytest
from astropy.io import fits

from dustsep.app.tasks import plan_runs
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.model.instrument import Instrument
from dustsep.model.parameters import with_parameters
from dustsep.workflows.context import Context, user_console

LAUNCHER = os.environ.get("DUSTSEP_TEST_LAUNCHER", "").split() or [
    Path(sys.executable).with_name("mpiexec")
]
needs_mpi = pytest.mark.skipif(not shutil.which(LAUNCHER[0]), reason="there is no MPI launcher")


def configured(*overrides, config_dirs=()):
    ((config, _),) = plan_runs(overrides, config_dirs)
    return config, Context(World(), Team(), user_console(quiet=True))


def responses_at(problem, parameters):
    """Each band's response to the free components and to the templates, by the plain mixing matrix."""
    sky = problem.sky
    laws = with_parameters(sky.components, parameters)
    matrix = Instrument(sky.bands).mixing_matrix({name: laws[name] for name in sky.order})
    free, templates = np.split(matrix, [len(sky.free)], axis=1)
    factors = [template.factor for template in sky.templates.values()]
    return SimpleNamespace(response=free, template_response=templates * factors)


def launch(ranks, *arguments, program=("-m", "dustsep"), **options):
    command = [*LAUNCHER, "-n", str(ranks), sys.executable, *program, *arguments]
    # An MPI that started in this process has set variables that only `os.environ` lacks.
    return subprocess.run(
        command, env=os.environ, capture_output=True, text=True, timeout=300, **options
    )


def assert_same_bits(first, second):
    assert first.groups == second.groups
    for path in first.groups:
        ours, theirs = first[path].variables, second[path].variables
        assert ours.keys() == theirs.keys()
        for name, variable in ours.items():
            np.testing.assert_array_equal(variable, theirs[name], err_msg=f"{path}/{name}")


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_table(path, columns, *, width=1, primary=None, **cards):
    """A FITS table of {name: (values, unit)}, NESTED and Galactic unless `cards` say otherwise."""
    formats = {"f4": "E", "f8": "D", "u1": "B", "i4": "J", "i8": "K"}
    table = fits.BinTableHDU.from_columns(
        [
            fits.Column(
                name,
                f"{width}{formats[values.dtype.str[1:]]}",
                unit,
                array=values.reshape(-1, width),
            )
            for name, (values, unit) in columns.items()
        ]
    )
    nside = int(np.sqrt(len(next(iter(columns.values()))[0]) / 12))
    cards = {"PIXTYPE": "HEALPIX", "ORDERING": "NESTED", "COORDSYS": "G", "NSIDE": nside} | cards
    table.header.update({key: value for key, value in cards.items() if value is not None})
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary or {})), table]).writeto(
        path, overwrite=True
    )
    return Path(path).name


def random_alm(lmax, seed=0, slope=-2.5):
    """Coefficients of a field with an rms near 1."""
    ell = healpy.Alm.getlm(lmax)[0]
    alm = (
        np.random.default_rng(seed).normal(size=2 * len(ell)).view(complex)
        * (ell + 3.0) ** (slope / 2)
        * 2
    )
    alm[: lmax + 1] = alm[: lmax + 1].real
    return alm


def nested_map(alm, nside, fwhm_arcmin=0.0):
    beam = healpy.gauss_beam(np.radians(fwhm_arcmin / 60), healpy.Alm.getlmax(len(alm)))
    return healpy.reorder(healpy.alm2map(healpy.almxfl(alm, beam), nside), r2n=True)


def coarser(values, nside):
    return values.reshape(12 * nside**2, -1).mean(axis=1)


def band(file, rms=0.01, ghz=857, **keys):
    """A band's entry in a dataset."""
    return {"frequency_ghz": ghz, "map": file, "noise": {"rms": rms}} | keys
