"""Attention, a block of queries at a time, with a running softmax. The scores never all exist.

Each lane is one query. So the softmax needs no work across lanes, and keys and values are only ever
broadcast, which suits any size of head. A block of queries meets the keys a block at a time:

    scores = keys @ queries.T       then the formula, and each query's highest score so far
    weights = exp(scores - highest)
    sums = sums * exp(earlier highest - highest) + values.T @ weights

The sum of the weights is kept likewise, and divides the sums at the end. This is the method of
FlashAttention (Dao et al., 2022).
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from evo.compiler.codegen.arrays import StridedArray
from evo.compiler.codegen.conversions import encode
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import F32, Vector, concatenate, transpose, vector_type
from evo.compiler.encodings import Encoding
from evo.compiler.expressions import RESULT
from evo.compiler.kernels.functions import exp_of_negative
from evo.compiler.kernels.micro_kernels import Tile, choose_micro_kernel, even_part, most_rows
from evo.compiler.kernels.output import Formula, Output
from evo.compiler.operations import Attention
from evo.compiler.target import L1_BYTES

_LOWEST = float(np.finfo(np.float32).min)  # not -inf, since -inf less -inf is NaN
_PREFETCHED_KEYS = 8
_SCORE_BYTES = L1_BYTES * 3 // 4  # for one block of queries and keys


def emit(kernel: Kernel, operation: Attention) -> None:
    _Attention(kernel, operation).emit()


def _round_up(size: int, step: int) -> int:
    return size + -size % step


class _Attention:
    def __init__(self, kernel: Kernel, operation: Attention) -> None:
        self.kernel, self.output, self.operation = kernel, Output(kernel, operation), operation
        self.queries, self.keys, self.values = map(kernel.bind, operation.inputs)
        self.formula = Formula(kernel, operation.scores.change_views(lambda x: x.move_axis(-1, -2)))
        self.lanes, self.per_word = lanes, per_word = kernel.target.lanes, operation.dot.per_lane
        *self.heads, self.query_count, self.depth = self.queries.shape
        self.key_count, self.width = self.values.shape[-2:]
        self.words = math.ceil(self.depth / per_word)  # in a query or a key

        # Many queries go three vectors at a time, so that their sums stay in the first cache.
        columns = self.query_count if self.query_count <= 4 * lanes else 3 * lanes
        micro = choose_micro_kernel(
            kernel.target, self.key_count, columns, self.words, operation.dot
        )
        most = most_rows(kernel.target, micro.vectors, micro.dot)
        self.scoring, self.mixing = micro, micro._replace(rows=even_part(self.width, most))
        step = math.lcm(micro.rows, per_word)
        self.padded_keys = _round_up(self.key_count, step)
        self.block = step * even_part(
            self.padded_keys // step, _SCORE_BYTES // (4 * step * micro.columns)
        )
        self.blocks = math.ceil(self.padded_keys / self.block)

        rows, words = self.blocks * self.block, _round_up(self.words, lanes)
        self.sum_rows = _round_up(self.width, self.mixing.rows)
        columns = _round_up(self.sum_rows, lanes)
        self.packed_keys = kernel.scratch(rows, words)
        self.packed_values = kernel.scratch(rows // per_word, columns)
        # In these, each column is a query.
        self.packed_queries = kernel.scratch(words, micro.columns)
        self.scores = kernel.scratch(self.block, micro.columns)  # and then the packed weights
        self.sums = kernel.scratch(columns, micro.columns)
        self.highest, self.total, self.decay = (kernel.scratch(micro.columns) for _ in range(3))

    def emit(self) -> None:
        kernel, columns = self.kernel, self.scoring.columns
        for *head, number in kernel.parallel(*self.heads, math.ceil(self.query_count / columns)):
            for _ in kernel.when(kernel.is_first_of_run(number)):
                for row in kernel.loop(self.padded_keys // self.per_word):
                    self._pack_keys_and_values(head, row)
            for first, part in self._vectors_of(number):
                self._start(head, first, part)
            for queries in kernel.block(number, self.query_count, columns):
                for block in kernel.loop(self.blocks):
                    self._attend(head, queries, block)
            for first, part in self._vectors_of(number):
                self._finish(head, first, part)

    def _vectors_of(self, block: Index) -> Iterator[tuple[Index, Lanes]]:
        """Loop over a block of queries, giving each vector's first query and its columns."""
        for vector in self.kernel.loop(self.scoring.vectors):
            start = vector * self.lanes
            for first in self.kernel.within(
                block * self.scoring.columns + start, 0, self.query_count
            ):
                yield first, Lanes(start, self.lanes)

    def _keys_of(
        self, block: Index, step: int, carried: list[Vector] | None = None
    ) -> Iterator[Index]:
        """Count the groups of `step` keys in a block. The last block may have fewer."""
        most = self.block // step
        return self.kernel.loop_at_most(block * -most - (-self.key_count // step), most, carried)

    def _pack_keys_and_values(self, head: Sequence[Index], row: Index) -> None:
        """Copy the keys that share a word of values. Padding repeats a key, with values of zero."""
        kernel, lanes = self.kernel, self.lanes
        places = [row * self.per_word + n for n in range(self.per_word)]
        keys = [kernel.clamp(place, self.key_count) for place in places]
        for place, (key, _) in zip(places, keys, strict=True):
            for words, channels in self._channel_runs():
                packed = self._load_words(self.keys, (*head, key), channels, _PREFETCHED_KEYS)
                self.packed_keys[place, Lanes(words.start, lanes)] = packed

        for part in kernel.blocks(self.width, lanes):
            loaded = [
                self._load(self.values, (*head, key), part, _PREFETCHED_KEYS).zero_unless(is_real)
                for key, is_real in keys
            ]
            self.packed_values[row, Lanes(part.start, lanes)] = self._interleave(loaded)

    def _start(self, head: Sequence[Index], first: Index, columns: Lanes) -> None:
        """Pack one vector of queries, and clear what is kept for them."""
        kernel, lanes = self.kernel, self.lanes
        queries = [kernel.clamp(first + n, self.query_count)[0] for n in range(lanes)]
        for part, channels in self._channel_runs():
            rows = [
                self._load_words(self.queries, (*head, query), channels, self.scoring.columns)
                for query in queries
            ]
            for n, words in enumerate(transpose(rows)[: part.count]):
                self.packed_queries[part.start + n, columns] = words
        for row in kernel.loop(self.sum_rows):
            self.sums[row, columns] = kernel.number(0)
        self.total[columns,] = kernel.number(0)
        self.highest[columns,] = kernel.number(_LOWEST)

    def _attend(self, head: Sequence[Index], queries: Lanes, block: Index) -> None:
        """Add one block of keys to the sums of one block of queries."""
        kernel, parts = (
            self.kernel,
            split_lanes(0, _round_up(queries.count, self.lanes), self.lanes),
        )
        for tile in self._keys_of(block, self.scoring.rows):
            self._score(block * self.block, tile * self.scoring.rows, parts)

        self._weigh(block, parts, self._find_highest(head, queries, block, parts))
        for tile in kernel.loop(self.sum_rows // self.mixing.rows):
            self._mix(block, tile * self.mixing.rows, parts)

    def _find_highest(
        self, head: Sequence[Index], queries: Lanes, block: Index, parts: list[Lanes]
    ) -> list[Vector]:
        """Apply the formula to the scores, and return each query's highest so far."""
        highest = [self.highest[part,] for part in parts]
        for row in self._keys_of(block, 1, highest):
            scores = [self.scores[row, part] for part in parts]
            if self.operation.scores != RESULT:
                key, _ = self.kernel.clamp(block * self.block + row, self.key_count)
                for n, real in enumerate(split_lanes(*queries, self.lanes)):
                    score = scores[n].pick(range(real.width))
                    [score] = self.formula.evaluate([(*head, key, real)], [score])
                    self.scores[row, parts[n]] = scores[n] = score.resized(self.lanes)
            highest[:] = [x.where(">", top, x, top) for x, top in zip(scores, highest, strict=True)]
        return highest

    def _weigh(self, block: Index, parts: list[Lanes], highest: list[Vector]) -> None:
        """Replace the scores by packed weights, and find how much the earlier ones shrink."""
        kernel, totals = self.kernel, []
        for part, top in zip(parts, highest, strict=True):
            self.decay[part,] = decay = exp_of_negative(self.highest[part,] - top)
            self.highest[part,] = top
            totals.append(self.total[part,] * decay)
        if self.key_count % self.per_word:  # the key that fills the last word gets no weight
            for row in kernel.within(block * -self.block + self.key_count, 0, self.block):
                for part in parts:
                    self.scores[row, part] = kernel.number(-math.inf)
        for row in self._keys_of(block, self.per_word, totals):
            rows = [row * self.per_word + n for n in range(self.per_word)]
            gaps = [
                self.scores[n, x] - top for x, top in zip(parts, highest, strict=True) for n in rows
            ]
            # One long vector interleaves the chains of dependent instructions.
            weights = exp_of_negative(concatenate(gaps), self.per_word > 1).split(self.lanes)
            for n, part in enumerate(parts):
                own = weights[n * len(rows) :][: len(rows)]
                totals[n] += sum(own[1:], own[0])
                self.scores[row, part] = self._interleave(own)
        for part, total in zip(parts, totals, strict=True):
            self.total[part,] = total

    def _score(self, first_key: Index, top: Index, parts: list[Lanes]) -> None:
        kernel, rows = self.kernel, range(self.scoring.rows)
        cells = [(top + row, part) for row in rows for part in parts]
        tile = Tile(self.scoring, [kernel.number(0, self.lanes)] * len(cells))
        tile.multiply(
            kernel.loop(self.words, tile),
            lambda row, word: self.packed_keys[first_key + top + row, word],
            lambda word: [self.packed_queries[word, part] for part in parts],
        )
        for cell, total in zip(cells, tile, strict=True):
            self.scores[cell] = total

    def _mix(self, block: Index, top: Index, parts: list[Lanes]) -> None:
        cells = [(top + row, part) for row in range(self.mixing.rows) for part in parts]
        decays = {part: self.decay[part,] for part in parts}
        tile = Tile(self.mixing, [self.sums[row, part] * decays[part] for row, part in cells])
        first_row = block * (self.block // self.per_word)
        tile.multiply(
            self._keys_of(block, self.per_word, tile),
            lambda row, step: self.packed_values[first_row + step, top + row],
            lambda step: [self.scores[step, part] for part in parts],
        )
        for cell, total in zip(cells, tile, strict=True):
            self.sums[cell] = total

    def _finish(self, head: Sequence[Index], first: Index, columns: Lanes) -> None:
        """Divide one vector of queries' sums by their weights, and store them."""
        kernel, lanes, total = self.kernel, self.lanes, self.total[columns,]
        scale, rows = 1 / total, kernel.scratch(lanes, lanes)
        for part in kernel.blocks(self.width, lanes):
            means = [self.sums[part.start + n, columns] * scale for n in range(part.count)]
            if self.operation.zeroed == "masked":
                means = [total.where("==", 0, 0, x) for x in means]
            elif self.operation.zeroed == "nan":
                means = [total.where(">", 0, x, 0) for x in means]
            for n, row in enumerate(transpose([*means, *[total] * (lanes - part.count)])):
                rows[n, Lanes(0, lanes)] = row
            for lane in kernel.loop(lanes):
                for query in kernel.within(first + lane, 0, self.query_count):
                    self.output.store([(*head, query, part)], [rows[lane, Lanes(0, part.width)]])

    def _channel_runs(self) -> Iterator[tuple[Lanes, Lanes]]:
        """Loop over a query or a key, giving a vector of words and the channels that fill it."""
        length = self.lanes * self.per_word
        full, rest = divmod(self.depth, length)
        for number in self.kernel.loop(full):
            yield Lanes(number * self.lanes, self.lanes), Lanes(number * length, length)
        if rest:
            first = full * self.lanes
            yield Lanes(first, self.words - first), Lanes(full * length, rest)

    def _load(self, array: StridedArray, row: Sequence[Index], part: Lanes, ahead: int) -> Vector:
        """Load a whole vector, padded with zeros, and ask for the same one some rows ahead."""
        array.prefetch_beyond((*row, part), -2, ahead)
        return array[*row, part].padded(part.count, self.lanes, 0)

    def _load_words(
        self, array: StridedArray, row: Sequence[Index], channels: Lanes, ahead: int
    ) -> Vector:
        """Load part of a query or a key as a whole vector of words, padded with zeros."""
        parts = split_lanes(*channels, self.lanes)
        loaded = [self._load(array, row, part, ahead) for part in parts]
        loaded += [self.kernel.number(0, self.lanes)] * (self.per_word - len(parts))
        return self._as_words(loaded, range(self.lanes * self.per_word))

    def _interleave(self, vectors: Sequence[Vector]) -> Vector:
        """Make each lane a word with that lane of every vector."""
        order = [n * self.lanes + lane for lane in range(self.lanes) for n in range(self.per_word)]
        return self._as_words(vectors, order)

    def _as_words(self, vectors: Sequence[Vector], order: Sequence[int]) -> Vector:
        if self.per_word == 1:
            return vectors[0]
        narrow = concatenate([encode(x, Encoding(self.operation.dot.inputs)) for x in vectors])
        words = self.kernel.code.bitcast(narrow.pick(order).value, vector_type(F32, self.lanes))
        return Vector(self.kernel, words)
