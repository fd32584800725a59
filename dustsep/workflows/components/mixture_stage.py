"""`model=hotcold_mixture`: the mixture, on bands that each grid point's component fit has cleaned."""

from __future__ import annotations

from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dustsep.inference.problem import PointFit, Problem
from dustsep.populations.axes import Axes
from dustsep.populations.membership import correlation
from dustsep.products.cleaning import CleanedSky
from dustsep.results.store import Store, Variable, labels, pair_name
from dustsep.sampling.hmc import Hmc
from dustsep.settings import Array
from dustsep.workflows.config import Analysis, HotColdMixture
from dustsep.workflows.context import Context

# Every component fit imports this module, so the mixture's slow imports wait until they are needed.
if TYPE_CHECKING:
    from dustsep.populations.fit import MixtureFit, MixtureJob
    from dustsep.workflows.populations.sky import SkyMixtures

HOT_SHARE = "hot_share"
_SCAN_DRAWS = 250  # of each chain; a scan keeps only means and widths


def _brief_fit(job: MixtureJob) -> MixtureFit:
    """With short chains, unless they fail to converge."""
    if isinstance(job.sampler, Hmc) and job.sampler.draws > _SCAN_DRAWS:
        brief = copy(job)
        brief.sampler = job.sampler.model_copy(update={"draws": _SCAN_DRAWS})
        if (fit := brief.run()).converged:
            return fit
    return job.run()


class MixtureStage:
    """What follows the component fit at a point."""

    def __init__(self, config: Analysis, problem: Problem, region: Array, context: Context) -> None:
        from dustsep.workflows.populations.mixture import filter_mask

        assert isinstance(config.model, HotColdMixture)
        self.config, self.model, self.problem, self.region = config, config.model, problem, region
        self.context = context
        self.filtered_on = filter_mask(self.model, problem.group, context)

    def cleaned_by(self, fit: PointFit) -> SkyMixtures:
        """The mixture's pairs, on the bands as this fit cleans them."""
        from dustsep.workflows.populations.sky import SkyMixtures

        config, cleaned = self.config, CleanedSky(self.problem, fit.vector)
        axes = Axes(self.problem.group, cleaned, self.filtered_on)
        share = {HOT_SHARE: cleaned.share(self.model.hot_component)}
        return SkyMixtures(
            axes,
            self.region,
            self.model,
            config.mixture_sampler,
            config.seed,
            self.context.team,
            share,
        )

    def labels(self) -> dict[str, Variable]:
        """The labels of the dimensions that the scans gain."""
        populations = Variable(("population",), np.arange(self.model.populations))
        return labels("mixture_pair", [pair_name(*pair) for pair in self.model.pairs]) | {
            "population": populations
        }

    def variables(self, fit: PointFit) -> dict[str, Variable]:
        """What the scans gain at this point; NaN if it has no component fit."""
        pairs = self.model.pairs
        evidence = np.full((2, len(pairs)), np.nan)
        converged = np.zeros(len(pairs), bool)
        slope, slope_rms, fraction, with_hot = np.full(
            (4, len(pairs), self.model.populations), np.nan
        )
        found, false_alarm = np.zeros(len(pairs), int), np.full(len(pairs), np.nan)
        sky = self.cleaned_by(fit) if np.isfinite(fit.chi2) else None
        for index, name in enumerate(sky.targets if sky else ()):
            assert sky
            analysis = sky.analysis(name)
            decision = analysis.decide()
            result = _brief_fit(analysis.quoted_job(decision))
            verdict = decision.verdict.if_converged(result.converged)
            found[index], false_alarm[index] = verdict.populations_found, verdict.false_alarm
            evidence[:, index], converged[index] = result.evidence, result.converged
            count = result.draws["slope"].shape[2]  # any further populations stay NaN
            slope[index, :count] = result.draws["slope"].mean((0, 1))
            slope_rms[index, :count] = result.draws["slope"].std((0, 1))
            fraction[index, :count] = result.draws["fraction"].mean((0, 1))
            share = sky.extra_maps[HOT_SHARE][analysis.points.used]
            with_hot[index, :count] = [
                correlation(row, share) for row in result.probability[:count]
            ]
        by_pair = ("mixture_pair",)
        by_population = ("mixture_pair", "population")
        own = "the pair's"
        return {
            "ln_evidence": Variable(by_pair, evidence[0]),
            "ln_evidence_error": Variable(by_pair, evidence[1]),
            "mixture_converged": Variable(by_pair, converged),
            "populations_found": Variable(by_pair, found),
            "false_alarm": Variable(by_pair, false_alarm),
            "slope": Variable(by_population, slope, own),
            "slope_rms": Variable(by_population, slope_rms, own),
            "fraction": Variable(by_population, fraction),
            "hot_share_correlation": Variable(
                by_population, with_hot, "1", "Pearson's, of the probability"
            ),
        }

    def store_best(self, store: Store, checkpoints: Path | None, fit: PointFit) -> None:
        """Every model of every pair at the best point. All ranks call this."""
        from dustsep.workflows.populations.mixture import fit_mixtures

        sky = self.cleaned_by(fit)
        if self.context.world.is_root:
            share = Variable(
                ("pixel",),
                sky.extra_maps[HOT_SHARE].astype(np.float32),
                "1",
                "of the dust at 545 GHz",
            )
            store.create(f"maps/{HOT_SHARE}", share, share.values.shape)[...] = share.values
        fit_mixtures(sky, store, checkpoints, self.context)
