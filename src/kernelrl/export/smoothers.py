"""Print smoothers as C: the projection, the search for the nearest centres, and the average."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.averages import LARGEST
from kernelrl.export.formulas import kernel_function
from kernelrl.export.source import Source, filled, literal
from kernelrl.laws.network import Network
from kernelrl.laws.smoother import Projection, Smoother

__all__ = ["nearest_function", "projection_function", "smoother_function"]

_LEAF = 8
_LARGEST_FLOATS = 1e25, 1e12  # of a state and of a point, so that squared distances stay finite
_FAINTEST = {False: -708.0, True: -87.0}  # the exponents at which exp would underflow


def projection_function(source: Source, projection: Projection) -> str:
    """Define `void name(const real *state, real *point)`."""
    periods, (inputs, width) = projection.periods, projection.matrix.shape
    farthest = _LARGEST_FLOATS if source.single else (LARGEST, LARGEST)
    angles, f = [], source.suffix
    for extra, k in enumerate(np.flatnonzero(periods), len(periods)):
        period, rate = (literal(x, source.single) for x in (periods[k], 2 * np.pi / periods[k]))
        angles.append(f"x[{k}] = fmod{f}(x[{k}], {period}) * {rate};")
        angles.append(f"x[{extra}] = sin{f}(x[{k}]);\n    x[{k}] = cos{f}(x[{k}]);")
    text = filled(
        "projection.c",
        bounded=source.function("bounded", filled("bounded.c")),
        states=len(periods),
        inputs=inputs,
        width=width,
        angles="".join(f"\n    {line}" for line in angles),
        offset=source.table("offset", projection.offset),
        matrix=source.table("matrix", projection.matrix, unrolled=True),
        farthest_state=literal(farthest[0], source.single),
        farthest_point=literal(farthest[1], source.single),
    )
    return source.function("project", text)


def nearest_function(source: Source, centres: Floats, count: int) -> str:
    """Define `void name(const real *point, real *squared, long *found)`, as `Neighbors.query`."""
    order, axes = _tree(centres)
    text = filled(
        "nearest.c",
        distance=_distance_function(source, centres),
        centres=source.table("centres", centres),
        order=source.table("order", order),
        axes=source.table("axes", axes),
        size=len(centres),
        width=centres.shape[1],
        count=count,
        leaf=_LEAF,
        depth=len(centres).bit_length(),
    )
    return source.function("nearest", text)


def smoother_function(source: Source, smoother: Smoother) -> str:
    """Define `void name(const real *state, real *out)`."""
    (size, width), outputs = smoother.centres.shape, smoother.table.shape[1]
    search = polynomial = ""
    if smoother.neighbors in (None, size):
        count, centre = size, "j"
        squared = f"{_distance_function(source, smoother.centres)}(point, j)"
    else:
        count, centre, squared = smoother.neighbors or size, "found[j]", "distances[j]"
        nearest = nearest_function(source, smoother.centres, count)
        search = filled("search.c", nearest=nearest, count=count)
    if smoother.linear is not None:
        slopes = source.table("slopes", smoother.linear, unrolled=True)
        polynomial = filled("linear.c", slopes=slopes, width=width, outputs=outputs)
    if smoother.quadratic is not None:
        weights = source.table("curvatures", smoother.quadratic)
        polynomial += filled("quadratic.c", weights=weights, width=width, outputs=outputs)
    if smoother.network:
        polynomial += f"    {_network_function(source, smoother.network)}(point, out);\n"
    text = filled(
        "average.c",
        project=projection_function(source, smoother.projection),
        kernel=kernel_function(source, smoother.kernel),
        table=source.table("table", smoother.table),
        faintest=literal(_FAINTEST[source.single], source.single),
        f=source.suffix,
        width=width,
        outputs=outputs,
        count=count,
        centre=centre,
        squared=squared,
        search=search,
        polynomial=polynomial,
    )
    return source.function("average", text)


def _network_function(source: Source, network: Network) -> str:
    tables = {name: source.table(name, weights) for name, weights in vars(network).items()}
    (inputs, units), outputs = network.first.shape, network.readout.shape[1]
    sizes = {"width": inputs - 1, "units": units, "outputs": outputs}
    return source.function("network", filled("network.c", f=source.suffix, **tables, **sizes))


def _distance_function(source: Source, centres: Floats) -> str:
    text = filled("distance.c", centres=source.table("centres", centres), width=centres.shape[1])
    return source.function("distance_to", text)


def _tree(centres: Floats) -> tuple[Array, Array]:
    """Return a k-d tree as an order of the centres, and the axis that each place in it splits.

    A range longer than a leaf is split by its middle entry: along that entry's axis, none before
    it is greater and none after it is less.
    """
    order, axes = np.arange(len(centres)), np.zeros(len(centres), int)
    ranges = [(0, len(centres))]
    for first, stop in ranges:
        if stop - first > _LEAF:
            middle, points = (first + stop) // 2, centres[order[first:stop]]
            axes[middle] = np.ptp(points, axis=0).argmax()
            ranks = np.argpartition(points[:, axes[middle]], middle - first)
            order[first:stop] = order[first:stop][ranks]
            ranges += [(first, middle), (middle + 1, stop)]
    return order, axes
