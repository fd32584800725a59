"""What a component fit will scan and fit, as far as its settings alone tell."""

from collections.abc import Sequence

from dustsep.errors import UserError
from dustsep.inference.grid import Grid, Keep, Plan, Scan
from dustsep.model.parameters import Bounds, spectral_parameters
from dustsep.workflows.components.varying.settings import check_varying, is_varying
from dustsep.workflows.config import Analysis


def named_parameters(analysis: Analysis) -> tuple[list[str], dict[str, Bounds]]:
    """The parameters that `grid=refine` and the joint sampler fit, and the bounds that they set.

    Unless they name some, those are all of the dust's. A joint sampler with a model that has its
    own `fit` keys adds none.
    """
    laws, sampler = analysis.component_model.components, analysis.component_sampler
    known, names, bounds = spectral_parameters(laws), list[str](), dict[str, Bounds]()
    own = [name for name, each in known.items() if each.is_fitted]
    of_dust = [
        name
        for name, each in known.items()
        if laws[each.owner].is_dust and each.is_fitted is not False
    ]
    for key, asked in (
        ("grid.refine", analysis.grid.refine),
        ("sampler", sampler.posterior == "joint" and sampler),
    ):
        if not asked:
            continue
        chosen = list(asked.parameters or (own if key == "sampler" and own else own + of_dust))
        for name in sorted({*chosen, *asked.bounds} - {*known}):
            raise UserError(
                f"{key}.parameters: the model has no parameter {name}. It has: {', '.join(known)}."
            )
        if not chosen:
            raise UserError(
                f"{key}.parameters: name the parameters to fit. The model has: {', '.join(known)}."
            )
        for name, ends in asked.bounds.items():
            law = laws[known[name].owner]
            if ends[0] >= ends[1] or any(law.fault_in(known[name].key, end) for end in ends):
                raise UserError(
                    f"{key}.bounds.{name} must be [low, high], within the values that its law can take."
                )
        names, bounds = names + chosen, bounds | asked.bounds
    return list(dict.fromkeys(names)), bounds


def plan_of(analysis: Analysis) -> Plan:
    """The grid's points, after the checks that need no dataset."""
    if is_varying(analysis):  # it has scans of its own
        check_varying(analysis)
        return Plan(Grid(), analysis.component_model.components)
    named_parameters(analysis)
    grid = analysis.grid  # those of `refine` are not known yet, so it cannot keep their maps
    return Plan(
        grid.model_copy(update={"keep": Keep()}) if grid.refine else grid,
        analysis.component_model.components,
    )


def describe_scans(scans: Sequence[Scan]) -> list[str]:
    """A line for each scan."""
    return [
        f"Scan {scan.name}: "
        + " × ".join(
            f"{name} ({len(values)} from {values.min():g} to {values.max():g})"
            for name, values in scan.axes.items()
        )
        for scan in scans
    ]


def describe_plan(plan: Plan) -> list[str]:
    """Those lines, and one that counts the points."""
    count = len(plan.points)
    return [*describe_scans(plan.scans), f"{count:,} distinct point{'s' * (count > 1)}"]
