"""The points of accuracy that a smaller input loses, and those that a fit loses on top of that.

A size is fitted to nothing, so all samples judge it. A fit is judged on the held-out ones. Moving a photograph by a few
pixels changes many answers and loses nothing, so without labels each is also seen shifted and mirrored, and that chance
averages out. For rknn, 8 bits are judged with Q and DQ in onnxruntime.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnxrep.budget.answers import Answers, Subject, answers_of, box_reader, class_count
from onnxrep.budget.frames import Frames
from onnxrep.datasets.classes import pair_classes
from onnxrep.datasets.dataset import truth_of
from onnxrep.datasets.read import read_dataset
from onnxrep.errors import OnnxrepError
from onnxrep.fit.agreement import CONFIDENT, FEWEST_TELLING, Baseline
from onnxrep.fit.calibration import Split
from onnxrep.fit.loss import Points, expected_ap50, lost_answers, mean_points, spread_points
from onnxrep.fit.samples import Samples
from onnxrep.heads.boxes import Boxes, areas, ious
from onnxrep.heads.head import class_names
from onnxrep.options import Options
from onnxrep.runtime.images import ImageSamples

MOST_JUDGED, MOST_VIEWS = 512, 4  # runs of the model for one figure without labels; and those of one sample
LEAST_SCORE = 0.1  # of a box that serves as a probable label
# A classifier is surer of its answers than it is right. This share of their loss was real for published models.
REAL_OF_ANSWERS = 0.65
SEES_MIRRORED = 0.7  # the share of its AP50 on a shifted image below which a mirror changes what is there, as letters
SMALL, FOUND = 0.05, 0.25  # of a photograph's longer side, which is COCO's 32 of 640; and a score


class Judge(Protocol):
    measure: str  # what its points are, in words
    compares_sizes: bool

    def answers(self, subject: Subject, held_out: bool = False) -> Any: ...

    def of_size(self, answers: Any) -> Points: ...

    def of_fit(self, unfitted: Any, held_out: Any) -> Points: ...


def judge_for(original: Subject, frames: Frames, split: Split, options: Options) -> tuple[Judge, Any]:
    """With the original's answers."""
    name = original.model.graph.inputs[0].name
    held_out = Samples(frames.samples, split.held_out, cached=True)
    baseline = Baseline(original.model, held_out, lambda batch: original.engine({name: batch}))
    judge: _ByOwnClasses | _ByOwnBoxes | _ByLabels
    if options.data is not None:
        judge = _ByLabels(original, frames, options)
    elif baseline.kind == "detector" and frames.sides:
        judge = _ByOwnBoxes(original, frames, split)
    elif baseline.kind == "classifier" and class_count(original.model) > 1:
        judge = _ByOwnClasses(original, frames, split)
    else:
        return _ByAgreement(baseline, original), None
    return judge, judge.original


