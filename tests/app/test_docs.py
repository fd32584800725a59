"""The manual's commands and programs run as they are written."""

import fnmatch
import re
import shlex
from pathlib import Path

import pytest

import dustsep

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
EXPERIMENTS = sorted(
    set(re.findall(r"`dustsep (\+experiment=\w+|model=mixture task=check)`", PAGES["papers"]))
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "sh")))
def test_commands(cli, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert (program, *cli(*arguments)[::2]) == ("dustsep", 0, "")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(blocks("results", "python"))))
def test_programs(tmp_path, monkeypatch, capsys, cache, number):
    run = dustsep.run
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dustsep, "run", lambda overrides: run([*overrides, cache], quiet=True))
    exec(blocks("results", "python")[number], {})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert "nan" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_papers_commands(cli, tmp_path, experiment):
    size = "dataset.nside=32" if "spider" in experiment else "dataset.nside=16"
    assert cli(*experiment.split(), size, "sampler.draws=100", "output=run")[::2] == (0, "")
    figures = {path.stem for path in tmp_path.glob("run/figures/*")}
    assert figures or "task=check" in experiment
    if figures:
        tree = dustsep.open_result(tmp_path / "run")
        assert tree.attrs["status"] == "complete"
        page = (tmp_path / "run/report.html").read_text()
        assert ("Populations on the sky" in page) == (
            tree.attrs["config"]["model"]["kind"] == "mixture"
        )
    if experiment == "+experiment=hotcold":
        named = re.findall(
            r"`(\w+\*?)`(?=,? [`|]|, without)", PAGES["papers"].split("| The paper |")[1]
        )
        assert len(named) > 10
        assert all(fnmatch.filter(figures, pattern) for pattern in named)


def test_links_lead_somewhere():
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
