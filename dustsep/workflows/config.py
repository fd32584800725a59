"""A whole run's settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from dustsep.inference.grid import Grid
from dustsep.inference.settings import Cg, ComponentSampler, GibbsPlain, Joint, Moments, Physicality
from dustsep.model.laws import QUADRUPOLE, Cmb, Dust, varying_fits
from dustsep.model.registry import Component, UserLaw, with_parent
from dustsep.populations.settings import Mixture, Multiband
from dustsep.products.settings import Products
from dustsep.results.layout import RESERVED_NAMES
from dustsep.results.run_folder import Recorded
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.settings import Count, Name, NonNegative, Positive, Settings
from dustsep.simulate.polarised_settings import PolarisedSimulation
from dustsep.simulate.settings import GalaxySimulation, LineSimulation, PopulationSimulation
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.settings import FileDataset, Mask

MAX_DRAWS = 10_000_000  # in all of a sampler's chains


def cache_folder(name: str | None) -> Path:
    """The folder that `cache_dir` names, or else the user's own cache."""
    return Path(name or platformdirs.user_cache_dir("dustsep")).expanduser().absolute()


def _by_kind(default: str) -> Discriminator:
    """Chooses among settings by their `kind`. The brackets keep a tag from passing for a key."""

    def tag(value: Any) -> str:
        kind = value.get("kind", default) if isinstance(value, dict) else getattr(value, "kind", "")
        return f"<{kind}>"

    return Discriminator(tag)


def _check_names(components: dict[str, Any]) -> dict[str, Any]:
    for name in components:
        if name in {*RESERVED_NAMES, QUADRUPOLE} or name.endswith("_rms"):
            raise ValueError(f"the result uses the name {name}; call the component something else")
    for name, key in varying_fits(components):
        if f"{name}_{key}" in components:
            raise ValueError(
                f"{name}_{key} is the map of {name}'s {key}; call the component something else"
            )
    return components


def _with_parents(components: Any) -> Any:
    """Give each moment the law of the component that it names."""
    if not isinstance(components, dict):
        return components
    return {name: with_parent(entry, components) for name, entry in components.items()}


Laws = Annotated[
    dict[Name, Component],
    Field(min_length=1),
    AfterValidator(_check_names),
    BeforeValidator(_with_parents),
]


class Components(Settings):
    """The part of a model that describes sky components."""

    components: Laws
    physical: Physicality = Physicality()
    products: Products = Products()


class ComponentModel(Components):
    """A fit of sky components alone."""

    kind: Literal["components"] = "components"


class MixtureModel(Mixture):
    """A mixture of lines in pairs of maps."""

    kind: Literal["mixture"] = "mixture"
    subtract_cmb: bool = True


class MultibandModel(Multiband):
    """One mixture over all bands at once."""

    kind: Literal["multiband"] = "multiband"
    subtract_cmb: bool = True


class HotColdMixture(Components, Mixture):
    """The mixture, on bands that a component fit has cleaned."""

    kind: Literal["hotcold_mixture"] = "hotcold_mixture"
    hot_component: Name = "hot"

    @model_validator(mode="after")
    def _has_hot_dust(self) -> Self:
        if not isinstance(self.components.get(self.hot_component), Dust):
            raise ValueError(
                f"hot_component is {self.hot_component}, which is not a dust component"
            )
        return self


Dataset = Annotated[
    Annotated[FileDataset, Tag("<files>")]
    | Annotated[GalaxySimulation, Tag("<sim>")]
    | Annotated[PopulationSimulation, Tag("<sim_populations>")]
    | Annotated[PolarisedSimulation, Tag("<sim_polarised>")]
    | Annotated[LineSimulation, Tag("<sim_lines>")],
    _by_kind("files"),
]
Model = Annotated[
    Annotated[ComponentModel, Tag("<components>")]
    | Annotated[MixtureModel, Tag("<mixture>")]
    | Annotated[MultibandModel, Tag("<multiband>")]
    | Annotated[HotColdMixture, Tag("<hotcold_mixture>")],
    _by_kind("components"),
]
Sampler = Annotated[
    Annotated[ComponentSampler, Tag("<gibbs>")]
    | Annotated[GibbsPlain, Tag("<gibbs_plain>")]
    | Annotated[Moments, Tag("<moments>")]
    | Annotated[Joint, Tag("<joint>")]
    | Annotated[Cg, Tag("<cg>")]
    | Annotated[Hmc, Tag("<hmc>")]
    | Annotated[Dynesty, Tag("<dynesty>")],
    _by_kind("gibbs"),
]


