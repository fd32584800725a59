"""The laws that a component's `sed` can name: the built-in ones, and users' own functions."""

import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny, create_model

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
    if name in _BUILT_IN:
        raise UserError(f"{name} is a built-in law. Give yours another name.")
    _registered[name] = _law_of(name, function, reference_ghz, units or {})
    return _registered[name]


def _law_named(sed: Any) -> type[Law]:
    known = _BUILT_IN | _registered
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


def _component(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return _law_named(values.get("sed")).model_validate(values)


Component = Annotated[SerializeAsAny[Law], BeforeValidator(_component)]
