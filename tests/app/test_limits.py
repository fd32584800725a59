"""Limits on sweeps, draws and config files, and answers for huge jobs under a cap."""

import resource
import subprocess
import sys

import pytest
from astropy.io import fits
from helpers import configured

from dustsep import UserError
from dustsep.app.tasks import plan_runs

CAP_BYTES, CAP_SECONDS = 2_000_000_000, 10


@pytest.fixture
def capped(tmp_path):
    """The command under 2 GB and 10 s of processor time: its status, output and errors."""

    def capped(*arguments, memory=resource.RLIMIT_AS):
        def limit():
            resource.setrlimit(memory, (CAP_BYTES, CAP_BYTES))
            resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, 10**8))

        # Each of BLAS's threads reserves address space, so many cores would fill the cap.
        command = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-m", "dustsep"]
        done = subprocess.run(
            [*command, "--config-dir", ".", "cache_dir=cache", "threads=1", *arguments],
            cwd=tmp_path,
            preexec_fn=limit,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout, done.stderr

    return capped


def write_dataset(folder, text):
    (folder / "dataset").mkdir(exist_ok=True)
    (folder / "dataset/mine.yaml").write_text(text)


def nested(first, step):
    """A dataset whose variables each hold ten of the one before."""
    lines = [f"  v{n}: {step(n)}" for n in range(1, 12)]
    return "\n".join(["defaults: [sim, _self_]", "variables:", f"  v0: {first}", *lines])


@pytest.mark.parametrize("task", ["check", "fit"])
def test_nside_8192_is_answered_under_the_cap(capped, tmp_path, task):
    status, output, errors = capped(f"task={task}", "dataset.nside=8192")
    assert status == 2
    assert "ulimit -v leaves" in errors
    assert "Lower dataset.nside" in errors
    assert all(text in output for text in ("hfi857_4", "GB mapped", "Time")) == (task == "check")
    assert not list(tmp_path.iterdir())


def test_files_of_nside_8192_are_only_sampled(capped, tmp_path):
    pixels = 12 * 8192**2
    table = fits.BinTableHDU.from_columns([fits.Column("T", "1024E", "MJy/sr")])
    table.header.update(NAXIS2=pixels // 1024, NSIDE=8192, ORDERING="RING", COORDSYS="G")
    with (tmp_path / "huge.fits").open("wb") as file:
        file.write((fits.PrimaryHDU().header.tostring() + table.header.tostring()).encode())
        file.truncate(file.tell() + -(-4 * pixels // 2880) * 2880)  # sparse, so it takes no disk
    entry = "map: huge.fits, noise: {rms: 0.1}"
    bands = "".join(f"  b{ghz}: {{frequency_ghz: {ghz}, {entry}}}\n" for ghz in (353, 545, 857))
    write_dataset(tmp_path, f"nside: 8192\nbands:\n{bands}")
    job = ("dataset=mine", "model=single", "task=check")
    status, output, errors = capped(*job, memory=resource.RLIMIT_DATA)
    assert status == 2
    assert "19.3 GB mapped" in output
    assert "more of memory" in errors
    assert "huge.fits is larger than ulimit -v allows" in capped(*job)[2]


@pytest.mark.parametrize(
    "sweep",
    [
        ["seed=range(1000000000)"],
        ["seed=range(1000)", "dataset.seed=range(1000)", "dataset.noise_scale=range(1,2,0.001)"],
    ],
)
def test_a_sweep_of_a_billion_runs_is_refused_under_the_cap(capped, sweep):
    status, _, errors = capped("-m", *sweep)
    assert status == 2
    assert "limit of 100,000 runs" in errors


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (nested("&v0 x", lambda n: f"&v{n} [{f'*v{n - 1}, ' * 10}]"), "mine.yaml: its aliases"),
        (nested("x", lambda n: f"${{.v{n - 1}}}" * 10), "variables.v11: interpolations"),
        (
            nested("x", lambda n: str([f"${{dataset.variables.v{n - 1}}}"] * 10)),
            "interpolations",
        ),
    ],
    ids=["aliases", "texts", "lists"],
)
def test_nested_repeats_are_refused_under_the_cap(capped, tmp_path, text, cause):
    write_dataset(tmp_path, text)
    status, _, errors = capped("dataset=mine", "task=check")
    assert status == 2
    assert cause in errors
    assert "limit of 20,000 values" in errors


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    bands = (
        "  a: &a {frequency_ghz: 545, map: a.fits, noise: {rms: 0.5}}\n  b: {<<: *a, map: b.fits}"
    )
    write_dataset(tmp_path, f"nside: 8\nbands:\n{bands}")
    band = configured("dataset=mine", config_dirs=[tmp_path])[0].dataset.bands["b"]
    assert (band.frequency_ghz, band.map.file, band.noise.rms) == (545, "b.fits", 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bands: {lfi: {frequency_ghz: 070}}", "mine.yaml: line 1: YAML reads 070 in base 8"),
        ("nside: 8\nfwhm_arcmin: 1:30", "line 2: YAML reads 1:30 in base 60"),
        ("a: &a [*a]", "its aliases"),
        ("nside: 8\nnside: 16", "mine.yaml is not valid YAML.*duplicate key nside line 2"),
        ("nside: 8\n\tbands: 1", "mine.yaml is not valid YAML.*line 2"),
        ("nside = 8", "holds no keys"),
        ("defaults: [mine]", "name the file itself"),
        ("a: " + "[" * 2000 + "]" * 2000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_faulty_file_is_named_with_its_cause(tmp_path, text, message):
    write_dataset(tmp_path, text)
    with pytest.raises(UserError, match=message):
        configured("dataset=mine", config_dirs=[tmp_path])


def test_only_validates_its_own_run():
    sweep = ["dataset.nside=24,8", "seed=range(0,100000,2)", "output=sweep"]
    ((run, heading),) = plan_runs(sweep, [], is_sweep=True, only=77_777)
    assert (run.dataset.nside, run.seed, run.output) == (8, 55_554, "sweep/77777")
    assert heading == "Run 77777 of 0 to 99999: dataset.nside=8 seed=55554"
    with pytest.raises(UserError, match="power of two"):
        plan_runs(sweep, [], is_sweep=True, only=3)
    with pytest.raises(UserError, match="numbered 0 to 99999"):
        plan_runs(sweep, [], is_sweep=True, only=-1)
    with pytest.raises(UserError, match="limit for one command is 10,000"):
        plan_runs(sweep, [], is_sweep=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=range(3,1)", "has no values"),
        ("seed=range(1,3,0)", "takes a list of values"),
        ("mask=glob(*)", "takes a list of values"),
        ("seed=shuffle(range(1000000000))", "Leave out shuffle"),
    ],
)
def test_a_sweep_without_fixed_values_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        plan_runs([override], [], is_sweep=True)


@pytest.mark.parametrize("model", ["hotcold", "mixture"])
def test_the_draws_of_all_chains_are_limited(model):
    with pytest.raises(UserError, match="is 1,000,000,000, and the limit is 10,000,000"):
        configured(f"model={model}", "sampler.chains=1000", "sampler.draws=1000000")
