"""Use the libraries that the small jobs of `.ci/lowest` leave out. It writes in the current folder."""

import importlib
import pkgutil

import numpy as np
import zodipy
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table
from astropy.time import Time
from astropy.utils import iers

import dustsep
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.file_settings import BandpassFile

for module in pkgutil.walk_packages(dustsep.__path__, "dustsep."):
    if module.name != "dustsep.__main__":
        importlib.import_module(module.name)

ghz = np.linspace(300, 400, 21)
table = Table({"weight": np.ones(21), "wavelength": (ghz * units.GHz).to("um", units.spectral())})
for name, form in {
    "band.fits.gz": "fits",
    "band.ecsv": "ascii.ecsv",
    "band.tbl": "ascii.ipac",
    "band.xml": "votable",
    "band.h5": "hdf5",
}.items():
    table.write(
        name, format=form, **({"path": "band", "serialize_meta": True} if form == "hdf5" else {})
    )
    np.testing.assert_allclose(read_bandpass(BandpassFile(file=name), 353).ghz, ghz)

iers.conf.auto_download = False
pole = SkyCoord([0], [90], unit="deg", frame="barycentricmeanecliptic", obstime=Time("2010-01-01"))
assert 0.1 < zodipy.Model(100 * units.um).evaluate(pole).to_value("MJy/sr").item() < 10
