"""A `Tile` on the Triton back ends: rows that are held in registers, or streamed through them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import LOWEST, Chunk, MaskedOperand, Values, no_terms
from jaxfused._kernels.row import unfused
from jaxfused._kernels.tiles.machine import FAST_EXP2, Arithmetic, Mask, both, loop
from jaxfused._kernels.tiles.rows import RegisterChunk, Rows, below, iota, round_up
from jaxfused._kernels.tiles.tiling import VECTOR, Tiling
from jaxfused._kernels.types import Index, Scalar

Terms = Callable[[RegisterChunk], Values]
Logits = Callable[[RegisterChunk], jax.Array]
# Takes some peaks and the sums that are relative to them, and then as many higher peaks. It gives
# the sums relative to those.
Move = Callable[..., Values]


def total(values: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, values)


def row_sum(values: jax.Array) -> jax.Array:
    return values.sum(-1, keepdims=True, dtype=values.dtype)


def row_sums(values: Values, warps: int) -> Values:
    """Each value's row sums. Two are reduced together, which spares barriers between warps."""
    if len(values) != 2 or warps == 1:
        return list(map(row_sum, values))
    pairs = jnp.stack(jnp.broadcast_arrays(*values), -1)
    return jnp.unstack(pairs.sum(1, keepdims=True), axis=-1)


def rescaled(exp_sums: Values, count: int, factor: jax.Array) -> Values:
    """The sums that follow a peak, with the first `count` moved to a higher one by `factor`."""
    _, *sums = exp_sums
    return [value * factor for value in sums[:count]] + sums[count:]


def recentred(
    moments: Values, peak: jax.Array, mass_of: Callable[[jax.Array], jax.Array]
) -> Values:
    """The two sums of `Tile.moments`, moved from their own peak to a higher `peak`."""
    gap = jnp.maximum(moments[0] - peak, LOWEST)
    factor = mass_of(gap)
    mass = moments[1] * factor
    return [mass, moments[2] * factor + mass * gap]


def recentred_pair(
    pair: Values, *peaks: jax.Array, mass_of: Callable[[jax.Array], jax.Array]
) -> Values:
    """The sums of `Tile.paired_sums`, moved from their own two peaks to higher `peaks`."""
    gaps = [own - peak for own, peak in zip(pair, peaks, strict=False)]
    factors = list(map(mass_of, gaps))
    # If only one of these products were fused into its sum, equal operands could come apart.
    masses = [unfused(mass * factor) for mass, factor in zip(pair[2:], factors, strict=False)]
    leads = (lead * factors[0] + masses[0] * (gaps[0] - gaps[1]) for lead in pair[4:])
    return [*masses, *(jnp.where(masses[0] != 0, lead, 0) for lead in leads)]


def _row_peak(*groups: jax.Array) -> jax.Array:
    peak = functools.reduce(jnp.maximum, (group.max(-1, keepdims=True) for group in groups))
    return jnp.where(peak > LOWEST, peak, LOWEST)


def _totals(groups: Iterable[Iterable[jax.Array]]) -> list[jax.Array]:
    """The sum of the groups' first values, the sum of their second values, and so on."""
    return [total(values) for values in zip(*groups, strict=True)]


def _inside(terms: Terms) -> Terms:
    def masked(chunk: RegisterChunk) -> Values:
        return [t if chunk.inside is None else jnp.where(chunk.inside, t, 0) for t in terms(chunk)]

    return masked


