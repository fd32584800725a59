"""Each feature as a whole job, through the command line, MPI and Python."""

import tempfile

from harness import command, fastest

import dustsep

PAIR = "model=mixture model.pairs=[[ghz857,ghz353]] model.compare=[]"
POLARISED = "model=polarised mask=lr60"
JOBS = {
    "The default run": "",
    "The same with 16 times the pixels": "dataset.nside=256",
    "`grid=dense sampler=moments`": "grid=dense sampler=moments",
    "`sampler=joint`": "sampler=joint",
    "`sampler=cg`, one point, nside 32": "sampler=cg grid=single dataset.nside=32",
    "One dust with a smooth T, nside 16": "model=single grid=single dataset=sim_populations "
    "dataset.nside=16 model.components.dust.fit.T.smooth=true",
    "`model=polarised`, nside 16": f"{POLARISED} dataset.nside=16",
    "The same with 4 realisations, nside 8": f"{POLARISED} dataset.nside=8 realisations.count=4",
    "`model=mixture`, one pair, with its verdict": PAIR,
    "The same pair with 4 times the pixels": f"{PAIR} dataset.nside=128",
    "`model=multiband`": "model=multiband",
    "`task=check`": "task=check",
    "`task=simulate`": "task=simulate",
}


def call(*overrides):
    with tempfile.TemporaryDirectory() as folder:
        dustsep.run([f"output={folder}", *overrides], quiet=True)


def compared(name, job):
    seconds = fastest(
        1,
        warm=False,
        one=lambda: command(*job, "threads=1"),
        threads=lambda: command(*job, "threads=2"),
        ranks=lambda: command(*job, "threads=1", ranks=2),
        python=lambda: call(*job, "threads=2"),
    )
    one = seconds.pop("one")
    return name, f"{one:.1f} s", *(f"{one / each:.2f}×" for each in seconds.values())


def jobs():
    for name, text in JOBS.items():
        job = text.split()
        call(
            *job,
            "dataset.nside=8" if POLARISED in text else "dataset.nside=16",
            "sampler.draws=20",
            "report=false",
        )  # compiles
        call(*job, "task=prepare")
        yield compared(name, job)


def stored_tasks():
    with tempfile.TemporaryDirectory() as folder:
        call(f"output={folder}", "report=false")
        for task in ("report", "export", "predict predict.bands.b.frequency_ghz=280"):
            yield compared(
                f"`task={task.split()[0]}` of the default run",
                f"output={folder} task={task}".split(),
            )


def weights():
    with tempfile.TemporaryDirectory() as folder:
        sky = [*POLARISED.split(), "dataset.nside=16"]
        call(*sky, f"output={folder}/run", "report=false")
        call(*sky, f"output={folder}/sky", "task=simulate")
        job = [
            "task=apply",
            f"output={folder}/run",
            f"apply.maps={folder}/sky/maps/bands_{{band}}.fits",
        ]
        yield compared("`task=apply` of the polarised run, on one set of maps", job)


BENCHMARKS = [jobs, stored_tasks, weights]
