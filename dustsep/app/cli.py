"""Run the `dustsep` command, and end every MPI rank when one of them fails."""

import argparse
import errno
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from dustsep.app.locations import BUILT_IN, group_options
from dustsep.app.signals import stopping_on_signals
from dustsep.cluster.resources import spare_the_collector
from dustsep.cluster.world import AgreedError, World, join_world
from dustsep.errors import UserError

_USER_ERROR, _CRASH, _SIGNALLED = 2, 1, 128
_SAVING_SECONDS = 10.0  # a signalled rank waits this long, so that rank 0 can save finished work
_ROOT_HEAD_START = 1.0  # seconds, so that a fault common to all ranks is reported once

_RESUMES = "The same command with the same output resumes."
_EXAMPLES = """\
examples:
  dustsep                                          simulated sky, hot/cold model, report
  dustsep grid=dense dataset.nside=256 output=runs/dense
  dustsep -m seed=1,2,3
  dustsep --config-dir myconf dataset=mine task=check
  dustsep model=polarised output=runs/pol          simulated Q and U, a clean CMB, and r
  dustsep task=apply output=runs/pol apply.maps=noise/{set}/{band}.fits

main keys: task, output, seed, threads, report, cache_dir. `--cfg job` shows all of a run's keys.
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dustsep",
        description="Separate Galactic dust in HEALPix maps.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", help="group=option, key=value or ~key, as in Hydra")
    parser.add_argument("-h", "--help", action="store_true", help="show this text")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    parser.add_argument("--only", type=int, metavar="N", help="do only run N of a sweep")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        help="a folder of your own config groups",
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config, and run nothing")
    parser.add_argument("-p", "--package", help="with --cfg, print this key alone")
    parser.add_argument("--resolve", action="store_true", help="implied by --cfg")
    return parser


def _help(parser: argparse.ArgumentParser, config_dirs: Sequence[str]) -> str:
    groups = group_options([*map(Path, config_dirs), BUILT_IN])
    listing = "".join(f"  {group}: {', '.join(names)}\n" for group, names in groups.items())
    return f"{parser.format_help()}\nconfig groups:\n{listing}\n{_EXAMPLES}"


def _show_config(arguments: argparse.Namespace) -> None:
    import yaml

    from dustsep.app.compose import compose
    from dustsep.app.overrides import Sweep
    from dustsep.app.tasks import with_quoted_patterns

    sweep = Sweep(with_quoted_patterns(arguments.overrides), is_sweep=False)
    shown = compose(sweep.run(0)[0], arguments.config_dir)
    for part in arguments.package.split(".") if arguments.package else ():
        if not isinstance(shown, dict) or part not in shown:
            raise UserError(f"--package: there is no key {arguments.package}.")
        shown = shown[part]
    print(
        yaml.safe_dump(shown, sort_keys=False, default_flow_style=None, allow_unicode=True), end=""
    )


def _run(arguments: argparse.Namespace, world: World) -> None:
    from dustsep.app.folders import check_sweep_output
    from dustsep.app.tasks import compare_runs, execute, painter_for, plan_runs
    from dustsep.workflows.context import user_console

    console = user_console(quiet=not world.is_root)
    runs = world.from_root(
        lambda: plan_runs(
            arguments.overrides,
            arguments.config_dir,
            is_sweep=arguments.multirun,
            only=arguments.only,
        )
    )
    if arguments.multirun:
        world.from_root(lambda: check_sweep_output([run for run, _ in runs]))
    with painter_for([run for run, _ in runs], world) as painter:
        for run, heading in runs:
            if arguments.multirun:
                console.print(heading, style="bold", soft_wrap=True)
            folder = execute(run, world, console, painter).folder
    if arguments.multirun and arguments.only is None and folder and world.is_root:
        compare_runs(folder.parent, console)


def _fail(world: World, message: str, status: int) -> int:
    """Print the message and return the exit status, or under MPI abort every rank with it.

    One rank's failure must end them all, because the others would wait for it for ever.
    """
    if not world.is_root:
        time.sleep(_SAVING_SECONDS if status > _SIGNALLED else _ROOT_HEAD_START)
        message = f"on rank {world.rank}: {message}"
    print(f"dustsep: {message}", file=sys.stderr)
    if world.size > 1:
        world.abort(status)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line with the arguments `argv`, and return the exit status.

    The status is 0 on success, 2 for a user's mistake or an error from the operating system, 1 for
    an internal error, and 128 plus the signal's number after an interruption.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may have no χ or ±
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if arguments.help:
        print(_help(parser, arguments.config_dir), end="")
        return 0
    spare_the_collector()
    sys.path += [os.getcwd(), *arguments.config_dir]  # where a user's own laws are imported from
    world = World()
    try:
        if arguments.cfg:
            _show_config(arguments)
        else:
            world = join_world()
            with stopping_on_signals():
                _run(arguments, world)
    except AgreedError as error:
        if world.is_root:
            print(f"dustsep: {error}", file=sys.stderr)
        return _USER_ERROR
    except (UserError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = f". The disk of `output` or `cache_dir` is full; make room. {_RESUMES}" * is_full
        return _fail(world, f"{error}{advice}", _USER_ERROR)
    except MemoryError:
        advice = "Give the job more memory, or see what needs it with task=check."
        return _fail(world, f"out of memory. {advice} {_RESUMES}", _USER_ERROR)
    except KeyboardInterrupt as stop:
        number = signal.Signals(stop.args[0] if stop.args else signal.SIGINT)
        return _fail(world, f"interrupted by {number.name}. {_RESUMES}", _SIGNALLED + number)
    except Exception:
        return _fail(world, f"internal error\n{traceback.format_exc()}", _CRASH)
    return 0
