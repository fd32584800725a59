"""Skies for the angular spectra, made with healpy and written as a user's files."""

from dataclasses import dataclass

import healpy
import numpy as np
import yaml
from helpers import coarser, write_table

import dustsep
from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.sky import harmonics

GHZ = np.array([70, 100, 143, 217, 353])
RMS = np.array([0.5, 0.2, 0.2, 0.4, 1.5])  # µK_RJ in a pixel at nside 16
DUST = {"sed": "mbb", "T": 20, "beta": 1.6, "reference_ghz": 353}


def gaussian_sky(theory, nside, random, window=None):
    """NESTED I, Q and U with the C_ℓ of a dict, which may lack modes."""
    lmax = 3 * nside - 1
    ell, m = healpy.Alm.getlm(lmax)
    tt, ee, bb, te = (
        theory.get(mode, np.zeros(lmax + 1))[ell] for mode in ("TT", "EE", "BB", "TE")
    )
    t, e, b = random.normal(size=(3, 2 * len(ell))).view(complex)
    t, e, b = (np.where(m > 0, each / np.sqrt(2), each.real) for each in (t, e, b))
    shared = te / np.sqrt(np.where(tt > 0, tt, 1))
    alm = np.array([np.sqrt(tt) * t, shared * t + np.sqrt(ee - shared**2) * e, np.sqrt(bb) * b])
    alm *= 1 if window is None else window[ell]
    return healpy.reorder(healpy.alm2map(alm, nside), r2n=True)


def two_caps(nside):
    """About 60% of the sky, with a wavy edge."""
    x, y, z = healpy.pix2vec(nside, np.arange(12 * nside**2), nest=True)
    return np.abs(z + 0.1 * x * y) > 0.4 + 0.15 * x


def _responses():
    x, dust = GHZ * 0.0479924 / 2.7255, GHZ ** (DUST["beta"] + 1) / np.expm1(GHZ * 0.0479924 / 20)
    return np.array([x**2 * np.exp(x) / np.expm1(x) ** 2, dust / dust[-1]])


@dataclass(frozen=True)
class Sky:
    """The CMB and dust in five bands, whose noise is uneven and correlates Q with U."""

    stokes: str = "QU"
    nside: int = 16
    native: int = 16  # of the files
    beams: tuple[float, ...] = (0, 0, 0, 0, 0)  # arcmin; preparation smooths all to the widest
    signal: float = 1.0
    has_splits: bool = False
    stated_rms: float = 1.0  # over the true one
    frame: str = "G"

    def _window(self, nside, fwhm_arcmin):
        lmax = 3 * nside - 1
        return harmonics.gaussian_beam(fwhm_arcmin, lmax) * harmonics.pixel_window(nside, lmax)

    def truth(self, seed, fwhm_arcmin=0.0):
        """The two components' maps at the files' nside, over (component, plane, pixel)."""
        ell = np.arange(3 * self.native)
        red = (ell > 1) * (ell + 1.0) ** -2.4
        theories = cmb_spectra(ell[-1]), {"TT": 3e3 * red, "EE": 20 * red, "BB": 10 * red}
        random, window = np.random.default_rng([seed, 0]), self._window(self.native, fwhm_arcmin)
        maps = np.array([gaussian_sky(each, self.native, random, window) for each in theories])
        return self.signal * maps[:, ["IQU".index(plane) for plane in self.stokes]]

    def write(self, folder, seed):
        x, _, z = healpy.pix2vec(self.native, np.arange(12 * self.native**2), nest=True)
        random, bands = np.random.default_rng([seed, 1]), {}
        for index, (ghz, beam) in enumerate(zip(GHZ.tolist(), self.beams, strict=True)):
            rms = RMS[index] * self.native / 16 * (1 + 0.5 * np.sin(2 * x + z + index))
            sky = np.tensordot(_responses()[:, index], self.truth(seed, beam), 1)
            rho = 0.5 * x * (1 - z**2) * (not any(self.beams))
            halves = random.normal(size=(2, *sky.shape))
            if "Q" in self.stokes:
                halves[:, -1] = rho * halves[:, -2] + np.sqrt(1 - rho**2) * halves[:, -1]
            halves = sky + np.sqrt(2) * rms * halves
            variance = (self.stated_rms * rms) ** 2
            noise = {f"{2 * plane}_COV": (variance, "uK_RJ^2") for plane in self.stokes}
            noise |= {"QU_COV": (rho * variance, "uK_RJ^2")} if "Q" in self.stokes else {}
            files = []
            for name, maps in zip("mab", [halves.mean(axis=0), *halves], strict=True):
                columns = {
                    f"{p}_STOKES": (m, "uK_RJ") for p, m in zip(self.stokes, maps, strict=True)
                }
                path, cards = (
                    folder / f"{ghz}{name}.fits",
                    {"POLCCONV": "COSMO", "COORDSYS": self.frame},
                )
                files.append({"file": write_table(path, columns | noise, **cards)})
            named = {"column": "II_COV"} if self.stokes == "I" else {}
            bands[f"b{ghz}"] = {
                "frequency_ghz": ghz,
                "map": files[0] | {"trust_unit": True},
                "noise": files[0] | named | {"kind": "variance"},
                "monopole": 0,
                "fwhm_arcmin": beam or None,
                "splits": files[1:] * self.has_splits,
            }
        write_table(folder / "mask.fits", {"MASK": (two_caps(self.nside).astype("u1"), None)})
        return {"root": str(folder), "nside": self.nside, "stokes": self.stokes, "bands": bands}

    def run(self, folder, seed, *overrides):
        """The result of a fit of this sky, which fits the dust's β if there is any dust."""
        dust = DUST | ({"fit": {"beta": {}}} if self.signal else {})
        model = {"kind": "components", "components": {"cmb": {"sed": "cmb"}, "dust": dust}}
        model["products"] = {"single_dust": [], "varying_rivals": False, "systematics": None}
        folder.mkdir(exist_ok=True)
        for group, values in (("dataset", self.write(folder, seed)), ("model", model)):
            (folder / group).mkdir()
            (folder / group / "mine.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
        usual = [
            "dataset=mine",
            "model=mine",
            "grid=single",
            "mask=file",
            "report=false",
            "threads=1",
        ]
        places = [f"mask.file={folder}/mask.fits", f"output={folder}/run", f"cache_dir={folder}"]
        overrides = [*usual, *places, f"seed={seed}", "sampler.draws=20", *overrides]
        return dustsep.run(overrides, config_dir=folder, quiet=True)

    def estimator(self):
        window = self._window(self.nside, max(self.beams))
        return SpectrumEstimator(two_caps(self.nside), self.stokes, window)

    def true_spectra(self, estimator, seed):
        """What the noiseless maps give, over (component, mode, bin)."""
        maps = self.truth(seed, max(self.beams))
        maps = np.array([[coarser(plane, self.nside) for plane in own] for own in maps])
        return estimator.spectra(estimator.transform(maps))
