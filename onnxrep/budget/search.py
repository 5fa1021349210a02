"""The search: sizes from the largest down, then fits at the best size, and then the best of their sums is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf, log
from typing import Any

import numpy as np

from onnxrep.budget.clock import Clock
from onnxrep.budget.fits import Fits
from onnxrep.budget.forecast import Forecast
from onnxrep.budget.frames import SAME_SCALE, Sides
from onnxrep.budget.judges import judge_for, remarks_on
from onnxrep.budget.workshop import Made, Workshop
from onnxrep.errors import OnnxrepError, Refusal, TooMuchDrift
from onnxrep.fit.loss import Points, spread_points
from onnxrep.fit.network import Variant
from onnxrep.report import Trade, TradePoint, TradeStep
from onnxrep.stages.pipeline import Outcome, blas_on_one_thread

MOST_FITS, MOST_BUILDS, MOST_ROUNDED_BUILDS = 5, 5, 3
ROUNDING_SHARE, MOST_FOR_ROUNDING = 0.3, 0.3  # of the budget, and in points: kept for 8 bits until they are measured
WORTH_A_STEP, WORTH_A_BUILD = 1.02, 1.04  # in speed. The first is about the error of a timing.
FIRST_SAVING = 0.15  # of the time, by the first fit that is tried
WORTH_IN_POINTS = 0.25
RUINOUS = 30  # points; past these no size is tried
NOTHING = spread_points(0, 0)


@dataclass(frozen=True, eq=False)
class Change:
    """A size, a fit, or 8 bits; each with its own gain and loss."""

    words: str
    speed_up: float = 1.0
    loss: Points = None  # type: ignore[assignment]
    sides: Sides | None = None
    answers: Any = None
    variant: Variant | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", NOTHING if self.loss is None else self.loss)


@dataclass(frozen=True, eq=False)
class Plan:
    size: Change
    fit: Change
    rest: Change  # 8 bits, and whatever else the build showed that the trials had not
    made: Made | None = None

    @property
    def speed_up(self) -> float:
        return self.size.speed_up * self.fit.speed_up * self.rest.speed_up

    @property
    def loss(self) -> Points:
        return self.size.loss + self.fit.loss + self.rest.loss


def at_worst(loss: Points) -> float:
    """The rule for the bound: the estimate and one standard error."""
    return float(np.nan_to_num(loss[0] + loss[1:].std(), nan=inf))


def search(workshop: Workshop, keeps_size: bool) -> Outcome:
    with blas_on_one_thread():
        return _Search(workshop, keeps_size).outcome()


class _Search:
    def __init__(self, workshop: Workshop, keeps_size: bool) -> None:
        self.workshop, options, original = workshop, workshop.options, workshop.original
        self.bound, self.goal, self.notes = options.max_loss, options.speed_up, list[str]()
        self.judge, answers = judge_for(original.subject, workshop.frames, workshop.split, options)
        self.clock = Clock(workshop.target, original.outcome.model, original.sample)
        self.sizes, self.fits = [Change(_named(workshop.frames.sides), answers=answers)], [Change("")]
        kept = min(ROUNDING_SHARE * (self.bound or 0), MOST_FOR_ROUNDING) * workshop.is_rounded
        self.rest = Change("8 bits" * workshop.is_rounded, loss=spread_points(kept, 0))
        self.tried, self.built = [Plan(self.sizes[0], self.fits[0], Change(""))], list[Plan]()
        self.refused: set[tuple[Change, Change]] = set()
        if not keeps_size and workshop.takes_image and self.judge.compares_sizes:
            self._try_sizes()
        elif not keeps_size:
            self.notes.append(
                "The input's size stays: only for classifiers and detectors of photographs is it searched."
            )
        if workshop.is_rounded:  # what 8 bits cost says how much is left for the rest
            self._build(self._best(self._plans()))
        plan = self._best(self._plans())
        try:
            if self.goal or self.holds(plan):
                self._try_fits(plan.size)
        except (OnnxrepError, Refusal) as cause:  # the sizes still stand
            self.notes.append(f"The search for other weights stopped, because {cause}.")

    def holds(self, plan: Plan) -> bool:
        return plan.speed_up >= self.goal if self.goal else at_worst(plan.loss) <= (self.bound or 0)

    def _best(self, plans: Sequence[Plan], tie: float = WORTH_A_STEP) -> Plan:
        """Or the nearest miss. A plan must be measurably faster to be worth more loss."""
        if not (holding := [each for each in plans if self.holds(each)]):
            return max(plans, key=lambda each: each.speed_up if self.goal else -at_worst(each.loss))
        enough = 0 if self.goal else max(each.speed_up for each in holding) / tie
        return min((each for each in holding if each.speed_up >= enough), key=lambda each: at_worst(each.loss))

    def _plans(self) -> list[Plan]:
        built = {(each.size, each.fit): each for each in self.built}
        pairs = (pair for pair in product(self.sizes, self.fits) if pair not in self.refused)
        return [built.get(pair) or Plan(*pair, self.rest) for pair in pairs]

    def _try_sizes(self) -> None:
        """The strides are not known, so the step between sizes doubles until the model takes them."""
        frames, misses, refusal = self.workshop.frames, 0, ""
        assert frames.sides
        last, step = frames.sides, 2 ** int(log(max(max(frames.sides) / 12, 1), 2))
        while misses < 2 and (sides := frames.next_smaller(last, step)):
            try:
                made = self.workshop.trial(sides)
                answers = self.judge.answers(made.subject)
            except OnnxrepError as error:
                step, refusal = 2 * step, str(error)
                continue
            speed_up = self.clock.speed_up(made.outcome.model, made.sample)
            self.sizes.append(size := Change(_named(sides), speed_up, self.judge.of_size(answers), sides, answers))
            self.tried.append(Plan(size, self.fits[0], Change("")))
            is_past = self.holds(self.tried[-1]) == bool(self.goal)
            misses = misses + 1 if is_past else 0
            misses += size.loss[0] > (RUINOUS if self.goal else 1 + 2 * (self.bound or 0))
            last = sides
        if len(self.sizes) == 1 and refusal:
            self.notes.append(f"The input's size stays, because no smaller one works: {refusal}")

    def _try_fits(self, size: Change) -> None:
        """Each trial is of the fit that, with any of the sizes, now promises the best plan."""
        workshop = self.workshop
        fits = Fits(workshop, workshop.trial(size.sides) if size.sides else workshop.original)
        self.notes += fits.notes
        forecast = Forecast(fits.candidates)
        count = forecast.count_for(FIRST_SAVING)
        while count and len(self.fits) <= MOST_FITS:
            taken = forecast.order[:count]
            made, gain = fits.tried(variant := fits.variant(taken))
            loss = self.judge.of_fit(size.answers, self.judge.answers(made.subject, held_out=True))
            self.fits.append(fit := Change(fits.in_words(taken), gain, loss, variant=variant))
            self.tried.append(Plan(size, fit, Change("")))
            forecast.add(count, gain, at_worst(loss))
            count = self._most_promising(forecast)

    def _most_promising(self, forecast: Forecast) -> int:
        """0 if no fit is worth a trial."""
        aim = WORTH_A_STEP if self.goal else 1  # so that the timing's error leaves the goal met
        counts = {Change("", gain / aim, spread_points(loss, 0)): count for count, gain, loss in forecast.untried()}
        if not (plans := [Plan(size, fit, self.rest) for size, fit in product(self.sizes, counts)]):
            return 0
        plan = self._best(plans, tie=1)
        return counts[plan.fit] if self._beats(plan, self._best(self._plans()), WORTH_A_STEP) else 0

    def _beats(self, plan: Plan, best: Plan, worth: float) -> bool:
        if not self.holds(best):
            return self.holds(plan) or bool(self.goal and plan.speed_up > worth * best.speed_up)
        if self.goal:
            return self.holds(plan) and at_worst(best.loss) - at_worst(plan.loss) > WORTH_IN_POINTS
        return self.holds(plan) and plan.speed_up > worth * best.speed_up

    def _build(self, plan: Plan) -> None:
        """What a trial has shown already is not measured again, as that would only add noise."""
        size, fit, is_rounded = plan.size, plan.fit, self.workshop.is_rounded
        try:
            made = self.workshop.finished(size.sides, fit.variant)
        except Refusal:  # at this size the graph is another
            self.refused.add((size, fit))
            return
        rest = Change("")
        if is_rounded or (fit.variant and not any((each.size, each.fit) == (size, fit) for each in self.tried)):
            loss = self.judge.of_fit(size.answers, self.judge.answers(made.subject, held_out=True))
            gain = self.clock.speed_up(made.outcome.model, made.sample, made.deployed) / size.speed_up
            rest = Change(self.rest.words, gain / fit.speed_up, loss - fit.loss)
            self.rest = rest if is_rounded else self.rest
        self.built.append(plan := Plan(size, fit, rest, made))
        self.tried = [each for each in self.tried if is_rounded or (each.size, each.fit) != (size, fit)] + [plan]

    def _chosen(self) -> Plan:
        most = MOST_ROUNDED_BUILDS if self.workshop.is_rounded else MOST_BUILDS
        while not (plan := self._best(self._plans())).made:
            if holding := [each for each in self.built if self.holds(each)]:
                best = self._best(holding)
                if not self._beats(plan, best, WORTH_A_BUILD) or len(self.built) >= most:
                    return best
            elif len(self.built) > most:
                return self._best(self.built)
            elif len(self.built) == most:  # the last try is the surest
                plans = self._plans()
                plan = max(plans, key=lambda each: each.speed_up if self.goal else -at_worst(each.loss))
                if plan.made:
                    return plan
            self._build(plan)
        return plan

    def outcome(self) -> Outcome:
        plan, frames = self._chosen(), self.workshop.frames
        assert plan.made
        report, figure = plan.made.outcome.report, self._point(plan, plan)
        report.trade = Trade(
            self.bound,
            self.goal,
            self.judge.measure,
            self.clock.source,
            self.clock.milliseconds,
            self._steps(plan),
            [self._point(each, plan) for each in self.tried],
        )
        notes, warnings = remarks_on(self.judge, plan.size.answers)
        report.notes += [*self.notes, *notes]
        report.warnings += [*self.workshop.warnings, *warnings]
        if plan.size.sides and frames.detail(plan.size.sides) < -SAME_SCALE and frames.enlargement > 1.05:
            report.warnings.append(
                f"the original enlarges these images {frames.enlargement:.2f} times, so on larger ones the smaller "
                "input may lose more"
            )
        if self.holds(plan):
            return plan.made.outcome
        if self.goal:
            nearest = f"the fastest is {figure.speed_up:.2f} times as fast, and loses {figure.loss:.1f} points"
            raise TooMuchDrift(f"nothing that was tried reaches --speed-up {self.goal:g}: {nearest}", report)
        raise TooMuchDrift(
            f"8 bits lose {figure.loss:.2f} ± {figure.error:.2f} points at best, which with that error is past "
            f"--max-loss {self.bound:g}; allow {np.ceil(10 * at_worst(plan.loss)) / 10:g}, or give more samples",
            report,
        )

    def _steps(self, plan: Plan) -> list[TradeStep]:
        size, frames, changes = plan.size, self.workshop.frames, []
        if size.sides:
            first, start = self.sizes[1], self.sizes[0]
            if first.sides and frames.detail(first.sides) >= -SAME_SCALE:
                changes.append(replace(start := first, words=f"the images' shape, {first.words}"))
            if size is not start:
                changes.append(
                    Change(f"a smaller input, {size.words}", size.speed_up / start.speed_up, size.loss - start.loss)
                )
        fit, rest = plan.fit, plan.rest
        changes += (
            [fit, rest] if rest.words else [Change(fit.words, fit.speed_up * rest.speed_up, fit.loss + rest.loss)]
        )
        return [TradeStep(each.words, each.speed_up, float(each.loss[0])) for each in changes if each.words]

    def _point(self, plan: Plan, chosen: Plan) -> TradePoint:
        words = ", ".join(filter(None, (plan.size.words, plan.fit.words, plan.rest.words))) or "the original"
        sides, loss = plan.size.sides or self.workshop.frames.sides, plan.loss
        return TradePoint(
            words, sides and list(sides), plan.speed_up, float(loss[0]), float(loss[1:].std()), plan is chosen
        )


def _named(sides: Sides | None) -> str:
    return f"{sides[1]}x{sides[0]}" if sides else ""
