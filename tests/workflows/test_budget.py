"""A run's estimated costs, and their comparison with the free memory and disk."""

import pytest
from helpers import configured

from dustsep.cluster import resources
from dustsep.workflows.costs import costs_of
from dustsep.workflows.inspection import inspect


def total(quantity, *overrides):
    job = inspect(configured(*overrides)[0])[1]
    return sum(getattr(cost, quantity) for cost in costs_of(job))


@pytest.mark.parametrize(
    ("job", "more", "quantities"),
    [
        ([], "sampler.draws=1000000", ["memory", "disk", "seconds"]),
        (["sampler.draws=10000"], "sampler.chains=1000", ["memory", "disk", "seconds"]),
        ([], "sampler.map_draws=10000", ["memory", "disk", "seconds"]),
        ([], "sampler.rms_draws=100000", ["memory", "seconds"]),
        (["grid=dense", "sampler=moments"], "sampler.scan_draws=10000", ["seconds"]),
        (["grid=dense"], "grid.keep.points=all", ["disk", "seconds"]),
        (["sampler=joint"], "sampler.warmup=100000", ["seconds"]),
        (["sampler=cg"], "sampler.map_draws=100", ["disk", "seconds"]),
        (["model=mixture"], "sampler.draws=1000000", ["memory", "disk", "seconds"]),
        (["model=mixture", "sampler=dynesty"], "sampler.live_points=3000", ["seconds"]),
        (["model=hotcold_mixture"], "grid=dense", ["seconds"]),
    ],
)
def test_every_kind_of_draw_is_counted(job, more, quantities):
    for quantity in quantities:
        assert total(quantity, *job, more) > 2 * total(quantity, *job), quantity


@pytest.mark.parametrize("draws", ["sampler.draws=5000", "sampler.map_draws=200"])
def test_the_estimated_disk_is_near_the_real_one(run, tmp_path, draws):
    run("grid=single", draws, f"output={tmp_path}")
    real = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 0.7 < total("disk", "dataset.nside=16", "grid=single", draws) / real < 2


@pytest.mark.parametrize("task", ["check", "fit"])
@pytest.mark.parametrize(
    ("shortage", "room", "message"),
    [
        ("free_memory", resources.Room(2e9, "this machine"), "this machine leaves 2.0 GB"),
        ("free_disk", 10**9, "output: the run needs about 2.6 GB on the disk"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(
    cli, tmp_path, monkeypatch, task, shortage, room, message
):
    monkeypatch.setattr(resources, shortage, lambda *_: room)
    job = ("dataset.nside=4", "sampler.draws=1000000", "cache_dir=cache")
    status, _, errors = cli(f"task={task}", *job)
    assert status == 2
    assert message in errors
    assert "Lower sampler.chains or sampler.draws" in errors
    assert not list(tmp_path.iterdir())


def test_a_complete_run_needs_no_room(cli, monkeypatch):
    job = ("dataset.nside=4", "model=single", "grid=single", "report=false", "output=run")
    assert cli(*job)[0] == 0
    monkeypatch.setattr(resources, "free_disk", lambda _: 0)
    assert cli(*job)[0] == 0
    assert cli(*job, "output=another")[0] == 2


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 3 * 2**20, "job/step/memory.max": "max"}),
        ("4:memory:/job\n3:cpu:/other", {"memory/job/memory.limit_in_bytes": 3 * 2**20}),
    ],
)
def test_a_control_groups_limit_counts(tmp_path, line, files):
    files = {f"cgroup/{name}": text for name, text in files.items()} | {
        "proc/self/cgroup": line,
        "proc/self/status": "Name: python\nVmRSS: 1024 kB\nVmData: 2048 kB",
        "proc/meminfo": "MemAvailable: 999999 kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    room = resources.free_memory(tmp_path / "proc", tmp_path / "cgroup")
    assert room == (2 * 2**20, "the job's memory limit")
