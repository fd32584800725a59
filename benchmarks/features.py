"""Each feature as a whole job, through the command line, MPI and Python."""

import tempfile

from harness import command, fastest

import dustsep

PAIR = "model=mixture model.pairs=[[ghz857,ghz353]] model.compare=[]"
FEW_BANDS = "model.bands=[ghz857,ghz545,ghz353,ghz217]"
JOBS = {
    "The default run": "",
    "The same with 16 times the pixels": "dataset.nside=256",
    "The same on a small patch of those": "dataset.nside=256 mask=spider",
    "`model=single`": "model=single",
    "`grid=dense`": "grid=dense",
    "`grid=dense sampler=moments`": "grid=dense sampler=moments",
    "`grid=refine`": "grid=refine",
    "`sampler=joint`": "sampler=joint",
    "`sampler=gibbs_plain`, one point, 500 draws": "sampler=gibbs_plain grid=single sampler.draws=500",
    "`sampler=cg`, one point": "sampler=cg grid=single",
    "`model=hotcold_mixture`, 25 points": "model=hotcold_mixture grid=single "
    "grid.scans.cold.cold.T=${linspace:10.5,11.5,25}",
    "`model=mixture`: 5 pairs, with their verdicts": "model=mixture",
    **{f"One pair, K = {k}": f"{PAIR} model.populations={k}" for k in (1, 2, 3, 4)},
    "One pair, K = 2, with 16 times the pixels": f"{PAIR} dataset.nside=256",
    "One pair, K = 2, with the spatial prior": f"{PAIR} model.spatial=true",
    **{
        f"`model=multiband`, K = {k}": f"model=multiband model.populations={k}"
        for k in (1, 2, 3, 4)
    },
    "The same, K = 2, in 4 bands with 16 times the pixels": f"model=multiband {FEW_BANDS} dataset.nside=256",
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
        call(*job, "mask=lr40", "dataset.nside=16", "sampler.draws=20")  # compiles
        call(*job, "task=prepare")
        yield compared(name, job)


def stored_tasks():
    with tempfile.TemporaryDirectory() as folder:
        call(f"output={folder}")
        for task in ("report", "export", "predict predict.bands.b.frequency_ghz=280"):
            yield compared(
                f"`task={task.split()[0]}` of the default run",
                f"output={folder} task={task}".split(),
            )


BENCHMARKS = [jobs, stored_tasks]
