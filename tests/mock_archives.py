"""Small files with the names, columns, units and orderings of the public archives' own."""

import healpy
import numpy as np
from astropy.io import fits
from helpers import coarser, configured, nested_map, random_alm, write_table

from dustsep import Band
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust
from dustsep.physics.emission import solar_dipole
from dustsep.physics.units import parse_unit
from dustsep.simulate.observation import horn_bandpass
from dustsep.simulate.skies import observation_of
from dustsep.sky import harmonics, sphere, zodiacal
from dustsep.sky.settings import Survey

NSIDE = 32
COUNT = 12 * NSIDE**2
FREQUENCIES = (100, 143, 217, 353, 545, 857)
FIRAS_GHZ = 612.18729 + 13.604162 * np.arange(182)
ISSA_GAP = np.arange(COUNT) // 64 == 100
DETECTOR_PAIRS = {100: "1234", 143: "1234", 217: "5678", 353: "3456"}


def observation(*overrides):
    return observation_of(configured(f"dataset.nside={NSIDE}", *overrides)[0].dataset)


def table(folder, name, columns, **cards):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    single = {
        key: (values.astype(np.float32) if values.dtype.kind == "f" else values, unit)
        for key, (values, unit) in columns.items()
    }
    write_table(folder / name, single, **cards)


def zodiacal_light(ghz, survey, fwhm_arcmin, nside):
    """In MJy/sr. tests/sky/test_zodiacal.py checks the model against outside numbers."""
    beam = harmonics.gaussian_beam(fwhm_arcmin, zodiacal.LMAX)
    return zodiacal.mission_average(Band("b", ghz), survey, beam, nside)


def ring(values):
    return healpy.reorder(values, n2r=True)


