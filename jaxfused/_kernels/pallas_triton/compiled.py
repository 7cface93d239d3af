"""The "pallas_triton" back end."""

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.pallas_triton.launch import launch
from jaxfused._kernels.programs import limits, table

discourages = limits.discourages


def declines(call: Call) -> str | None:
    if not call.card.name.startswith("NVIDIA"):
        return f"Pallas does not know the card {call.card.name!r}; install jaxfused[triton]"
    for name, array in call.arrays.items():
        # Pallas goes by an array's bytes when it decides on 64-bit offsets.
        if array.dtype.itemsize == 1 and 2**31 < array.size <= 2**32:
            return f"Pallas cannot address {name}, with 2^31 to 2^32 bytes; make it int16"
    return limits.declines(call)


def run(call: Call, operands: Arrays) -> Arrays:
    return table.run(call, operands, launch)
