"""Exact sampling without a sort.

A first launch fills the card and reads the logits once, for the peak and the mass of each block of
a row. In the last, one program a row draws a block and then a column of it. Options cost passes
over the live blocks, those whose peak is above a floor: top-k bisects for its floor, and top-p and
min-p reject a draw that they do not keep, raise the floor to it and draw again.

Under top-p without top-k all blocks may be live. One program's pass over a wide row is slow, and a
batch waits for the row with the most rejections. So two launches in between make each row's first
few draws, the candidates, and test them with the whole card.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Declaration, RowCall, Types, always
from jaxfused._kernels.tiles.grid import program_number
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine
from jaxfused._kernels.tiles.tile import row_sum, total
from jaxfused._ops.sampling import rules
from jaxfused._ops.sampling.kernels.blocks import (
    CANDIDATES,
    MOST_COLUMNS,
    BlockedRow,
    Blocking,
    LiveBlocks,
    Parts,
    count_of,
    sum_above,
    survey,
    survey_above,
)

# Each rejection leaves a uniform share of the mass at most, so a row takes about ln(width) attempts
# at worst, and this many with a chance below 1e-50. It only makes sure that the loop ends.
_MOST_ATTEMPTS = 128


def run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    blocking, arrays = Blocking(call), dict(operands)

    def start(
        suffix: str,
        body: Callable[[Blocking, Machine], None],
        programs_a_row: int,
        warps: int,
        results: Types,
    ) -> None:
        name, programs = f"jaxfused_sample{suffix}", call.rows * programs_a_row
        kernel = Kernel(name, functools.partial(body, blocking), programs, warps, results)
        arrays.update(launch(kernel, dict(arrays)))

    blocks = blocking.scratch(blocking.stride, peaks=jnp.float32, masses=jnp.float32)
    start("_blocks", survey, blocking.spans, blocking.survey_warps, blocks)
    if blocking.has_candidates:
        candidates = blocking.scratch(CANDIDATES, candidates=jnp.int32, floors=jnp.float32)
        start("_candidates", _propose, CANDIDATES, blocking.draw_warps, candidates)
        above = blocking.scratch(CANDIDATES * blocking.stride, above=jnp.float32)
        start("_above", survey_above, blocking.spans, blocking.survey_warps, above)
    live = (
        blocking.scratch(blocking.stride, live=jnp.int32, live_masses=jnp.float32)
        if blocking.passes
        else {}
    )
    start("", _sample, 1, blocking.warps, {**call.results, **live})
    return {name: arrays[name] for name in call.results}


def _propose(blocking: Blocking, machine: Machine) -> None:
    program = program_number(machine, blocking.call)
    number, which = divide(program, CANDIDATES)
    row = _Sampler(blocking, machine, number)
    token = row.draw(row.whole, which)
    machine.store("candidates", program, token, None)
    machine.store("floors", program, row.floor_at(token), None)


def _sample(blocking: Blocking, machine: Machine) -> None:
    row = _Sampler(blocking, machine, program_number(machine, blocking.call))
    pool = row.whole if row.options.top_k is None else row.top_k()
    token = row.first_accepted(pool) if blocking.rejects else row.draw(pool, jnp.int32(0))
    machine.store("token", row.start("token"), jnp.where(row.valid, token, -1), None)
    if "log_prob" in blocking.call.results:
        log_prob = rules.log_prob(row.logits(token) - row.peak, row.scale, row.unfiltered.sum())
        machine.store("log_prob", row.start("log_prob"), log_prob, None)


class _Pool(NamedTuple):
    """The tokens above `floor`: each block's mass of them, and the sum of those."""

    floor: jax.Array
    masses: jax.Array
    mass: jax.Array


# The number of the next attempt, the latest token, and the pool to draw from next.
_Attempts = tuple[jax.Array, jax.Array, _Pool]
# The keys at the two ends of a range, and the key between them that is tried next.
_Range = tuple[jax.Array, jax.Array, jax.Array]