def write_rimo(path, bandpasses):
    hdus = [fits.PrimaryHDU()]
    for name, bandpass in bandpasses.items():
        axis = fits.Column("WAVENUMBER", "D", "cm-1", array=np.append(0, bandpass.ghz / 29.9792458))
        passed = fits.Column("TRANSMISSION", "D", array=np.append(0, bandpass.transmission))
        hdus.append(fits.BinTableHDU.from_columns([axis, passed], name=f"BANDPASS_{name}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    fits.HDUList(hdus).writeto(path)


def write_shared(folder, sky):
    height = np.abs(sphere.latitude_deg(NSIDE))
    masks = {
        f"GAL0{part}": ((height >= np.quantile(height, 1 - part / 100)).astype(np.uint8), None)
        for part in (20, 40, 60)
    }
    table(
        folder,
        "irsa/release_2/ancillary-data/masks/HFI_Mask_GalPlane-apo0_2048_R2.00.fits",
        masks,
        COORDSYS="GALACTIC",
    )
    columns = {"HPXINDEX": (np.arange(COUNT), None), "NHI": (1e20 * ring(sky["hi"]), "cm^(-2)")}
    table(folder, "lambda/foregrounds/HI4PI/NHI_HPX.fits", columns, ORDERING="RING", COORDSYS=None)
    columns = {"TEMPERATURE": (sky["hi"] * 0, None), "UNKNOWN1": (sky["halpha"] / -3, None)}
    table(folder, "lambda/foregrounds/wham/lambda_WHAM_1_256.fits", columns, COORDSYS=None)
    edges, extinction = np.array([68.8, 100, 300, 1250], np.float32), sky["near"] / 600
    cube = fits.ImageHDU(
        np.outer([0.2, 0.3, 0.4] / np.diff(edges), extinction).astype(np.float32), name="MEAN"
    )
    cube.header.update(NSIDE=NSIDE, ORDERING="NEST")
    bounds = fits.Column("radial pixel boundaries", "E", array=edges)
    inner = fits.ImageHDU(0.1 * extinction, name="MEAN OF INTEGRATED INNER 68.8 PC")
    (folder / "zenodo").mkdir()
    hdus = [
        fits.PrimaryHDU(),
        cube,
        fits.BinTableHDU.from_columns([bounds], name="RADIAL PIXEL BOUNDARIES"),
        inner,
    ]
    fits.HDUList(hdus).writeto(folder / "zenodo/mean_and_std_healpix.fits")


def write_pr3(folder):
    sky, maps, bandpasses = observation("model=mixture"), "irsa/release_3/all-sky-maps/maps", {}
    write_shared(folder, sky.sky)
    for ghz in FREQUENCIES:
        layer = sky.layer(f"bands.hfi{ghz}")
        unit, squared = ("Kcmb", "Kcmb^2") if ghz < 500 else ("MJy/sr", "(Mjy/sr)^2")
        others = dict.fromkeys(("Q_STOKES", "U_STOKES") * (ghz < 500), (0 * layer.values, unit))
        columns = {
            "I_STOKES": (layer.values, unit),
            **others,
            "HITS": (np.ones(COUNT, np.int32), None),
        }
        table(
            folder,
            f"{maps}/HFI_SkyMap_{ghz}_2048_R3.01_full.fits",
            columns | {"II_COV": (layer.variance, squared)},
        )
        bandpasses[f"F{ghz}"] = layer.about.bandpass
    write_rimo(folder / "irsa/release_3/ancillary-data/HFI_RIMO_R3.00.fits", bandpasses)
    cmb = (1e-6 * sky.sky["cmb"], "K_CMB")
    table(
        folder,
        f"{maps}/component-maps/cmb/COM_CMB_IQU-smica_2048_R3.00_full.fits",
        {"I_STOKES": cmb, "I_STOKES_INP": cmb},
    )
    sources = {
        f"F{ghz}": ((np.arange(COUNT) % 997 != ghz).astype(np.uint8), None) for ghz in FREQUENCIES
    }
    name = "irsa/release_2/ancillary-data/masks/HFI_Mask_PointSrc_2048_R2.00.fits"
    table(folder, name, sources, EXTNAME="SRC-INT")
    with fits.open(folder / name, mode="append") as hdus:
        polarised = fits.BinTableHDU(hdus[1].data.copy(), hdus[1].header.copy(), name="SRC-POL")
        polarised.data["F100"][:] = 0  # so that reading the wrong table shows
        hdus.append(polarised)
    issa = np.where(ISSA_GAP, -32768, sky.layer("bands.iras100").values)
    table(
        folder,
        "lambda/foregrounds/iras_issa/ISSA_B4H0_healpix_ns1024.fits",
        {"TEMPERATURE": (issa, "MJy/sr"), "N_OBS": (1.0 * ~ISSA_GAP, None)},
        COORDSYS=None,
    )
    table(
        folder,
        "pla/COM_CompMap_Dust-DL07-AvMaps_2048_R2.00.fits",
        dict.fromkeys(("AV_DL", "AV_RQ"), (sky.sky["hi"] / 20, "mag")),
    )
    return sky


def write_polarised(folder):
    """Both releases' frequency maps of a dust with β = 1.6. Returns Q and U at 353 GHz, in K_CMB."""
    random, maps = np.random.default_rng(0), "irsa/release_3/all-sky-maps/maps"
    shapes = [nested_map(random_alm(16, seed), NSIDE) for seed in range(3)]
    dust = [[300], [20], [20]] * np.array(shapes)
    edges = {ghz: (0.87 * ghz, 1.13 * ghz) for ghz in (30, 44, 70, *FREQUENCIES)}
    bandpasses = {ghz: horn_bandpass(str(ghz), *each) for ghz, each in edges.items()}
    for ghz in (30, 44, 70, 100, 143, 217, 353):
        band = Band("b", ghz, parse_unit("K_CMB"), bandpasses[ghz])
        sky = Instrument([band]).column("dust", Dust(T=20, beta=1.6, reference_ghz=353)) * dust
        values = sky + 1e-6 * random.normal(size=sky.shape)
        columns = {
            f"{plane}_STOKES": (row, "Kcmb") for plane, row in zip("IQU", values, strict=True)
        }
        columns["HITS"] = (np.ones(COUNT, np.int32), None)
        for a, b in ("II", "IQ", "IU", "QQ", "QU", "UU"):
            columns[f"{a}{b}_COV"] = (np.full(COUNT, 1e-12 if a == b else 1e-14), "Kcmb^2")
        if ghz < 100:
            third = fourth = f"LFI_SkyMap_0{ghz}-BPassCorrected_1024"
            third += "_R3.00"
        else:
            third = f"HFI_SkyMap_{ghz}{'-psb' * (ghz == 353)}_2048_R3.01"
            fourth = f"HFI_SkyMap_{ghz}-BPassCorrected_2048"
        for name in (f"{maps}/{third}_full.fits", f"pla/{fourth}_R4.00_full.fits"):
            table(folder, name, columns, POLCCONV="COSMO")
    ancillary = folder / "irsa/release_3/ancillary-data"
    for path in (ancillary / "HFI_RIMO_R3.00.fits", folder / "pla_documents/HFI_RIMO_R4.00.fits"):
        path.unlink(missing_ok=True)
        write_rimo(path, {f"F{ghz}": bandpasses[ghz] for ghz in FREQUENCIES})
    hdus = [fits.PrimaryHDU()]
    for ghz in (30, 44, 70):  # whose "wavenumbers" are in GHz
        axis = fits.Column("WAVENUMBER", "D", array=bandpasses[ghz].ghz)
        passed = fits.Column(
            "TRANSMISSION", "D", array=bandpasses[ghz].transmission * axis.array**2
        )
        hdus.append(fits.BinTableHDU.from_columns([axis, passed], name=f"BANDPASS_0{ghz}"))
    fits.HDUList(hdus).writeto(ancillary / "LFI_RIMO_R3.31.fits")
    cmb = random.normal(size=(3, COUNT)) * [[7e-5], [1e-6], [1e-6]]
    columns = {
        f"{plane}_STOKES{end}": (row * bool(end), "K_CMB")
        for end in ("", "_INP")
        for plane, row in zip("IQU", cmb, strict=True)
    }
    table(folder, f"{maps}/component-maps/cmb/COM_CMB_IQU-smica_2048_R3.00_full.fits", columns)
    return sky[1:]


def write_firas(folder, sky):
    laws = sky.settings.truth.components
    matrix = Instrument([Band("b", ghz) for ghz in FIRAS_GHZ]).mixing_matrix(laws)
    smoothed = np.array([coarser(harmonics.smooth(sky.sky[name], 420), 16) for name in laws])
    per_microkelvin = Instrument([Band("b", ghz) for ghz in FIRAS_GHZ]).mixing_matrix(
        {"cmb": Cmb()}
    )
    spectra = matrix @ smoothed + per_microkelvin * 1e6 * solar_dipole(sphere.directions(16))
    spectra += (1.4745e-3 * FIRAS_GHZ**3 / np.expm1(FIRAS_GHZ / 56.790))[:, None]
    cobe = Survey(elongation_deg=94, dates=("1989-11-24", "1990-09-21"))
    for ghz in (857.06, 1251.58, 1809.35, 2081.44, 2135.85, 2802.46):
        spectra[np.abs(FIRAS_GHZ - ghz).argmin()] += zodiacal_light(ghz, cobe, 420, 16)
    spectra[95] += coarser(sky.sky["cii"], 16)
    weight, sigmas = np.random.default_rng(0).uniform(1, 4, 3072), np.linspace(0.5, 3, 182)
    spectra = np.random.default_rng(1).normal(spectra.T, sigmas / np.sqrt(weight)[:, None])
    spectra[::50] = weight[::50] = 0
    primary = fits.PrimaryHDU(
        header=fits.Header(
            {"ORDERING": "NESTED", "NU_ZERO": 612.18729, "DELTA_NU": 13.604162, "NUM_FREQ": 170}
        )
    )
    for name, columns in {
        "destriped_spectra/firas_hpx_destriped_sky_spectra_high_v2.fits": [
            fits.Column("PIXEL", "J", array=np.arange(3072)),
            fits.Column("SPECTRUM", "182E", "MJy/sr", array=spectra),
            fits.Column("WEIGHT", "E", array=weight),
        ],
        "c_vector/firas_hpx_c_vector_high_v2.fits": [
            fits.Column("C_VECTOR", "182E", array=sigmas[None])
        ],
    }.items():
        (path := folder / "lambda/cobe/hpx_firas" / name).parent.mkdir(parents=True)
        fits.HDUList([primary, fits.BinTableHDU.from_columns(columns)]).writeto(path)


def write_pr4(folder, brought, rms_divisors, gains):
    """The public files go to `folder`, and those that users bring to `brought`."""
    sky = observation(*(f"dataset.bands.{name}.true_gain={gain}" for name, gain in gains.items()))
    write_shared(folder, sky.sky)
    write_firas(folder, sky)
    directions, bandpasses = sphere.directions(NSIDE), {}
    cib, zodi = 0.02 * np.sin(20 * directions[:, 0]), 0.01 * np.exp(-8 * directions[:, 1] ** 2)
    for ghz in (353, 545, 857):
        table(
            folder,
            f"pla/COM_CompMap_CIB-GNILC-F{ghz}_2048_R2.00.fits",
            {"CIB": (cib, "MJy/sr"), "OTHER": (0 * cib, None)},
        )
    planck = Survey(elongation_deg=95, observer="l2")
    zodis = {ghz: zodiacal_light(ghz, planck, 10, NSIDE) for ghz in FREQUENCIES[:-1]} | {857: zodi}
    table(brought, "zodi_857.fits", {"ZODI": (zodi, "MJy/sr")})
    table(brought, "freefree_100GHz.fits", {"FF": (sky.sky["freefree"], "uK_RJ")})
    for name, divisor in rms_divisors.items():
        layer, horn = sky.layer(f"bands.{name}"), name[3:].replace("_", "-")
        band, ghz = layer.about, int(horn[:3])
        scale, nside = band.conversion(band.unit, "uK_CMB"), 2048 if ghz < 200 else 4096
        extra = (cib * (ghz > 300) + zodis[ghz]) * band.conversion(
            "MJy/sr", "uK_CMB"
        ) + 1e6 * solar_dipole(directions)
        for kind, values in (
            ("bmap", scale * layer.values + extra),
            ("rms", scale * divisor * np.sqrt(layer.variance)),
        ):
            table(
                brought,
                f"npipe6v20_{horn}_{kind}_n{nside}_uK.fits",
                {"TEMPERATURE": (ring(values), "unknown")},
                ORDERING="RING",
                COORDSYS=None,
            )
        bandpasses |= {
            horn + end: band.bandpass
            for end in ("AB" if horn[-1] in DETECTOR_PAIRS.get(ghz, "") else [""])
        }
    write_rimo(folder / "pla_documents/HFI_RIMO_R4.00.fits", bandpasses)
    return sky
