"""The whole analysis of one set of points: the verdict, and the fit of the model that won."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dustsep.cluster.team import SERIAL, Team
from dustsep.populations.blackbody import Blackbody
from dustsep.populations.conditional.frame import Frame
from dustsep.populations.conditional.posterior import ConditionalPosterior
from dustsep.populations.fit import MixtureJob
from dustsep.populations.paper.posterior import PaperPosterior
from dustsep.populations.points import Points
from dustsep.populations.posterior import Posterior
from dustsep.populations.search import Search, search
from dustsep.populations.settings import Lines
from dustsep.populations.verdict import Verdict, judge
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.sampling.streams import stream


@dataclass(frozen=True, eq=False)
class Decision:
    """The verdict, and the search of each model that is to be sampled, with the quoted one first."""

    verdict: Verdict
    searches: dict[str, Search]  # by the models' labels

    @property
    def quoted(self) -> str:
        """The label of the model that the findings quote."""
        return next(iter(self.searches))


class MixtureAnalysis:
    """`model` is the one that was asked for, whose `populations` is the most that will be tried."""

    def __init__(
        self,
        points: Points,
        model: Lines,
        sampler: Hmc | Dynesty,
        seed: int,
        name: str,
        team: Team = SERIAL,
        *,
        fit_rival: bool = True,
        compare: Sequence[Lines] = (),
        blackbody: Blackbody | None = None,
    ) -> None:
        """Without `fit_rival`, the model is fitted as it is, and there is no verdict."""
        self.points, self.model, self.sampler, self.team = points, model, sampler, team
        self.fit_rival, self.compare, self.blackbody = fit_rival, compare, blackbody
        self.streams = partial(stream, seed, "mixture", name)
        fewer = (model.with_populations(count) for count in range(1, model.populations + 1))
        self.models = {each.label: each for each in (*fewer, *compare)}
        self._frames: dict[tuple[bool, bool], Frame] = {}
        self._searches: dict[Lines, Search] = {}

    def posterior(self, model: Lines) -> Posterior:
        """Return a model's posterior on the points."""
        if model.likelihood == "paper":
            return PaperPosterior(self.points, model, self.team)
        key = (model.offset, model.scatter == "none")
        posterior = ConditionalPosterior(self.points, model, self.team, self._frames.get(key))
        self._frames[key] = posterior.frame
        return posterior

    def search(self, model: Lines) -> Search:
        """Return a model's maxima, which are searched for only once."""
        if model not in self._searches:
            self._searches[model] = search(
                self.posterior(model),
                self.streams(model.label, "search"),
                lambda: self.search(model.with_populations(model.populations - 1)).maxima[0],
            )
        return self._searches[model]

    def job(self, model: Lines, found: Search | None = None) -> MixtureJob:
        """Return the sampling of a model, from its search if another rank has made that."""
        streams = partial(self.streams, model.label)
        return MixtureJob(self.posterior(model), found or self.search(model), self.sampler, streams)

    def _verdict(self) -> Verdict:
        most = self.model.populations
        if most == 1:
            return Verdict.untested(1, "Only one population was fitted.")
        if not self.fit_rival:
            return Verdict.untested(most, "With fit_rival=false, no other model was compared.")
        # Whatever was asked for, a verdict rests on the conditional likelihood, with all its freedom.
        free = Lines(offset=self.model.offset, outliers=self.model.outliers)
        models = [free.with_populations(count) for count in range(1, most + 1)]
        if len(self.points) < 5 * self.posterior(models[0]).size * most:
            return Verdict.untested(most, "There are too few points to compare models.")
        return judge([self.job(each) for each in models], self.blackbody, self.streams)

    def decide(self) -> Decision:
        """Make the verdict, and search the models to sample. The paper's is always as it was asked."""
        verdict, quoted = self._verdict(), self.model
        if quoted.likelihood != "paper":
            quoted = quoted.with_populations(verdict.populations)
        return Decision(
            verdict, {each.label: self.search(each) for each in (quoted, *self.compare)}
        )

    def quoted_job(self, decision: Decision) -> MixtureJob:
        """Return the sampling of the model that the findings quote."""
        return self.job(self.models[decision.quoted], decision.searches[decision.quoted])
