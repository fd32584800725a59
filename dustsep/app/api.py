"""A whole run, from Python."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dustsep.app.signals import interruptible
from dustsep.app.tasks import execute, plan_runs
from dustsep.cluster.world import AgreedError, join_world
from dustsep.results.known_faults import known_faults
from dustsep.results.store import open_result, stored_attributes
from dustsep.workflows.context import user_console

if TYPE_CHECKING:
    import xarray


@interruptible()
def run(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, quiet: bool = False
) -> "xarray.DataTree | None":
    """Do what the command line would, and return the result if the task makes one.

    A mistake raises `UserError`. Under MPI, every rank must make the same call.
    """
    world, folders = join_world(), [config_dir] if config_dir else []
    sys.path += [
        str(each) for each in folders if str(each) not in sys.path
    ]  # for a user's own laws
    texts = overrides.split() if isinstance(overrides, str) else overrides
    try:
        ((config, _),) = world.from_root(lambda: plan_runs(texts, folders))
        folder, tree = execute(config, world, user_console(quiet=quiet or not world.is_root))
    except Exception as error:
        if world.size > 1 and not isinstance(error, AgreedError):
            import traceback

            traceback.print_exc()
            world.abort(1)  # the other ranks cannot see this exception, and would wait for ever
        raise
    if tree is not None and not known_faults(tree):  # of which `open_result` warns
        return tree
    return open_result(folder) if folder and stored_attributes(folder) else None
