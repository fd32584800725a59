"""The laws that a component's `sed` can name: the built-in ones, and users' own functions."""

import hashlib
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, create_model, model_validator

from dustsep.errors import UserError
from dustsep.model.laws import (
    Cmb,
    Dust,
    FreeFree,
    Law,
    Line,
    PowerLaw,
    Quantity,
    SpinningDust,
    Tabulated,
)
from dustsep.physics.emission import MICRO
from dustsep.settings import Array, Positive

_BUILT_IN: dict[str, type[Law]] = {
    law.model_fields["sed"].default: law
    for law in (Cmb, Dust, FreeFree, PowerLaw, SpinningDust, Tabulated, Line)
}
_MOMENT_STEP = 1e-4  # of a parameter
_registered: dict[str, type[Law]] = {}


class UserLaw(Law):
    """A law made from a user's function, and scaled to 1 µK_RJ at `reference_ghz`."""

    sed: str
    reference_ghz: Positive
    function: ClassVar[Callable[..., Any]]
    is_smooth: ClassVar[bool] = False

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _component, (self.model_dump(),)  # another rank makes the class again

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        wanted = np.append(ghz, self.reference_ghz)
        rows = np.empty((max(map(len, values.values()), default=1), len(wanted)))
        # A search may try values that the function cannot take. NaN sends it back.
        with np.errstate(all="ignore"):
            for index, row in enumerate(rows):
                given = {key: float(column[index, 0]) for key, column in values.items()}
                try:
                    row[:] = type(self).function(wanted.copy(), **given)
                except Exception as error:
                    raise UserError(
                        f"the law {self.sed} failed on an array of frequencies with {given}: "
                        f"{error!r}. It must return one number for each frequency; `bounds` under "
                        "`fit` keep a parameter from values that it cannot take."
                    ) from None
            return MICRO * rows[:, :-1] / rows[:, -1:]

    def checksum(self) -> str:
        """A digest of the function's values, by which a resumed run notices that it has changed."""
        own = {key: np.array([[1.0], [1.01]]) * getattr(self, key) for key in self.spectral}
        values = self.emission(self.reference_ghz * np.geomspace(0.01, 100, 200), own)
        return hashlib.sha256(values.astype(np.float32).tobytes()).hexdigest()


def _law_of(
    name: str, function: Callable[..., Any], reference_ghz: float | None, units: Mapping[str, str]
) -> type[Law]:
    arguments = list(inspect.signature(function).parameters.values())[1:]
    for each in arguments:
        is_named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        is_taken = each.name in {*dir(UserLaw), *UserLaw.model_fields, "function"}
        if not is_named or is_taken or each.name.startswith("_"):
            raise UserError(
                f"the law {name} cannot have the argument `{each}`. After the frequencies in GHz "
                "come parameters with plain names of their own."
            )
    fields: dict[str, Any] = {
        each.name: (float, ... if each.default is each.empty else each.default)
        for each in arguments
    }
    fields["reference_ghz"] = (Positive, reference_ghz or ...)
    law = create_model("UserLaw", __base__=UserLaw, sed=(str, name), **fields)
    law.function = function
    law.spectral = {each.name: Quantity(units.get(each.name, "1")) for each in arguments}
    return law


def register_law(
    name: str,
    function: Callable[..., Any],
    *,
    reference_ghz: float | None = None,
    units: Mapping[str, str] | None = None,
) -> type[Law]:
    """Let components choose a function as their law with `sed: <name>`, and return its class.

    `function(ghz, a=1.0, b=2.0)` takes an array of frequencies in GHz and one number for each named
    parameter. It returns the Rayleigh-Jeans temperature at each frequency, on any scale: the
    component's map is in µK_RJ at `reference_ghz`. `units` label the parameters in the result.
    Under MPI, every rank must make this call.
    """
    if name in {*_BUILT_IN, "moment"}:
        raise UserError(f"{name} is a built-in law. Give yours another name.")
    _registered[name] = _law_of(name, function, reference_ghz, units or {})
    return _registered[name]


def _law_named(sed: Any) -> type[Law]:
    known = _BUILT_IN | {"moment": Moment} | _registered
    if isinstance(sed, str) and sed in known:
        return known[sed]
    if not (isinstance(sed, str) and {".", ":"} & set(sed)):
        raise ValueError(
            f"`sed` is {sed!r}. Choose from {', '.join(known)}, or give a function's import path"
        )
    try:
        return register_law(sed, pkgutil.resolve_name(sed))
    except Exception as error:  # importing runs the user's own code
        raise ValueError(f"`sed` names {sed}, which cannot be loaded: {error}") from None


def with_parent(entry: Any, components: Mapping[str, Any]) -> Any:
    """Return a component's settings, with the law in place of the name that a moment is `of`."""
    if not (
        isinstance(entry, dict)
        and entry.get("sed") == "moment"
        and isinstance(entry.get("of"), str)
    ):
        return entry
    if entry["of"] not in components:
        raise ValueError(
            f"a moment is `of` {entry['of']}, which is none of {', '.join(components)}"
        )
    return entry | {"of": components[entry["of"]]}


def _component(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return _law_named(values.get("sed")).model_validate(values)


Component = Annotated[SerializeAsAny[Law], BeforeValidator(_component)]


class Moment(Law):
    """A term in the Taylor series of another law, for spectra that mix along the line of sight.

    It is that law's derivative in the one or two parameters of `by`, at their stated values, and is
    halved if both are the same. Its map is the amplitude times the mean departure of the parameter,
    or times the mean product of the two departures.
    """

    sed: Literal["moment"] = "moment"
    of: Component
    by: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda by: [by] if isinstance(by, str) else by),
        Field(min_length=1, max_length=2),
    ]
    is_smooth: ClassVar[bool] = False

    @model_validator(mode="after")
    def _has_those_parameters(self) -> Self:
        if unknown := [key for key in self.by if key not in self.of.spectral]:
            raise ValueError(
                f"`by` names {unknown[0]}, and that law has: {', '.join(self.of.spectral) or 'no parameter'}"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _is_polarised_like_its_law(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("of"), dict):
            return {"polarised": _component(values["of"]).polarised} | values
        return values

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        signs = np.array(list(itertools.product((1, -1), repeat=len(self.by))))
        steps = [_MOMENT_STEP * (abs(getattr(self.of, key)) or 1) for key in self.by]
        shifted = {
            key: np.full((len(signs), 1), float(getattr(self.of, key))) for key in self.of.spectral
        }
        for key, step, sign in zip(self.by, steps, signs.T, strict=True):
            shifted[key] += step * sign[:, None]
        repeats = len(self.by) / len(set(self.by))
        return np.asarray(
            signs.prod(axis=1)
            @ self.of.emission(ghz, shifted)
            / (np.prod(steps) * len(signs) * repeats)
        )
