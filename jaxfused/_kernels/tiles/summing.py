"""The tiling of a kernel that also sums results over rows, as for the gradient of a weight."""

import dataclasses

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import REGISTERS, WARP
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.tiling import VECTOR, Tiling, ceil_div, clamp, next_power_of_two

_OCCUPANCY_STEPS = (64, 80, 96, 128, 168, 256)  # Registers a thread, past which fewer warps fit.
_BASE_REGISTERS = 16  # For addresses and counters.
_SHARED_UP_TO = 384  # Columns up to which rows share a program.
_HELD_UP_TO = 2**14  # Columns whose sums one program has registers for.
_SPAN = 2048  # Past that, a vector for each thread of 8 warps.
_ROWS_A_WAVE = 256  # With this many for each program, writing one more partial sum costs little.
_FREE_SUMS = 2**17  # Elements of partial sums that take no longer than a launch does.


def for_gradients(call: RowCall, held: int) -> Tiling:
    """The tiling of a backward kernel. Without sums over rows it is that of `for_normalising`."""
    if not Layout(call).accumulates:
        return tiling.for_normalising(call, held)
    if call.strided:
        tiles = tiling.strided(call)
        return tiles if tiles.steps > 1 or tiles.spans > 1 else persistent(call, tiles)
    if call.width <= _SHARED_UP_TO:
        return persistent(call, tiling.in_registers(call, VECTOR, warps=8))
    if call.width <= _HELD_UP_TO:
        return persistent(call, _long_rows(call))
    if call.width <= _SPAN * tiling.MOST_SPANS:
        return persistent(call, Tiling(1, _SPAN, 1, warps=8, spans=ceil_div(call.width, _SPAN)))
    return tiling.split(call)


def persistent(call: RowCall, tiles: Tiling) -> Tiling:
    """`tiles`, on as many programs as the card holds at once."""
    card, layout = call.card, Layout(call)
    count, apart = layout.count(layout.along), layout.count(layout.apart)
    needed, available = _registers(call, tiles), REGISTERS // (tiles.warps * WARP)
    # The compiler spends registers up to the next step.
    spent = next((step for step in _OCCUPANCY_STEPS if step >= needed), needed)
    # A weight adds few registers, but a kernel at a limit would spill or lose a program for them.
    keeps_weights = needed + tiles.per_thread * (len(call.sums.names) - 1) < min(spent, available)
    resident = min(card.resident_programs, card.resident_warps // tiles.warps)
    wave = (
        clamp(available // spent, 1, resident) * card.multiprocessors // (apart * tiles.spans) or 1
    )
    # Several waves of programs forgive a wrong guess at one.
    partials = wave * clamp(count // (_ROWS_A_WAVE * wave), 1, 4)
    # The sums stay smaller than the input, unless both are tiny.
    partials = min(partials, max(count // 3, _FREE_SUMS // (apart * call.width)))
    partials = clamp(partials, 1, ceil_div(count, tiles.rows))
    return dataclasses.replace(tiles, partials=partials, keeps_weights=keeps_weights)


def _long_rows(call: RowCall) -> Tiling:
    """The tiling of long rows with the least padding that the registers allow."""
    width, padded = call.width, next_power_of_two(call.width)
    if width % 4:  # Sums keep their columns, so these rows cannot be realigned.
        warps = clamp(tiling.previous_power_of_two(width // (WARP * 4)), 4, 32)
        return tiling.covering(width, 1, max(warps * WARP, padded // 8), warps)
    most = min(padded // (WARP * 2 * VECTOR), 16)
    choices = [warps for warps in (most, most // 2, most // 4) if warps]
    options = [tiling.covering(width, 1, warps * WARP * VECTOR, warps) for warps in choices]

    def fits(tiles: Tiling) -> bool:
        return _registers(call, tiles) <= min(
            _OCCUPANCY_STEPS[-1], REGISTERS // (tiles.warps * WARP)
        )

    spilling = dataclasses.replace(options[0], reloads=True)
    return min(filter(fits, options), key=lambda tiles: tiles.span, default=spilling)


def _registers(call: RowCall, tiles: Tiling) -> int:
    """About how many registers a thread needs for its sums, its tile and the next tile."""
    fetched = sum(a.dtype.itemsize for name, a in call.operands.items() if call.is_full_size(name))
    return _BASE_REGISTERS + tiles.per_thread * (4 + fetched // 2)
