"""Figures that a second process draws."""

import pytest
from helpers import snapshot

from dustsep.report.page import PARTS, draw_part
from dustsep.report.painter import Painter, SharedDrawing
from dustsep.results.store import read_result


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("painted")
    run("grid=single", f"output={folder}")
    return folder


def test_a_painter_draws_the_same_pictures_and_writes_nothing(folder):
    before, tree = snapshot(folder), read_result(folder)
    with Painter() as painter:
        assert painter.ask(folder) == len(PARTS)
        drawn = painter.ask(len(PARTS) - 1)
    assert drawn["Residuals"]
    assert drawn == draw_part(tree, len(PARTS) - 1)
    assert painter.ask(folder) is None
    assert snapshot(folder) == before


def test_what_a_painter_fails_to_draw_is_left_to_the_caller(tmp_path):
    class Failing:
        def ask(self, request):
            return {tmp_path: 4, 0: {"painter": []}}.get(request)

    shared = SharedDrawing(Failing(), tmp_path)
    shared._thread.join()
    assert shared.finish(4, lambda part: {part: []}) == [{"painter": []}, {1: []}, {2: []}, {3: []}]
