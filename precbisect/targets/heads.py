"""A detector's raw head: one row for each anchor, with its box and scores, and most rows background."""

from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array, is_float
from precbisect.targets.distance import MASK_MAGNITUDE
from precbisect.targets.structure import SCALE_GAP

_BOX = 4
# A table with no more columns and rows than these is a list of detections after NMS.
_WIDEST_LIST, _LONGEST_LIST = 8, 1000
# With fewer rows, a column's peak says little about its scale.
_FEWEST_ROWS = 16
# A row that scores under this is background.
LOWEST_SCORE = 0.1


class Head(NamedTuple):
    axis: int
    """The one that the rows lie along."""
    scales: Array
    scored_by: Array
    """The columns whose largest value is a row's score. With none, every row counts."""

    def scores(self, table: Array) -> Array:
        return np.asarray(
            table[:, self.scored_by].max(axis=1) if self.scored_by.size else np.ones(len(table))
        )


def find_head(output: Array, axis: int | None) -> Head | None:
    """If the output is `(batch, channels, anchors)` or `(batch, anchors, channels)`, as YOLO's are."""
    if output.ndim != 3 or not (output.size and is_float(output.dtype)):
        return None
    for rows in sorted({1, 2} if axis is None else {1, 2} & {axis}, key=lambda each: -output.shape[each]):
        count, width = output.shape[rows], output.shape[3 - rows]
        is_list = width <= _WIDEST_LIST and count <= _LONGEST_LIST and rows == 1
        if width > _BOX and count >= _FEWEST_ROWS and not is_list:
            table = np.moveaxis(output, rows, 1).reshape(-1, width).astype(np.float64)
            if head := _as_head(table, rows):
                return head
    return None


def _as_head(table: Array, axis: int) -> Head | None:
    table[~(np.abs(table) < MASK_MAGNITUDE)] = 0
    peaks = np.abs(table).max(axis=0)
    is_score = (table.min(axis=0) >= 0) & (peaks <= 1)
    if peaks[:_BOX].max() < SCALE_GAP and is_score[_BOX:].all():
        # Normalised boxes differ from scores only in that they are seldom near zero.
        is_score[:_BOX] = False
        if not np.median(table[:, _BOX]) < LOWEST_SCORE < np.median(table[:, :2]):
            return None
    elif not np.sort(peaks)[-_BOX] >= SCALE_GAP * np.median(np.sort(peaks)[:-_BOX]):
        return None
    columns = np.flatnonzero(is_score)
    if columns.size and np.median(table[:, columns[0]]) < LOWEST_SCORE < np.median(table[:, columns].max(1)):
        # Beside an objectness, every anchor names some class, even on background.
        columns = columns[:1]
    return Head(axis, np.where(is_score, 1.0, peaks), columns)