class _Sampler(BlockedRow):
    """One program's view of a surveyed row, from which it draws."""

    def __init__(self, blocking: Blocking, machine: Machine, number: jax.Array) -> None:
        super().__init__(blocking, machine, number)
        self.options = rules.Options(*map(self.option, rules.Options._fields))
        self.key = self.scalar("key"), self.scalar("key", 1)
        self.row = self.scalar("row")
        self.blocks = lax.iota(jnp.int32, blocking.padded)
        real = self.blocks < blocking.stride
        self.peaks = machine.load("peaks", self.first_block + self.blocks, real, -jnp.inf)
        surveyed = machine.load("masses", self.first_block + self.blocks, real, 0)
        self.peak = self.peaks.max()
        self.greedy = self.options.is_greedy(self.peak)
        self.least = self.options.min_p_floor(self.peak)
        self.peak_masses = self.mass(self.peaks - self.peak)
        self.unfiltered = surveyed * self.peak_masses  # Each block's mass, in a greedy row too.
        masses = self._unless_greedy(self.peaks, self.unfiltered)
        masses = jnp.where(surveyed >= 0, masses, jnp.nan)
        self.whole = _Pool(jnp.float32(-jnp.inf), masses, masses.sum())
        self.valid = (self.whole.mass > 0) & (self.peak > -jnp.inf)
        self.filters = self.valid & ~self.greedy

    def _unless_greedy(self, logits: jax.Array, masses: jax.Array) -> jax.Array:
        return jnp.where(self.greedy, jnp.float32(logits == self.peak), masses)

    def draw(self, pool: _Pool, attempt: jax.Array) -> jax.Array:
        shares = [jnp.where(self.greedy, 0, u) for u in rules.uniforms(self.key, self.row, attempt)]
        first = jnp.maximum(rules.drawn(pool.masses, shares[0] * pool.mass), 0) * self.blocking.size
        logits = self.logits(first + lax.iota(jnp.int32, self.blocking.size))
        own = jnp.where(logits > pool.floor, self.mass(logits - self.peak), 0)
        own = self._unless_greedy(logits, own)
        return first + jnp.maximum(rules.drawn(own, shares[1] * own.sum()), 0)

    def floor_at(self, token: jax.Array) -> jax.Array:
        """The floor above which all kept tokens lie, if `token` turns out not to be kept."""
        return jnp.maximum(self.logits(token), self.least)

    def first_accepted(self, pool: _Pool) -> jax.Array:
        """Draw until a token is kept. Each pool holds all the kept tokens, so that draw is fair."""
        nucleus = self.options.nucleus(pool.mass)

        def rejected(above: _Pool) -> jax.Array:
            return self.filters & ((above.floor <= self.least) | (above.mass >= nucleus))

        def read_candidate(number: jax.Array, pool: _Pool) -> tuple[jax.Array, _Pool]:
            # A candidate below a rejected one shares its floor, and so its verdict.
            floor = jnp.maximum(pool.floor, self.candidate("floors", number))
            offsets = (self.first_candidate + number) * self.blocking.stride + self.blocks
            masses = self.machine.load("above", offsets, self.peaks > floor, 0) * self.peak_masses
            return self.candidate("candidates", number), _Pool(floor, masses, masses.sum())

        def draw_again(number: jax.Array, pool: _Pool) -> tuple[jax.Array, _Pool]:
            token = self.draw(pool, number)
            floor = self.floor_at(token)
            live = self.peaks > floor
            # All that is above the token lies in the live blocks, which often settles it.
            bound = _Pool(floor, pool.masses, jnp.where(live, pool.masses, 0).sum())
            above = lax.cond(
                rejected(bound), lambda: self._above(floor, LiveBlocks(self, live)), lambda: bound
            )
            return token, above

        def attempts(
            attempt: Callable[[jax.Array, _Pool], tuple[jax.Array, _Pool]],
            limit: int,
            state: _Attempts,
        ) -> _Attempts:
            def step(state: _Attempts) -> _Attempts:
                number, _, pool = state
                token, above = attempt(number, pool)
                return jnp.where(rejected(above), number + 1, _MOST_ATTEMPTS), token, above

            return lax.while_loop(lambda state: state[0] < limit, step, state)

        state = jnp.int32(0), jnp.int32(0), pool
        if self.blocking.has_candidates:
            state = attempts(read_candidate, CANDIDATES, state)
        return attempts(draw_again, _MOST_ATTEMPTS, state)[1]

    def top_k(self) -> _Pool:
        limited = self.filters & self.options.limits_count(self.blocking.width)
        # Pallas cannot return a constant from a branch.
        pool = lax.cond(limited, self._best_k, lambda: self.whole._replace(floor=self.peak))
        return pool._replace(floor=jnp.where(limited, pool.floor, self.whole.floor))

    def _best_k(self) -> _Pool:
        k, dtype = self.options.top_k, self.blocking.call.main.dtype
        assert k is not None
        low, high = rules.keys_up_to(self.peak, dtype)
        # Half of all keys are tiny numbers, so start within a factor of 4 of the peak.
        near = high - (2 << jnp.finfo(dtype).nmant)
        # A floor under k peaks is under k logits. It need only leave few blocks live.
        enough = jnp.maximum(k + (k >> 3), self.blocking.few)
        low = self._bisect(lambda floor: count_of(self.peaks > floor), enough, low, high, near)
        live = LiveBlocks(self, self.peaks > rules.value_of(low, dtype))

        def count_above(floor: jax.Array) -> jax.Array:
            def counts(_: jax.Array, parts: Parts) -> jax.Array:
                return row_sum(total(jnp.int32(logits > floor) for logits in parts))

            return live.sum(counts, jnp.int32)

        # The k-th logit is seldom far above the k-th peak.
        near = low + ((high >> 3) - (low >> 3))
        low = self._bisect(count_above, k, low, high, near)
        return self._above(rules.value_of(low, dtype), live)

    def _bisect(
        self,
        count_above: Callable[[jax.Array], jax.Array],
        enough: jax.Array,
        low: jax.Array,
        high: jax.Array,
        probe: jax.Array,
    ) -> jax.Array:
        """Raise the key `low` while at least k values stay above it, until at most `enough` do."""
        k = self.options.top_k
        assert k is not None

        def narrow(state: _Range) -> _Range:
            low, high, probe = state
            count = count_above(rules.value_of(probe, self.blocking.call.main.dtype))
            reached = count >= k
            low = jnp.where(reached, probe, low)
            high = jnp.where(reached & (count > enough), high, probe)
            return low, high, rules.midpoint(low, high)

        def is_between(state: _Range) -> jax.Array:
            low, high, probe = state
            return (low < probe) & (probe < high)  # So the range shrinks, whatever the counts are.

        return lax.while_loop(is_between, narrow, (low, high, jnp.maximum(probe, low + 1)))[0]

    def _above(self, floor: jax.Array, live: LiveBlocks) -> _Pool:
        def weigh(blocks: jax.Array, parts: Parts) -> jax.Array:
            masses = sum_above(floor, parts, [self.mass(logits - self.peak) for logits in parts])
            self.store("live_masses", self.first_block, blocks, masses, parts)
            return masses

        mass = live.sum(weigh, jnp.float32)
        self.machine.barrier()
        masses = self.machine.load("live_masses", self.first_block + self.blocks, live.flags, 0)
        return _Pool(floor, masses, mass)


def _declines(call: RowCall) -> str | None:
    if call.width > MOST_COLUMNS:
        return f"the sampling kernels take at most {MOST_COLUMNS:,} classes"
    return None


SAMPLE = Declaration(run, _declines, prefers_pallas=always)
