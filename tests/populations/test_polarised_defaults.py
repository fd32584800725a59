"""What a mixture does on a polarised dataset if nothing else is said."""

from helpers import configured


def test_the_defaults_follow_the_dataset(cache):
    def model(*overrides):
        return configured(cache, "model=mixture", "dataset=sim_polarised", *overrides)[0].model

    polarised, both = model(), model("dataset.stokes=IQU")
    assert (polarised.stokes, polarised.offset, polarised.spatial) == ("QU", False, True)
    assert (both.stokes, both.offset, both.spatial, len(both.pairs)) == ("I", True, False, 5)


def test_a_check_names_the_pairs_and_needs_no_cmb_map(cli):
    status, out, _ = cli("task=check", "model=mixture", "dataset=sim_polarised", "dataset.nside=8")
    assert status == 0
    assert "in Q and U: ghz402 × ghz337; ghz402 × ghz280" in out


def test_the_mixture_after_a_component_fit_is_refused(cli):
    status, _, error = cli("model=hotcold_mixture", "dataset=sim_polarised")
    assert status != 0
    assert "for intensity alone" in error
