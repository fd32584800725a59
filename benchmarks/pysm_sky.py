"""PySM's sky as LiteBIRD sees it, and the CMB that a fit or the true indices take from it."""

import os
from pathlib import Path

import numpy as np

from dustsep.model.laws import Cmb
from dustsep.products.weights import linear_weights
from dustsep.results.memory import MemoryStore
from dustsep.sky.prepared import MAIN, PreparedDataset
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.components.separation import separate
from dustsep.workflows.components.setup import join


def sky(nside):
    data = Path(os.environ["DUSTSEP_TEST_DATA"])
    return [
        *("model=polarised", f"dataset.nside={nside}", "mask=file", "mask.column=GAL060"),
        f"dataset.foregrounds.file={data}/pysm/d1s1_64.fits",
        f"mask.file={data}/observed/GAL_PlanckMasks_64.fits",
    ]


def patches(layout):
    names = ("dust.fit.beta", "dust.fit.T", "sync.fit.beta")
    return [f"model.components.{name}.nside={n}" for name, n in zip(names, layout, strict=True)]


def fitted_cmb(config, context, group):
    setup = join(config, PreparedDataset(Path(), {MAIN: group}, {}, ()), plan_of(config), context)
    solver = separate(config, setup, MemoryStore(), None, context).solver
    pieces = [solver(slice(p, p + 1024)).maps for p in range(0, group.pixel_count, 1024)]
    return np.hstack([[each["cmb_q"], each["cmb_u"]] for each in pieces])


def cmb_with_true_indices(observation, group):
    ones, laws = np.ones(group.pixel_count), dict.fromkeys(("cmb", "dust", "sync"), Cmb())
    responses = [[ones * band.conversion("uK_CMB", band.unit) for band in group.bands]]
    responses += [
        list(map(each.response, group.bands)) for each in observation.foregrounds.values()
    ]
    weights = linear_weights(group, np.array(responses), laws, slice(0, len(ones)))[[0, 3]]
    data = [[group.band_map(b, plane=s)[0] for b in range(len(group.bands))] for s in (0, 1)]
    return np.einsum("rsbp,sbp->rp", weights, data)
