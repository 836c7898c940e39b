"""Add up, for each representative, the samples that count it among their nearest."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import Loop, compiled, specialised
from kernelrl.compute.simd import LANES, exp, intrinsic, load, store
from kernelrl.compute.sweeps import SparseRows
from kernelrl.compute.threads import over_rows

__all__ = ["sparse_flows"]

_AHEAD = 16  # samples between asking memory for one and using it


def sparse_flows(
    formula: Loop,
    sources: tuple[Floats, Array],
    rewards: Floats,
    targets: tuple[Floats, Array],
    size: int,
) -> tuple[Floats, tuple[Floats, Array, Array]]:
    """Return iKBSF's sums over samples t, for each of `size` representatives i.

    `sources` holds squared distances and indices (n, mu), which give k[i, t]; `targets` holds
    weights and indices (n, mu_bar), which give D[t, j]. The first result has the rows (shift, Σ k,
    Σ k r), where k is divided by exp(shift) and the shift is -inf without samples. The second is
    Σ k D as (weights, columns, row starts).
    """
    counts = np.bincount(sources[1].ravel(), minlength=size)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    room = np.minimum(counts * targets[1].shape[1], size) + 1
    starts = np.repeat(np.concatenate([[0], np.cumsum(room)]), 2)[1:]  # used part, spare part, ...
    samples, squared = _group(*sources, firsts)
    sums = np.zeros((3, size))
    flows = np.empty(starts[-1]), np.empty(starts[-1], np.uint32), starts
    cost = len(samples) / size * (10.0 + targets[1].shape[1])
    arguments = firsts, samples, squared, rewards, targets, sums, flows
    over_rows(_add_rows(formula), size, cost, *arguments)
    used = SparseRows(*flows[::-1])[np.arange(0, 2 * size, 2)]
    return sums, used.compressed()


@compiled
def _group(squared: Floats, indices: Array, firsts: Array) -> tuple[Array, Floats]:
    places = firsts.copy()
    samples, distances = np.zeros(indices.size + _AHEAD, np.uint32), np.zeros(indices.size + LANES)
    for t in range(len(indices)):
        for j in range(indices.shape[1]):
            place = places[indices[t, j]]
            places[indices[t, j]] = place + 1
            samples[place], distances[place] = t, squared[t, j]
    return samples, distances


@intrinsic
def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load this element of the flattened array into the cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


@specialised
def _add_rows(formula: Loop) -> Loop:
    def loop(
        start: int,
        stop: int,
        firsts: Array,
        samples: Array,
        squared: Floats,
        rewards: Floats,
        targets: tuple[Floats, Array],
        sums: Floats,
        flows: tuple[Floats, Array, Array],
    ) -> None:
        shares, ends = targets
        weights, columns, starts = flows
        row, values, width = np.zeros(sums.shape[1]), np.empty(LANES), ends.shape[1]
        for i in range(start, stop):
            nearest = np.inf
            for entry in range(firsts[i], firsts[i + 1]):
                nearest = min(nearest, squared[entry])
            shift = formula(nearest)[1] if nearest < np.inf else -np.inf
            mass = reward = 0.0
            for entry in range(firsts[i], firsts[i + 1]):
                lane = np.uint64(entry - firsts[i]) % np.uint64(LANES)
                if lane == 0:
                    factor, exponent = formula(load(squared, entry))
                    store(values, 0, factor * exp(exponent - shift))
                later = np.int64(samples[np.uint64(entry + _AHEAD)])
                _prefetch(rewards, later)
                for offset in later * width, later * width + width - 1:
                    _prefetch(shares, offset)
                    _prefetch(ends, offset)
                weight, t = values[lane], samples[np.uint64(entry)]
                mass += weight
                reward += weight * rewards[t]
                for j in range(width):
                    row[np.uint64(ends[t, j])] += weight * shares[t, j]
            sums[0, i], sums[1, i], sums[2, i] = shift, mass, reward
            place = np.uint64(starts[2 * i])
            for j in range(len(row) if mass else 0):  # a branch here would often be mispredicted
                weights[place], columns[place] = row[j], j
                place += np.uint64(row[j] != 0)
                row[j] = 0.0
            starts[2 * i + 1] = place

    return loop
