"""From the scheduler's rows to the arrays that a step needs. All of this is host work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.kernels.interface import RowTable
from baton.scheduler.kinds import Window
from baton.scheduler.plan import Row, RowKind

PADDING = Row(
    request_id="",
    kind=RowKind.DECODE,
    offset=0,
    length=1,
    known=1,
    tokens=(0,),
    successors=(),
    produces=0,
    req_index=0,
    slot=None,
    new_pages=(),
    held_pages=0,
)


def is_decode(row: Row) -> bool:
    """To the kernels, so is a prompt's chunk of one token, unless it is the first."""
    return row.offset > 0 and row.known == 1


class PerToken(NamedTuple):
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    pages: NDArray[np.int64]
    window_pages: NDArray[np.int64]
    offsets: NDArray[np.int64]
    req_indices: NDArray[np.int64]
    """Of the request whose last sample is the token, or 0."""


@dataclass(frozen=True, slots=True)
class HostBatch:
    per_token: NDArray[np.int64]
    """A `PerToken`, packed so that one copy takes it to the device."""
    rows: RowTable
    window_rows: RowTable | None
    decodes: int
    static: bool
    width: int
    most_tokens: int
    plan: Sequence[Row]
    """The rows that it was made from."""


@dataclass(frozen=True, slots=True)
class BatchRecipe:
    """What another rank needs to make the same batch. Its size doesn't depend on the contexts."""

    rows: Sequence[Row]
    bucket: int | None
    width: int
    most_tokens: int
    per_token: NDArray[np.int64]

    @classmethod
    def of(cls, batch: HostBatch) -> "BatchRecipe":
        bucket = batch.decodes if batch.static else None
        return cls(batch.plan, bucket, batch.width, batch.most_tokens, batch.per_token)

    def make(self, batcher: "Batcher") -> HostBatch:
        batch = batcher.batch(self.rows, self.bucket, self.width, self.most_tokens)
        return replace(batch, per_token=self.per_token)


class Batcher:
    """Keeps each request's page table, so that a row costs the same however long its request is."""

    def __init__(
        self, max_rows: int, page_size: int, most_tokens: int, window: Window | None
    ) -> None:
        self._page_size, self._window = page_size, window
        self._tables = np.zeros((1 + max_rows, 1 + most_tokens // page_size), np.int32)
        self._window_tables = np.zeros(self._tables.shape, np.int32)

    def batch(
        self,
        rows: Sequence[Row],
        bucket: int | None,
        width: int = 1,
        most_tokens: int | None = None,
    ) -> HostBatch:
        """With a bucket, the rows are padded to it, for the static path.

        Above width 1, each row has that many tokens. Otherwise a row has only its known ones.
        """
        plan = rows
        if bucket is not None:
            rows = [*rows, *[PADDING] * (bucket - len(rows))]
        tokens: list[int] = []
        for row in rows:
            tokens += row.tokens or (0,)
            tokens += [0] * (width - 1)
            if row.new_pages:
                first = row.held_pages - len(row.new_pages)
                self._tables[row.req_index, first : row.held_pages] = row.new_pages
            if row.new_window_pages:
                first = row.window_end - len(row.new_window_pages)
                self._window_tables[row.req_index, first : row.window_end] = row.new_window_pages
        offsets, widths, req_indices, slots, sampled = np.array(
            [(r.offset, r.known, r.req_index, r.slot or 0, r.tokens is None) for r in rows],
            np.int32,
        ).T.copy()

        widths += width - 1
        starts = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(widths, out=starts[1:])
        lengths = offsets + widths
        used = -(-lengths // self._page_size)
        tables = self._tables[req_indices, : used.max()]
        tables *= np.arange(tables.shape[1]) < used[:, None]  # Drop what a past owner left.

        owners = np.repeat(np.arange(len(rows)), widths)
        positions = np.arange(len(tokens)) + (offsets - starts[:-1])[owners]
        index, place = np.divmod(positions, self._page_size)
        table = RowTable(starts, lengths, tables, slots)
        pages = window_pages = tables[owners, index]
        window_rows = None
        if self._window:
            window_pages = self._window_tables[req_indices[owners], index]
            skipped = np.maximum(0, offsets // self._page_size - self._window.reach)
            window_rows = self._window_rows(table, req_indices, skipped)
        columns = [tokens, positions, pages, window_pages, place, (req_indices * sampled)[owners]]
        return HostBatch(
            np.array(columns, np.int64),
            table,
            window_rows,
            decodes=len(rows) if bucket else sum(map(is_decode, rows)),
            static=bucket is not None,
            width=width,
            most_tokens=most_tokens or len(tokens),
            plan=plan,
        )

    def _window_rows(
        self, rows: RowTable, req_indices: NDArray[np.int32], skipped: NDArray[np.int32]
    ) -> RowTable:
        """Without their first `skipped` pages, so that a kernel's work doesn't grow with them."""
        lengths = rows.lengths - skipped * self._page_size
        used = -(-lengths // self._page_size)
        columns = np.arange(used.max())
        inside = columns < used[:, None]
        tables = self._window_tables[req_indices[:, None], (skipped[:, None] + columns) * inside]
        return RowTable(rows.starts, lengths, tables * inside, rows.slots)