class RegisterTile(Arithmetic):
    """The columns that one program covers in `rows`: span number `span`, or from `first` on."""

    call: RowCall

    def __init__(
        self, rows: Rows, tiling: Tiling, span: Index = 0, first: Index | None = None
    ) -> None:
        super().__init__(rows.machine, rows.call)
        self.rows, self.tiling, self.span = rows, tiling, span
        self.width = rows.call.width * rows.call.row.shards
        self.has, self.load = rows.has, rows.load
        self._first = span * tiling.span if first is None else first
        # How far any tile of this launch can go.
        self._reach = tiling.spans * tiling.span + (0 if first is None else self.call.width)
        # Only the first span of a row stores the row's statistics and takes its edges.
        self._leads: Mask = None if tiling.spans == 1 else jnp.full((1, 1), span) == 0
        self._skip: jax.Array | None = None
        self._edges: list[RegisterChunk] = []
        if tiling.realigned:
            self._realign()
        self._held = self._step(0) if tiling.steps == 1 else []
        # For each result that is summed over rows in registers, this tile's terms, chunk by chunk.
        self.summands: dict[str, list[jax.Array]] = {}

    def _realign(self) -> None:
        """Cover each row with whole 16-byte vectors, and one small chunk for its ragged ends."""
        name = next(filter(self.call.is_full_size, self.call.arrays))
        start = self.rows.start(name)
        self._skip = skip = jnp.int32(round_up(start, VECTOR) - start)
        self._length = round_up(self.call.width - skip - (VECTOR - 1), VECTOR)
        lanes = iota(2 * VECTOR)
        columns = jnp.where(lanes < VECTOR, lanes, skip + self._length + lanes - VECTOR)
        inside = columns < jnp.where(lanes < VECTOR, skip, self.call.width)
        self._edges = [RegisterChunk(self.rows, columns, both(inside, self._leads))]

    def _step(self, step: Index, rereads: bool = False) -> list[RegisterChunk]:
        tiling, chunks = self.tiling, []
        if tiling.cuts:
            lanes = iota(tiling.chunk)
            return [
                RegisterChunk(self.rows, first + lanes, below(lanes, length, tiling.chunk))
                for first, length in tiling.cuts
            ]
        for number in range(tiling.chunks):
            lanes = (
                self._first + (step * tiling.chunks + number) * tiling.chunk + iota(tiling.chunk)
            )
            reach = self._reach - (tiling.chunks - 1 - number) * tiling.chunk
            if self._skip is None:
                inside = below(lanes, self.call.width, reach)
            else:
                inside = None if reach <= self.call.width - 2 * VECTOR else lanes < self._length
            chunks.append(RegisterChunk(self.rows, lanes, inside, self._skip, rereads))
        return chunks

    @property
    def chunks(self) -> list[RegisterChunk]:
        """The chunks of a tile that stays in registers."""
        return self._held + self._edges

    def pick(self, name: str, at: str) -> jax.Array:
        column = self.load(at)
        return self.load(name, column, (column >= 0) & (column < self.width))

    def scaled_exp(self, scale: Scalar, x: jax.Array) -> jax.Array:
        """`exp(scale * x)`, with no more work for each element than `exp` has."""
        if self.call.main.dtype.itemsize == 2:
            return self.instruction(FAST_EXP2, x * (scale * math.log2(math.e)))
        return jnp.exp(x * scale)

    def sums(self, terms: Terms) -> Values:
        terms = _inside(terms)

        def add(chunks: list[RegisterChunk]) -> list[jax.Array]:
            return _totals(map(terms, chunks))

        def step(number: Index, lanes: list[jax.Array]) -> list[jax.Array]:
            return _totals([lanes, add(self._step(number))])

        # Lanes are summed across only once, at the end, since that takes shuffles and barriers.
        if self._held:
            lanes = add(self._held)
        else:
            lanes = loop(self.tiling.steps, step, self._zeros(self._count(terms)))
        warps = self.tiling.warps if self.rows.count == 1 else 1
        return _totals([row_sums(lanes, warps), *(map(row_sum, terms(e)) for e in self._edges)])

    def exp_sums(
        self,
        logits: Callable[[RegisterChunk], jax.Array],
        weights: Terms = no_terms,
        plain: Terms = no_terms,
        *,
        cheap: bool = False,
    ) -> Values:
        logits, plain = functools.cache(logits), _inside(plain)

        def terms(chunk: RegisterChunk, peak: jax.Array) -> Values:
            mass = self.exp(logits(chunk) - peak, cheap)
            weighted = (jnp.where(mass != 0, mass * weight, 0) for weight in weights(chunk))
            return [mass, *weighted, *plain(chunk)]

        scaled = 0 if self._held else 1 + self._count(weights)

        def move(lanes: Values, peak: jax.Array) -> Values:
            return rescaled(lanes, scaled, self.exp(lanes[0] - peak, cheap))

        return self._under_peaks([logits], terms, move, lambda: scaled + self._count(plain))

    def moments(self, logits: Callable[[RegisterChunk], jax.Array], scale: Scalar) -> Values:
        logits, mass_of = functools.cache(logits), functools.partial(self.scaled_exp, scale)

        def terms(chunk: RegisterChunk, peak: jax.Array) -> Values:
            gap = logits(chunk) - peak
            mass = mass_of(gap)
            return [mass, mass * jnp.maximum(gap, LOWEST)]  # 0 times -inf is NaN.

        move = functools.partial(recentred, mass_of=mass_of)
        return self._under_peaks([logits], terms, move, lambda: 2)

    def paired_sums(self, first: str, second: str, scale: float, *, lead: bool = False) -> Values:
        pair = [MaskedOperand(first), MaskedOperand(second)]

        def mass_of(gap: jax.Array) -> jax.Array:
            return self.exp2(gap * scale)

        def terms(chunk: RegisterChunk, *peaks: jax.Array) -> Values:
            gaps = [logits(chunk) - peak for logits, peak in zip(pair, peaks, strict=True)]
            masses = list(map(mass_of, gaps))
            if not lead:
                return masses
            return [*masses, masses[0] * jnp.where(masses[0] != 0, gaps[0] - gaps[1], 0)]

        move = functools.partial(recentred_pair, mass_of=mass_of)
        return self._under_peaks(pair, terms, move, lambda: 3 if lead else 2)

    def _under_peaks(
        self,
        of: Sequence[Logits],
        terms: Callable[..., Values],
        move: Move,
        count: Callable[[], int],
    ) -> Values:
        """The peaks `of` some logits, and then the `count()` sums of `terms(chunk, *peaks)`."""

        def under(peaks: Values, chunks: list[RegisterChunk]) -> list[jax.Array]:
            return _totals(terms(chunk, *peaks) for chunk in chunks)

        def highest(chunks: list[RegisterChunk]) -> Values:
            return [functools.reduce(jnp.maximum, map(logits, chunks)) for logits in of]

        def of_rows(lanes: Values) -> Values:
            pairs = zip(lanes, of, strict=False)
            return [_row_peak(own, *map(logits, self._edges)) for own, logits in pairs]

        def step(number: Index, lanes: list[jax.Array]) -> list[jax.Array]:
            """Online softmax: each lane rescales its sums when its own peak rises."""
            chunks = self._step(number)
            peaks = list(map(jnp.maximum, lanes, highest(chunks)))
            return [*peaks, *_totals([move(lanes, *peaks), under(peaks, chunks)])]

        if self._held:
            peaks = of_rows(highest(self._held))
            sums: Values = under(peaks, self._held)
        else:
            zeros = self._zeros(count())
            lanes = loop(self.tiling.steps, step, [zeros[0] + LOWEST] * len(of) + zeros)
            peaks = of_rows(lanes)
            sums = move(lanes, *peaks)
        groups = [sums, *(under(peaks, [edge]) for edge in self._edges)]
        return [*peaks, *_totals(map(row_sum, group) for group in groups)]

    def recall(self, logits: Callable[[Chunk], jax.Array], chunk: Chunk) -> jax.Array:
        return logits(chunk)  # The compiler finds them, and their exponentials, in registers.

    def _count(self, terms: Terms) -> int:
        return len(terms(self._step(0)[0]))  # The loads that this traces are dead code.

    def _zeros(self, count: int) -> list[jax.Array]:
        return [jnp.zeros((self.rows.count, self.tiling.chunk), jnp.float32)] * count

    def store(self, results: Callable[[RegisterChunk], Arrays]) -> None:
        def store(chunks: list[RegisterChunk]) -> None:
            # All loads come first: the compiler will not move one above a store.
            for chunk, named in [(chunk, results(chunk)) for chunk in chunks]:
                self.put(chunk, named)

        if self.tiling.reloads:
            for chunk in self._step(0, rereads=True):
                store([chunk])
            return
        if not self._held:
            last = self.tiling.steps - 1
            # The loop runs backwards, to begin with the columns that are still in the L2 cache.
            loop(last + 1, lambda number, _: store(self._step(last - number, rereads=True)), None)
        store(self.chunks)

    def put(self, chunk: RegisterChunk, results: Arrays) -> None:
        """Store one chunk of the results, or add it to their sums over rows."""
        for name, values in results.items():
            if name in self.call.sums.names and self.rows.layout.accumulates:
                exist = self.rows.exist
                values = values if exist is None else jnp.where(exist, values, 0)
                if self.tiling.partials:
                    self.summands.setdefault(name, []).append(values)
                else:
                    chunk.store_sum(name, values)
            elif self.has(name):
                chunk.store(name, values)

    def store_per_row(self, **results: Scalar) -> None:
        for name, values in results.items():
            if self.has(name):
                self.rows.store(name, values, mask=self._leads)

    def store_at(self, name: str, columns: jax.Array, values: jax.Array, mask: Mask) -> None:
        """Store at those `columns` that are this program's, in a tile that is not realigned."""
        columns -= self.rows.first_column()
        if self.tiling.spans > 1 or self.call.row.across:
            end = jnp.minimum(self._first + self.tiling.span, self.call.width)
            mask = both(mask, (columns >= self._first) & (columns < end))
        self.rows.store(name, values, columns, mask)