class _Unlabelled:
    """The first `held` of `indices` are held out. They have `held_views` each, and all have at least `views`."""

    compares_sizes, finds_boxes = True, False

    def __init__(self, frames: Frames, split: Split, score: str) -> None:
        self.frames, self.indices = frames, [*split.held_out, *split.fitted][:MOST_JUDGED]
        self.held = min(len(split.held_out), MOST_JUDGED)
        most = MOST_VIEWS if frames.sides else 1
        self.views, self.held_views = (min(MOST_JUDGED // count, most) for count in (len(self.indices), self.held))
        self.measure = f"{score}, estimated without labels on {len(self.indices):,} samples"

    def answers(self, subject: Subject, held_out: bool = False) -> Answers:
        views = [(index, self.held_views) for index in self.indices[: self.held]]
        views += [(index, self.views) for index in self.indices[self.held :] if not held_out]
        return answers_of(subject, self.frames, views, self.finds_boxes)


class _ByOwnClasses(_Unlabelled):
    """A changed answer costs how much likelier the old one was."""

    def __init__(self, original: Subject, frames: Frames, split: Split) -> None:
        super().__init__(frames, split, "top-1 accuracy")
        self.original = self.answers(original)

    def of_size(self, answers: Answers) -> Points:
        lost = [lost_answers(before, after, (1,)) for before, after in zip(self.original, answers[: self.views])]
        return REAL_OF_ANSWERS * mean_points(np.mean(lost, 0))

    def of_fit(self, unfitted: Answers, held_out: Answers) -> Points:
        lost = [lost_answers(before[: self.held], after) for before, after in zip(unfitted, held_out)]
        return REAL_OF_ANSWERS * mean_points(np.mean(lost, 0))


class _ByOwnBoxes(_Unlabelled):
    """A size is judged against what the original finds in the mirror image, and a fit against the unfitted model.

    Where a mirror changes what is found, the labels come from the shifted image.
    """

    finds_boxes = True

    def __init__(self, original: Subject, frames: Frames, split: Split) -> None:
        super().__init__(frames, split, "AP50")
        found = answers_of(original, frames, [(index, MOST_VIEWS) for index in self.indices], finds_boxes=True)
        self.original = found
        if (sure := sum((each.scores > CONFIDENT).sum() for each in found[0][: self.held])) < FEWEST_TELLING:
            raise OnnxrepError(
                f"the model finds only {sure} confident boxes in the {self.held} samples that are held out, and a loss "
                f"cannot be told from under {FEWEST_TELLING}; give --calibrate more images that show its classes"
            )
        self._labels = [_probable(each) for each in found]
        by_mirror, by_shift = (_ap50(self._labels[view], found[0])[0] for view in (1, 2))
        self._every = 1 if by_mirror >= SEES_MIRRORED * by_shift else 2  # of the views, that count
        self._start = self._score(found)

    def _score(self, answers: Answers) -> Points:
        pairs = [(view, label) for view in range(self.views) for label in range(MOST_VIEWS)]
        if self._every == 1:
            pairs = [(view, label) for view, label in pairs if (view - label) % 2]
        else:
            pairs = [(view, label) for view, label in pairs if view != label and view % 2 == label % 2 == 0]
        return np.mean([_ap50(self._labels[label], answers[view]) for view, label in pairs], 0)

    def of_size(self, answers: Answers) -> Points:
        return self._start - self._score(answers)

    def of_fit(self, unfitted: Answers, held_out: Answers) -> Points:
        losses = []
        for before, after in list(zip(unfitted, held_out))[:: self._every]:
            labels = _probable(before := before[: self.held])
            losses.append(_ap50(labels, before) - _ap50(labels, after))
        return np.maximum(np.mean(losses, 0), 0)


def _probable(answers: Sequence[Boxes]) -> list[Boxes]:
    """The chance of a box is the square of its score.

    With the score itself, a crowd of faint boxes counts, and these come and go with any change. Against a stronger
    model's labels, the share of AP50 that was really lost was then about the share that is lost against these.
    """
    found = (boxes.only(boxes.scores > LEAST_SCORE).with_area() for boxes in answers)
    return [boxes._replace(scores=boxes.scores**2) for boxes in found]


def _ap50(labels: Sequence[Boxes], found: Sequence[Boxes]) -> Points:
    """A box in a letterbox's border is no mistake here, or a new shape would seem to gain by having none."""
    return expected_ap50(labels, [boxes.with_area() for boxes in found])


class _ByLabels:
    compares_sizes = True

    def __init__(self, original: Subject, frames: Frames, options: Options) -> None:
        if not isinstance(like := frames.samples, ImageSamples):
            raise OnnxrepError("--data is fed as the images of --calibrate are, so that must be a folder of them")
        dataset, model = read_dataset(Path(options.data or ""), None), original.model
        reader = box_reader(model) if dataset.task == "detection" else None
        if not reader and class_count(model) < 2:
            raise OnnxrepError("--data is a folder for each class, but the model is not a classifier")
        names = (reader and reader.names) or class_names(model)
        pairing = pair_classes(
            dataset, reader.classes if reader else class_count(model), names, names if options.classes else ()
        )
        own = np.full(len(dataset.names), -1)
        own[list(pairing.labels)] = list(pairing.labels.values())
        samples = [each for each in dataset.samples if reader or own[each.labels[0]] >= 0]
        self.frames = Frames(
            ImageSamples([each.path for each in samples], like.form, like.fit, like.crop), frames.channel_axis
        )
        self.indices, self.finds_boxes = range(len(samples)), bool(reader)
        self.original = self.answers(original)
        self.measure = f"{'AP50' if reader else 'top-1 accuracy'} on the {len(samples):,} labelled images"
        self.warnings, self._labels = pairing.warnings, list[Any]()
        if shared := len({each.path.resolve() for each in samples} & {each.resolve() for each in like.paths}):
            self.warnings.append(f"{shared:,} images of --data are in --calibrate too, which flatters what is fitted")
        for index, sample in enumerate(samples):
            if reader:
                truth = truth_of(sample, self.frames.photograph(index), own)
                self._labels.append(Boxes(truth[0], np.ones(len(truth.labels)), truth.labels).only(~truth.crowds))
            else:
                self._labels.append(own[sample.labels[0]])

    def answers(self, subject: Subject, held_out: bool = False) -> Answers:
        return answers_of(subject, self.frames, [(index, 1) for index in self.indices], self.finds_boxes)

    def _accuracy(self, answers: Answers) -> Points:
        if self.finds_boxes:
            return expected_ap50(self._labels, answers[0], are_sure=True)
        return mean_points(answers[0].argmax(1) == self._labels)

    def of_size(self, answers: Answers) -> Points:
        return self.of_fit(self.original, answers)

    def of_fit(self, unfitted: Answers, held_out: Answers) -> Points:
        return self._accuracy(unfitted) - self._accuracy(held_out)


class _ByAgreement:
    """For masks, embeddings and the rest, whose accuracy has no one measure."""

    compares_sizes = False

    def __init__(self, baseline: Baseline, original: Subject) -> None:
        self._baseline, self._own = baseline, baseline.agreement(original.model)
        self.measure = f"{self._own.measure} against the original, on {self._own.samples:,} held-out samples"

    def answers(self, subject: Subject, held_out: bool = False) -> Points:
        name = subject.model.graph.inputs[0].name
        found = self._baseline.agreement(lambda batch: subject.engine({name: batch}), subject.model)
        loss, margin = np.nan_to_num(found.loss, nan=1, posinf=1), np.nan_to_num(found.margin)
        return spread_points(100 * float(loss), 50 * float(margin))

    def of_size(self, answers: Any) -> Points:
        return spread_points(0, 0)

    def of_fit(self, unfitted: Any, held_out: Points) -> Points:
        return held_out


def remarks_on(judge: Judge, answers: Any) -> tuple[list[str], list[str]]:
    """Notes and warnings on the chosen size. An average hides that a smaller input loses the small objects first."""
    warnings = judge.warnings if isinstance(judge, _ByLabels) else []
    if not isinstance(judge, _ByOwnBoxes | _ByLabels) or not judge.finds_boxes or answers is judge.original:
        return [], warnings
    are_small, are_found = [], []
    for index, before, after in zip(judge.indices, judge.original[0], answers[0]):
        before, after = before.only(before.scores > CONFIDENT), after.only(after.scores > FOUND)
        if len(before.scores):
            same = (ious(before.corners, after.corners) >= 0.5) & np.equal.outer(before.labels, after.labels)
            are_small += list(np.sqrt(areas(before.corners)) < SMALL * max(judge.frames.photograph(index)))
            are_found += list(same.any(1))
    found, is_small = np.array(are_found, bool), np.array(are_small, bool)
    small, others = found[is_small], found[~is_small]
    note = (
        f"At that size it still finds {small.sum():,} of the original's {len(small):,} confident small boxes, and "
        f"{others.sum():,} of its {len(others):,} others."
    )
    if len(small) >= FEWEST_TELLING // 2 and len(others) and small.mean() < others.mean() - 0.1:
        warnings = [
            *warnings,
            f"the new size misses {1 - small.mean():.0%} of the small objects; --input-shape fixes a size",
        ]
    return [note], warnings