class Analysis(Settings):
    """What is fitted and how, whatever the maps are and wherever the result goes."""

    seed: int
    mask: Mask
    model: Model
    sampler: Sampler
    population_sampler: Sampler | None = None
    grid: Grid

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        has_components = isinstance(self.model, Components)
        has_both = isinstance(self.model, HotColdMixture)
        if isinstance(self.sampler, Hmc | Dynesty) == has_components:
            suitable = (
                "gibbs, gibbs_plain, moments, joint or cg" if has_components else "hmc or dynesty"
            )
            raise ValueError(
                f"this model cannot use sampler={self.sampler.kind}. Choose {suitable}"
            )
        if isinstance(self.model, MultibandModel) and not isinstance(self.sampler, Hmc):
            raise ValueError(
                "model=multiband needs sampler=hmc: nested sampling cannot cover so many parameters"
            )
        if has_both and not isinstance(self.population_sampler, Hmc | Dynesty):
            raise ValueError("this model needs sampler@population_sampler=hmc or dynesty")
        if self.population_sampler and not has_both:
            raise ValueError(
                "only model=hotcold_mixture has a population_sampler. Choose with sampler="
            )
        if not has_components and (self.grid != Grid() or self.mask.is_split):
            raise ValueError(
                "a mixture scans no grid and has one mask. For both, use model=hotcold_mixture"
            )
        if isinstance(self.sampler, ComponentSampler) and self.mask.is_split:
            for key, choice in (("scan", "compressed"), ("posterior", "joint")):
                if getattr(self.sampler, key) == choice:
                    raise ValueError(
                        f"sampler.{key}={choice} needs one mask, as several define no posterior. "
                        "Try mask=sky99"
                    )
        return self

    @model_validator(mode="after")
    def _keeps_known_scans(self) -> Self:
        """Check the names that `grid=refine` would otherwise meet only after its search."""
        if self.grid.refine and isinstance(self.model, Components):
            known = [*self.grid.refine.dense.scans(self.model.components), *self.grid.scans]
            for name in sorted({*(self.grid.keep.scans or ())} - {*known}):
                raise ValueError(
                    f"grid.keep.scans: there is no scan {name}. Choose from {', '.join(known)}"
                )
        return self

    @model_validator(mode="after")
    def _limits_draws(self) -> Self:
        for key in ("sampler", "population_sampler"):
            if isinstance(sampler := getattr(self, key), ComponentSampler | Hmc):
                for name in ("draws", "warmup"):
                    if (count := sampler.chains * getattr(sampler, name)) > MAX_DRAWS:
                        raise ValueError(
                            f"{key}.chains × {key}.{name} is {count:,}, and the limit is "
                            f"{MAX_DRAWS:,}. Lower one of them"
                        )
        return self

    @property
    def component_sampler(self) -> ComponentSampler:
        """The sampler of a model that has components."""
        assert isinstance(self.sampler, ComponentSampler)
        return self.sampler

    @property
    def component_model(self) -> Components:
        """The model, where it has components."""
        assert isinstance(self.model, Components)
        return self.model

    @property
    def mixture_sampler(self) -> Hmc | Dynesty:
        """The sampler of a model that has a mixture."""
        sampler = self.population_sampler or self.sampler
        assert isinstance(sampler, Hmc | Dynesty)
        return sampler


class Realisations(Settings):
    """How many more skies are fitted, each with a CMB and noise of its own.

    With `highest_ghz` they are also fitted with only the bands up to each of those frequencies: by
    the run's own model, which is then labelled `own_name`, and by each of the other `models`.
    """

    count: Annotated[int, Field(ge=2, le=100_000)]
    r: tuple[NonNegative, ...] = ()  # the true values; by default, the dataset's
    highest_ghz: tuple[Positive, ...] = ()
    own_name: Name = "own"
    models: dict[Name, Laws] = {}

    @model_validator(mode="after")
    def _can_be_labelled(self) -> Self:
        if self.models and not self.highest_ghz:
            raise ValueError("`models` are compared at each of `highest_ghz`, so give at least one")
        for values in (self.r, self.highest_ghz, (self.own_name, *self.models)):
            if len(set(values)) < len(values):
                raise ValueError(f"a value is there twice in {', '.join(map(str, values))}")
        return self


