"""Make every check that is possible before the long work of preparing a dataset."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Law, Line
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.populations.settings import SkyMixture
from dustsep.results.run_folder import check_same_config
from dustsep.results.store import stored_attributes
from dustsep.settings import MAX_NSIDE, Array
from dustsep.simulate.settings import Simulation
from dustsep.sky import plausibility
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import check_mask_files, unmasked_share
from dustsep.sky.prepared import CMB_MAP, calibrated, open_prepared
from dustsep.sky.resampling import reader_of
from dustsep.sky.settings import Cut, FileDataset, Source
from dustsep.workflows.budget import Budget
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.config import Components, RunConfig
from dustsep.workflows.costs import Job
from dustsep.workflows.inputs import cache_path, files_of, resolved, source_of
from dustsep.workflows.populations.targets import targets_of
from dustsep.workflows.problems import Problems

ModelCheck = Callable[[Sequence[Band], Mapping[str, MapInfo]], None]

_LINE_KELVIN = 1e-5  # what a band of the usual width reads for a line of 1 K km/s
_QUICK_MASK_NSIDE = 1024  # task=check reads finer masks whole only if it prepares the dataset


@dataclass
class Survey:
    """A survey holds what headers and small samples tell of a run's inputs.

    `found` describes each band and map by its key, as `bands.<name>` or `maps.<name>`, and `nsides`
    has their files' nsides where those are known. `samples` has some values of each map that may be
    a template, by its name. `sky_share` is the most of the sky that the data and the mask leave.
    """

    found: dict[str, Band | MapInfo]
    nsides: dict[str, int] = field(default_factory=dict)
    samples: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sky_share: float = 1.0


def _missing_files(
    config: RunConfig, dataset: FileDataset | Simulation, problems: Problems
) -> list[str]:
    """Note each missing input file as a problem, and return the config keys that name them."""
    files: dict[str, Path] = config.mask_files()
    with problems.noting():
        files = files_of(dataset) | files
    missing = {key: path for key, path in files.items() if not path.is_file()}
    parts = (
        [*dataset.parts().values(), dataset.galactic_masks]
        if isinstance(dataset, FileDataset)
        else []
    )
    public = {
        resolve_path(str(part.file), getattr(dataset, "root", None))
        for part in parts
        if part and part.url
    }
    for path in (paths := dict.fromkeys(missing.values())):
        key = next(key for key in missing if missing[key] == path)
        others = f" So are {len(paths) - 1} more; task=check lists them." * (
            len(paths) > 1 and not problems.gathers
        )
        hint = " Relative names start from dataset.root." * (
            key.startswith("dataset") and "foregrounds" not in key
        )
        hint = " task=fetch gets it." if path in public else hint
        with problems.noting():
            raise UserError(f"{key}: the file {path} is missing.{hint}{others}")
    return list(missing)


def _survey_cache(dataset: FileDataset | Simulation, path: Path) -> Survey:
    prepared = open_prepared(path, dataset.bands)
    group, bands = prepared.main, (prepared.low or prepared.main).bands
    survey = Survey({f"bands.{band.name}": band for band in bands}, notes=list(prepared.notes))
    for name, info in group.map_info.items():
        survey.found[f"maps.{name}"] = info
        if (
            isinstance(dataset, FileDataset)
            and name in dataset.maps
            and not dataset.maps[name].trust_unit
        ):
            survey.samples[name] = plausibility.sampled(reader_of(group.map(name)), group.nside)
    weights = group.planes[:, :: len(group.blocks) // 512 + 1, :, 1]
    survey.sky_share = float((weights > 0).mean(axis=(1, 3)).max())
    return survey


def _survey_headers(
    dataset: FileDataset | Simulation, missing: list[str], problems: Problems
) -> Survey:
    if isinstance(dataset, FileDataset):
        from dustsep.workflows.file_checks import DatasetChecks  # astropy is slow to import

        checks = DatasetChecks(dataset, missing, problems)
        found = checks.examine()
        return Survey(found, checks.nsides, checks.samples, checks.notes, checks.sky_share)
    source, survey = source_of(dataset), Survey({})
    for key in source.keys:
        with problems.noting(), concerning(f"dataset.{key}"):
            survey.found[key] = about = source.about(key)
            if isinstance(about, Band):
                plausibility.judge_frequency(about.frequency_ghz)
    return survey


def _geometric_share(cut: Cut) -> float:
    """Return the most of the sky that a cut can keep, without reading its file."""
    west, east = cut.ra_deg or (0, 360)
    height = np.ptp(np.sin(np.radians(cut.dec_deg or (-90, 90)))) / 2
    box = height * ((east - west) % 360 or 360) / 360
    latitude = 1 - math.sin(math.radians(cut.min_latitude_deg or 0))
    return min(float(box), latitude, 1 if cut.file else cut.sky_fraction)


def _check_masks(
    config: RunConfig, source_masks: Sequence[Source], missing: list[str], problems: Problems
) -> float:
    """Note the problems of the mask's files and the dataset's `source_masks`.

    This returns the most of the sky that the region can have.
    """
    root, share = getattr(config.dataset, "root", None), _geometric_share(config.mask)
    sources = {f"dataset.source_masks.{n}": each for n, each in enumerate(source_masks)}
    nsides: dict[str, int] = {}
    for key, source in (config.mask.sources_by_key() | sources).items():
        if f"{key}.file" in missing:
            continue
        from dustsep.workflows.file_checks import examine_map  # astropy is slow to import

        file = examine_map(key, source, root if key in sources else None, problems, is_mask=True)
        if file is None:
            continue
        if key == "mask":
            kept = plausibility.sampled(file.read, file.nside) > 0.5
            share = min(share, kept.sum() / plausibility.sample_size(file.nside))
        nsides[key] = file.nside
        if key in sources and (file.nside <= _QUICK_MASK_NSIDE or not problems.gathers):
            with problems.noting(), concerning(key):
                unmasked_share([source], root, 1)
    finest = max(
        (nsides.get(key, math.inf) for key in config.mask.sources_by_key()), default=math.inf
    )
    if finest <= (_QUICK_MASK_NSIDE if problems.gathers else MAX_NSIDE):
        problems.passes(
            lambda: check_mask_files(config.mask, int(min(config.dataset.nside, finest)))
        )
    return share


def _judge_frequencies(config: RunConfig, problems: Problems) -> bool:
    """Note each frequency of a fitted or simulated law that is not in GHz, and return if all are."""
    before = len(problems)
    owners = {"model": config.model, "dataset.truth": getattr(config.dataset, "truth", None)}
    for prefix, owner in owners.items():
        for name, law in getattr(owner, "components", {}).items():
            for key in ("reference_ghz", "frequency_ghz", "nu_peak", "ghz"):
                if (ghz := getattr(law, key, None)) is not None:
                    with problems.noting(), concerning(f"{prefix}.components.{name}.{key}"):
                        plausibility.judge_frequency(np.max(ghz))
    return len(problems) == before


def _own_band(name: str, law: Law) -> Band:
    """Return a band at a law's own frequency, as a dataset's bands may hardly see its component."""
    if isinstance(law, Line):
        return Band(
            "at its frequency",
            law.frequency_ghz,
            parse_unit("K_RJ"),
            line_responses={name: _LINE_KELVIN},
        )
    return Band("at its reference_ghz", getattr(law, "reference_ghz", 100.0), parse_unit("K_RJ"))


def _judge_templates(
    model: Components, bands: list[Band], survey: Survey, problems: Problems
) -> None:
    for name, law in model.components.items():
        if law.template in survey.samples and law.template != CMB_MAP:
            info, seen_in = survey.found[f"maps.{law.template}"], [*bands, _own_band(name, law)]
            assert isinstance(info, MapInfo)
            with problems.noting(), concerning(f"dataset.maps.{law.template}"):
                factor = law.scale * info.template_factor(law.unit)
                column = factor * Instrument(seen_in).column(name, law)
                plausibility.judge_term(survey.samples[law.template], seen_in, column.tolist())


def _job(
    config: RunConfig,
    dataset: FileDataset | Simulation,
    survey: Survey,
    bands: list[Band],
    maps: dict[str, MapInfo],
) -> Job:
    model, plan, mixtures = config.model, None, []
    if config.task != "prepare" and isinstance(model, Components):
        plan = plan_of(config)
    if config.task != "prepare" and isinstance(model, SkyMixture):
        mixtures = [len(target.axes) for target in targets_of(model, bands, maps).values()]
    return Job(
        config,
        tuple(survey.nsides.get(f"bands.{band.name}", dataset.nside) for band in bands),
        tuple(survey.nsides.get(f"maps.{name}", dataset.nside) for name in maps),
        len(dataset.bands) - len(bands),
        survey.sky_share,
        tuple(mixtures),
        plan,
    )


def inspect(config: RunConfig, check_model: ModelCheck | None = None) -> tuple[Survey, Job]:
    """Check the run folder and the input files from headers and samples, and raise any `UserError`.

    `task=check` gets all the files' problems in one error. If there are none, `check_model` is
    called with the bands and maps, to check the model against them.
    """
    if config.folder and config.task in ("fit", "check"):
        check_same_config(config.folder, config.recorded)
    problems = Problems(gathers=config.task == "check")
    dataset = resolved(config)[0]
    missing = _missing_files(config, dataset, problems)
    are_laws_sound = _judge_frequencies(config, problems)
    is_native = isinstance(config.model, Components) and config.component_sampler.native
    # A native solve is sized by its files, and only their headers give their nsides.
    if not (problems or is_native) and (path := cache_path(dataset, config.cache_folder)).exists():
        survey, source_masks = _survey_cache(dataset, path), list[Source]()
    else:
        survey = _survey_headers(dataset, missing, problems)
        source_masks = list(getattr(config.dataset, "source_masks", ()))
    mask_share = _check_masks(config, source_masks, missing, problems)
    survey.sky_share = min(survey.sky_share, mask_share)
    subtracted = dataset.subtracted if isinstance(dataset, FileDataset) else set()
    bands = [
        calibrated(about, dataset.bands[about.name])
        for about in survey.found.values()
        if isinstance(about, Band) and not dataset.bands[about.name].nside
    ]
    maps = {
        name: about
        for key, about in survey.found.items()
        if isinstance(about, MapInfo) and (name := key.partition(".")[2]) not in subtracted
    }
    if check_model and not problems:
        problems.passes(lambda: check_model(bands, maps))
    if check_model and are_laws_sound and isinstance(config.model, Components):
        _judge_templates(config.model, bands, survey, problems)
    problems.raise_any()
    return survey, _job(config, dataset, survey, bands, maps)


def budget_of(job: Job) -> Budget:
    """Return what a job has still to do, given what the cache holds now."""
    return Budget.of(job, cache_path(resolved(job.config)[0], job.config.cache_folder))


def preview(config: RunConfig, check_model: ModelCheck | None = None) -> None:
    """Make the checks of `inspect`, and refuse a run that cannot fit in the memory or on the disk."""
    if (
        config.task == "check"
    ):  # which has inspected the run, and prints its costs before it refuses
        return
    job = inspect(config, check_model)[1]
    stored = config.task == "fit" and config.folder and stored_attributes(config.folder)
    if not (stored and stored["status"] == "complete"):
        budget_of(job).require_room()
