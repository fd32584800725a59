"""How many populations the data show: one, several, or no telling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from dustsep.populations.blackbody import Blackbody
from dustsep.populations.conditional.posterior import ConditionalPosterior
from dustsep.populations.fit import MixtureJob, Streams
from dustsep.populations.polarised.null import is_mimicked
from dustsep.populations.rival import OneLine, patchy_directions, rival_gain
from dustsep.populations.valleys import LEAST_SHARE, false_alarm
from dustsep.sampling.evidence import Evidence
from dustsep.settings import Array

RIVAL = "k1_skewed"
FALSE_ALARM = 0.01  # the most that a claim allows

_DECISIVE = 5.0  # in ln Z, beyond three times the error
_RIVAL_ERROR = 1.0  # its evidence is by Schwarz's approximation
_SLOPE_SIGMAS = 4.0
_OVERFIT = 1.5  # the most that a parameter adds to ln L by chance, where a line has many
_MAX_TRIALS = 6


@dataclass(frozen=True, eq=False)
class Verdict:
    """What the data allow one to say, and which model should describe them."""

    populations_found: int  # 0 where the data cannot tell, or nothing was tested
    populations: int  # of the model that won
    false_alarm: float
    evidence: dict[str, Evidence]  # of each model that was compared, by its label
    reason: str

    @classmethod
    def untested(cls, populations: int, reason: str) -> "Verdict":
        """The verdict where no models were compared."""
        return cls(0, populations, math.nan, {}, reason)

    @property
    def text(self) -> str:
        """The outcome in a few words."""
        if not self.populations_found:
            return "the data cannot tell" if self.evidence else "not tested"
        return f"{self.populations_found} populations" if self.is_claim else "one population"

    @property
    def is_claim(self) -> bool:
        """Whether several populations are claimed."""
        return self.populations_found > 1

    def if_converged(self, converged: bool) -> "Verdict":
        """Withdraw a claim whose chains have not converged."""
        if converged or not self.is_claim:
            return self
        reason = f"{self.reason} But their chains have not converged; raise the sampler's draws."
        return replace(self, populations_found=0, reason=reason)


def _beats(own: Evidence, other: Evidence) -> bool:
    return own.log_value - other.log_value > _DECISIVE + 3 * math.hypot(own.error, other.error)


class _Candidate:
    """A model of two or more populations, at its best fit."""

    def __init__(self, job: MixtureJob, line: OneLine, streams: Streams) -> None:
        assert isinstance(job.posterior, ConditionalPosterior)
        self.posterior, self.best, self.line, self.streams = (
            job.posterior,
            job.found.likeliest,
            line,
            streams,
        )
        self.count, self.evidence = job.posterior.model.populations, job.rough_evidence()

    def separation(self, first: int, second: int) -> tuple[Array, float]:
        """The direction in band space in which two lines differ most, and their distance in σ."""
        frame = self.posterior.frame
        sample = slice(None, None, 1 + len(frame.x) // 2000)
        means = self.posterior.means(self.best.position, sample)
        gaps = (means[first] - means[second]).T / frame.rough_rms[:, sample]
        gaps = np.linalg.solve(frame.correlation_root, gaps)
        squares, directions = np.linalg.eigh(gaps @ gaps.T / gaps.shape[1])
        return frame.unit[1:] * (frame.correlation_root @ directions[:, -1]), math.sqrt(squares[-1])

    @cached_property
    def false_alarm(self) -> float:
        """The worst chance among the valleys that would part each population from its nearest."""
        points, worst = self.posterior.points, 0.0
        labels = self.posterior.shares(self.best.position[None])[0][: self.count].argmax(axis=0)
        gaps = {pair: self.separation(*pair) for pair in combinations(range(self.count), 2)}
        groups = np.arange(self.count)
        for pair in sorted(gaps, key=lambda pair: gaps[pair][1]):
            if worst > FALSE_ALARM or groups[pair[0]] == groups[pair[1]]:  # nearer lines link them
                continue
            groups[groups == groups[pair[1]]] = groups[pair[0]]
            scores, members, used = (
                self.line.scores([gaps[pair][0]]),
                np.isin(labels, pair),
                points.used.copy(),
            )
            if points.across:  # the lines meet at zero, where faint pixels would fill any valley
                members = self.line.brightest(members)
            used[points.used], patchy = members, patchy_directions(scores)
            trials = int(np.clip(patchy * (patchy + 1) // 2, 1, _MAX_TRIALS))
            level, random = (
                self.line.frame.level[members],
                self.streams("false alarm", self.count, *pair),
            )
            worst = max(
                worst, false_alarm(scores[members, 0], level, used, points.is_map, trials, random)
            )
        return worst

    def doubt(self) -> str | None:
        """Why these lines would be no populations of dust, however well they fit."""
        points, fractions = (
            self.posterior.points,
            self.posterior.values(self.best.position)["fraction"],
        )
        if fractions.min() < LEAST_SHARE:
            return (
                f"one holds under {LEAST_SHARE:.0%} of the pixels, as outliers or one object would"
            )
        steps = self.streams("slopes", self.count).standard_normal((200, self.posterior.size))
        slopes = self.posterior.values(self.best.position + steps @ self.best.shape.root.T)["slope"]
        for gap in (first - second for first, second in combinations(slopes.swapaxes(0, 1), 2)):
            if (np.abs(gap.mean(axis=0)) < _SLOPE_SIGMAS * gap.std(axis=0)).all():
                return "two of them have the same slope, and differ only in scatter or offset"
        if points.across and is_mimicked(
            points, self.posterior.band_slopes(self.best.position), fractions
        ):
            return "the polarisation's angle differs between the bands by enough to mimic them"
        if self.false_alarm > FALSE_ALARM:
            return "the residuals have no clear valley between them"
        return None


def judge(jobs: Sequence[MixtureJob], blackbody: Blackbody | None, streams: Streams) -> Verdict:
    """Compare searched models of 1, 2, … populations with each other and with the rival."""
    first, gaussian = jobs[0], jobs[0].rough_evidence()
    assert isinstance(first.posterior, ConditionalPosterior)
    line = OneLine(first.posterior, first.found, streams("rival"))
    several = [_Candidate(job, line, streams) for job in jobs[1:]]
    gain = rival_gain(line, several[0].separation(0, 1)[0], blackbody)
    rival = Evidence(
        gaussian.log_value + gain.ln_evidence, math.hypot(gaussian.error, _RIVAL_ERROR)
    )
    evidence = {"k1": gaussian, RIVAL: rival} | {
        f"k{each.count}": each.evidence for each in several
    }
    winners = [
        each
        for index, each in enumerate(several)
        if all(
            _beats(each.evidence, other)
            for other in [rival, *(f.evidence for f in several[:index])]
        )
    ]
    further = ""
    for each in reversed(winners):
        gap = each.evidence.log_value - rival.log_value
        reason = f"{each.count} lines beat one population, even a skewed one, by {gap:,.0f} in ln Z"
        if not (doubt := each.doubt()):
            reason += ", and the residuals have a valley between them that chance does not explain."
            return Verdict(each.count, each.count, each.false_alarm, evidence, reason + further)
        further = f" There may be more: {each.count} lines fit better still, but {doubt}."
    if winners:
        return Verdict(0, each.count, each.false_alarm, evidence, f"{reason}, but {doubt}.")
    # A line's many parameters weigh heavily in the evidence, so losing there does not rule it out.
    own = first.found.likeliest.log_density - _OVERFIT * (first.posterior.size + gain.parameters)
    fit = max(each.best.log_density - _OVERFIT * each.posterior.size for each in several)
    chance = several[0].false_alarm
    if fit > own + gain.ln_likelihood:
        reason = "Several populations, and one that may be skewed, fit about equally well."
    elif chance <= FALSE_ALARM:
        reason = "The residuals have a valley, but several lines do not fit them better than one."
    else:
        return Verdict(
            1, 1, chance, evidence, "More lines fit no better than their parameters explain."
        )
    best = max(several, key=lambda each: each.evidence.log_value)
    count = best.count if best.evidence.log_value > rival.log_value else 1
    return Verdict(0, count, chance, evidence, reason)
