"""Places for the boxes of an acyclic graph, rank below rank, and routes for its edges that avoid them."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]

RANK_GAP = 26.0
_BOX_GAP = 16.0
_SWEEPS = 12


class Layout(NamedTuple):
    """The centre of each box, the points that each edge passes, and the size of it all. y runs downwards.

    A route goes straight down from an even point to the next, and changes lanes between two ranks.
    """

    centres: list[Point]
    routes: list[list[Point]]
    size: Point


def lay_out(sizes: Sequence[Point], edges: Sequence[tuple[int, int]]) -> Layout:
    """Arrange boxes of these widths and heights. Every edge must go from an earlier box to a later one."""
    rank = _ranks(len(sizes), edges)
    widths = [width for width, _ in sizes]
    # An edge gets a stand-in of no width in each rank that it crosses, which keeps a lane free for it.
    chains = []
    for source, target in edges:
        crossed = range(rank[source] + 1, rank[target])
        chains.append([source, *range(len(rank), len(rank) + len(crossed)), target])
        rank += crossed
        widths += [0.0] * len(crossed)
    rows: list[list[int]] = [[] for _ in range(max(rank) + 1)]
    above: list[list[int]] = [[] for _ in rank]
    below: list[list[int]] = [[] for _ in rank]
    for item, level in enumerate(rank):
        rows[level].append(item)
    for upper, lower in itertools.chain.from_iterable(map(itertools.pairwise, chains)):
        above[lower].append(upper)
        below[upper].append(lower)
    _untangle(rows, above, below)
    x = _positions(rows, widths, above, below)
    heights = [max((sizes[item][1] for item in row if item < len(sizes)), default=0.0) for row in rows]
    tops = [0.0, *itertools.accumulate(height + RANK_GAP for height in heights)]
    centres = [(x[box], tops[rank[box]] + heights[rank[box]] / 2) for box in range(len(sizes))]

    def port(box: int, neighbour: int, neighbours: list[int]) -> float:
        """Edges meet a box side by side, in the order of their other ends."""
        order = sorted(neighbours, key=x.__getitem__)
        in_line = (index for index, item in enumerate(order) if abs(x[item] - x[box]) < 1)
        step = min(_BOX_GAP, widths[box] / (2 * len(order)))
        return x[box] + (order.index(neighbour) - next(in_line, (len(order) - 1) / 2)) * step

    routes = []
    for source, *lane, target in chains:
        start = port(source, [*lane, target][0], below[source])
        end = port(target, [source, *lane][-1], above[target])
        bottom = centres[source][1] + sizes[source][1] / 2
        route = [(start, bottom), (start, tops[rank[source] + 1] - RANK_GAP)]
        for item in lane:
            route += [(x[item], tops[rank[item]]), (x[item], tops[rank[item] + 1] - RANK_GAP)]
        routes.append([*route, (end, tops[rank[target]]), (end, centres[target][1] - sizes[target][1] / 2)])
    width = max(place + width / 2 for place, width in zip(x, widths, strict=True))
    return Layout(centres, routes, (width, tops[-1] - RANK_GAP))


def _ranks(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """Each box as high as it can be, then lowered to just above the first box that reads it."""
    rank = [0] * count
    readers: list[list[int]] = [[] for _ in rank]
    for source, target in sorted(edges):
        rank[target] = max(rank[target], rank[source] + 1)
        readers[source].append(target)
    for box in reversed(range(count)):
        rank[box] = min((rank[reader] - 1 for reader in readers[box]), default=rank[box])
    return rank


def _untangle(rows: list[list[int]], above: list[list[int]], below: list[list[int]]) -> None:
    """Sort each row by where its neighbours stand, going down and up by turns, so that few edges cross."""
    place = {item: index - len(row) / 2 for row in rows for index, item in enumerate(row)}
    for sweep in range(_SWEEPS):
        neighbours = below if sweep % 2 else above
        for row in reversed(rows) if sweep % 2 else rows:
            wish = {item: statistics.fmean(place[n] for n in neighbours[item] or [item]) for item in row}
            row.sort(key=wish.__getitem__)
            place.update((item, index - len(row) / 2) for index, item in enumerate(row))


def _positions(
    rows: list[list[int]], widths: list[float], above: list[list[int]], below: list[list[int]]
) -> list[float]:
    """Move each item towards its neighbours, as far as the others in its row allow."""
    x = [0.0] * len(widths)
    for sweep in range(_SWEEPS + 1):
        neighbours = below if sweep % 2 else above
        for row in reversed(rows) if sweep % 2 else rows:
            # A box follows the boxes that it is joined to, and lanes make way. So a main path stays straight.
            leaders = (
                [n for n in neighbours[item] if widths[n]] or neighbours[item] or [item] for item in row
            )
            wishes = [statistics.fmean(x[n] for n in group) for group in leaders]
            gaps = [(widths[a] + widths[b]) / 2 + _BOX_GAP for a, b in itertools.pairwise(row)]
            weights = [1.0 if widths[item] else 1e-6 for item in row]
            for item, place in zip(row, _spread(wishes, gaps, weights), strict=True):
                x[item] = place
    left = min(place - width / 2 for place, width in zip(x, widths, strict=True))
    return [place - left for place in x]


def _spread(wishes: list[float], gaps: list[float], weights: list[float]) -> list[float]:
    """The places nearest to `wishes` that keep their order and these gaps, by pooling adjacent violators."""
    offsets = [0.0, *itertools.accumulate(gaps)]
    pools: list[tuple[float, float, int]] = []
    for wish, offset, weight in zip(wishes, offsets, weights, strict=True):
        mean, count = wish - offset, 1
        while pools and pools[-1][0] > mean:
            other_mean, other_weight, other_count = pools.pop()
            mean = (mean * weight + other_mean * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((mean, weight, count))
    means = [mean for mean, _, count in pools for _ in range(count)]
    return [mean + offset for mean, offset in zip(means, offsets, strict=True)]
