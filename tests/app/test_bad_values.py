"""No value of any config key gives a traceback."""

import pytest
from helpers import configured
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from dustsep import UserError
from dustsep.results.run_folder import flatten

SKY = ("dataset.nside=4", "dataset.use_low_resolution=false")
FIT = (*SKY, "grid=single")
MIXTURE = ("dataset.nside=8", "model=mixture", "mask=full", "model.pairs=[[ghz857,ghz353]]")
# These choose what is done, and where. A test must not fetch, or write outside its folder.
KEPT = ("task", "output", "cache_dir")
NUMBERS = ["0", "-1", "0.5", "1e-9", "1e9", "1e29", "1e300", "1e-300", "nan", "9" * 30]
OTHERS = ["null", "true", "abc", "''", "[]", "[2,1]", "[[]]", "{}", "{a:1}", "${nope}", "${seed}"]


def changes_of(job):
    keys = flatten(configured(*job)[0].model_dump())
    # One band stands for all, and a branch may be replaced as well as a leaf.
    keys = [key for key in keys if ".bands." not in key or ".hfi100" in key]
    branches = {key.rpartition(".")[0] for key in keys if "." in key}
    chosen = st.sampled_from(sorted({*keys, *branches} - {*KEPT}))
    return st.tuples(
        st.just(job), st.builds("{}={}".format, chosen, st.sampled_from(NUMBERS + OTHERS))
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.one_of(*map(changes_of, (FIT, MIXTURE, (*SKY, "grid=refine", "sampler=joint")))))
@example((FIT, "dataset.bands.hfi100_1.depth=1e-29"))
@example((FIT, "dataset.faults.cib=1e300"))
@example((FIT, "dataset.truth.components.cold.reference_ghz=1e9"))
@example((MIXTURE, "dataset.truth.populations.main.T=0.5"))
def test_check_passes_or_refuses_any_value(cli, change):
    job, override = change
    status, _, errors = cli(*job, override, "task=check")
    assert status in (0, 2), errors
    assert errors.startswith("dustsep: ") or status == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wild_band_gives_a_poor_fit_and_no_traceback(cli):
    wild = ("dataset.nside=8", "dataset.bands.hfi100_1.true_gain=1e5", "report=false")
    status, output, errors = cli(*FIT, *wild)
    assert (status, errors) == (0, "")
    assert "does not fit" in output


@pytest.mark.parametrize(
    "key", ["seed", "model.components.cold.beta", "dataset.bands.hfi100_1.co_response.co10"]
)
def test_yes_is_not_taken_for_one(key):
    with pytest.raises(UserError, match=f"{key} = True: must be a number"):
        configured(f"{key}=true")