class RunConfig(Analysis):
    """An analysis, with its dataset, its task and its folders."""

    task: Literal[
        "fit", "check", "prepare", "simulate", "fetch", "report", "export", "predict", "apply"
    ]
    output: str | None
    threads: Annotated[Count, Field(le=4096)] | None
    report: bool
    cache_dir: str | None
    dataset: Dataset
    realisations: Realisations | None = None

    @model_validator(mode="before")
    @classmethod
    def _simulates_beams_for_cg(cls, values: Any) -> Any:
        match values:
            case {"sampler": {**sampler}, "dataset": {"kind": kind} as dataset} if kind != "files":
                if sampler.get("native", sampler.get("kind") == "cg"):
                    return values | {"dataset": {"real_beams": True} | dataset}
        return values

    @model_validator(mode="after")
    def _suits_native_beams(self) -> Self:
        if not (isinstance(self.model, Components) and self.component_sampler.native):
            return self
        free = [name for name, law in self.model.components.items() if law.template is None]
        if not free or self.component_sampler.components.keys() - {*free}:
            raise ValueError(
                f"sampler=cg solves for the free components, which are: {', '.join(free) or 'none'}"
            )
        self.component_sampler.check_priors(
            self.dataset.stokes, {name: self.model.components[name].polarised for name in free}
        )
        if self.mask.is_split and self.component_sampler.calibrate:
            raise ValueError(
                "sampler=cg fits gains on one mask. Try mask=sky99, or sampler.calibrate=false"
            )
        if not isinstance(self.dataset, FileDataset):
            if not self.dataset.real_beams:
                raise ValueError("sampler=cg needs dataset.real_beams=true")
        elif bare := [
            name for name, b in self.dataset.bands.items() if b.fwhm_arcmin is None and not b.beam
        ]:
            raise ValueError(
                f"sampler=cg needs each band's `fwhm_arcmin` or `beam`, and {bare[0]} has neither"
            )
        return self

    @model_validator(mode="after")
    def _can_measure_r(self) -> Self:
        if not self.realisations:
            return self
        if not isinstance(self.dataset, PolarisedSimulation) or self.dataset.stokes == "I":
            raise ValueError("realisations need the Q and U of dataset=sim_polarised")
        model = self.model
        if not (
            isinstance(model, ComponentModel)
            and model.products.spectra
            and model.products.cosmology
        ):
            raise ValueError(
                "realisations need a model of components, with its spectra and cosmology"
            )
        for laws in (model.components, *self.realisations.models.values()):
            if not any(
                isinstance(law, Cmb) and law.polarised and not law.template for law in laws.values()
            ):
                raise ValueError("realisations need a polarised CMB that is free in each pixel")
        if self.mask.is_split:
            raise ValueError("realisations have one mask. Try mask=sky99")
        return self

    @model_validator(mode="after")
    def _cleans_intensity_alone(self) -> Self:
        model = self.model
        if isinstance(model, HotColdMixture) and (self.dataset.stokes, model.stokes) != ("I", "I"):
            raise ValueError(
                "model=hotcold_mixture is for intensity alone. Set dataset.stokes=I, or fit Q and U "
                "with model=mixture or model=multiband"
            )
        return self

    @model_validator(mode="after")
    def _uses_shifts(self) -> Self:
        for name, band in () if isinstance(self.model, Components) else self.dataset.bands.items():
            if band.shift not in ("auto", 0):
                raise ValueError(f"dataset.bands.{name}.shift needs a model with components")
        return self

    @property
    def recorded(self) -> Recorded:
        """The settings as the result stores and compares them."""
        return Recorded(
            self.model_dump(mode="json"), self.model_dump(mode="json", exclude_defaults=True)
        )

    def law_checksums(self) -> dict[str, str]:
        """A digest of each law that is a user's function, by the key that names it."""
        laws = self.model.components if isinstance(self.model, Components) else {}
        return {
            f"model.components.{name}.sed": law.checksum()
            for name, law in laws.items()
            if isinstance(law, UserLaw)
        }

    def mask_files(self) -> dict[str, Path]:
        """Every file of a mask or of regions, by the key that names it."""
        cut = self.model.high_pass if isinstance(self.model, Mixture) else None
        extra = {"model.high_pass.file": resolve_path(cut.file)} if cut and cut.file else {}
        laws = self.model.components if isinstance(self.model, Components) else {}
        for name, law in laws.items():
            for key, fit in law.fit.items():
                if fit and fit.regions:
                    extra[f"model.components.{name}.fit.{key}.regions"] = resolve_path(
                        str(fit.regions.file)
                    )
        return self.mask.files() | extra

    @property
    def folder(self) -> Path | None:
        """The run folder, if the user has named one."""
        return None if self.output is None else Path(self.output).expanduser()

    @property
    def cache_folder(self) -> Path:
        """The folder of prepared datasets and downloads."""
        return cache_folder(self.cache_dir)
