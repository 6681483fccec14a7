"""Shares out blocks of unequal size, such as sites, so that each split or fold gets its share of patients and classes.

A block is a row of counts: its patients, then those of each class. A bin is a split or a fold, by its number.
Every runner must get the same result, so nothing here uses BLAS, and floats are rounded before they are compared.
"""

import random
from dataclasses import dataclass

import numpy as np

_WINDOW = 128  # blocks that one search may trade; each step looks at every pair of them
_MAX_WINDOWS = 32
_MAX_GREEDY = 500  # more blocks than this come out even from any start, and one try is enough
_SIZE_WEIGHTS = (1, 3, 0.3, 10) * 6  # a try for each: how much a bin's size counts against its classes
_EFFORT = 1600  # tries times blocks, at most
_GREEDY_TRIES = 16  # its result depends on the order of blocks that are equally lopsided
_NEARLY_BEST = 1.1
_USUAL_FOLDS = 5
_SMALLEST_PIECE = 0.05
_TRADES_CHECKED = 40


def pack(blocks: np.ndarray, held: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each block's bin. `held` has the counts that each bin starts with.

    Random deals are improved by trades, and one of the most even is taken. The usual greedy deal, that of
    scikit-learn's StratifiedGroupKFold, sets the bar: up to _MAX_GREEDY blocks, the result is no worse by any
    measure of `unevenness` than one such deal, and nearly always than all that were tried.
    """
    packing, chance = _Packing(blocks, held, shares), random.Random(seed)
    if len(blocks) > _MAX_GREEDY:
        return packing.improved(packing.random_deal(chance), 1, chance)
    tries = max(1, _EFFORT // len(blocks))
    # For a test split of a fifth, scikit-learn's users make five folds and join four of them.
    pieces, bin_of = packing.in_pieces(max(shares.min(), _SMALLEST_PIECE))
    deals, bars = [], list[list[float]]()
    for _ in range(min(tries, _GREEDY_TRIES)):
        greedy = packing.without_empty_bins(bin_of[pieces.greedy_deal(chance)])
        if (bar := packing.unevenness(packing.loads(greedy))).tolist() not in bars:
            bars.append(bar.tolist())
            deals.append(packing.improved(greedy, 1, chance, bar))
    pieces, bin_of = packing.in_pieces(max(shares.max() / _USUAL_FOLDS, _SMALLEST_PIECE) if np.ptp(shares) else 1)
    for weight in _SIZE_WEIGHTS[:tries]:
        # Starting from even pieces gives every split its part of the large blocks.
        start = bin_of[pieces.improved(pieces.random_deal(chance), weight, chance)]
        deals.append(packing.improved(packing.without_empty_bins(start), weight, chance))
    cleared = [(packing.unevenness(packing.loads(deal)) <= np.array(bars)).all(1).sum() for deal in deals]
    passed = [deal for deal, count in zip(deals, cleared, strict=True) if count == max(cleared)]
    scores = [packing.score(deal, chance) for deal in passed]
    # The very best would often be the same under every seed.
    good = [deal for deal, score in zip(passed, scores, strict=True) if score <= _NEARLY_BEST * min(scores)]
    return good[_shuffled(len(good), chance)[0]]


@dataclass
class _Packing:
    blocks: np.ndarray
    held: np.ndarray
    shares: np.ndarray

    def __post_init__(self) -> None:
        self.filled = np.nonzero(self.blocks)
        self.totals = self.blocks.sum(0) + self.held.sum(0)
        self.targets = self.shares[:, None] * self.totals

    def loads(self, bins: np.ndarray) -> np.ndarray:
        loads = self.held.copy()
        rows, columns = self.filled
        np.add.at(loads, (bins[rows], columns), self.blocks[rows, columns])
        return loads

    def unevenness(self, loads: np.ndarray) -> np.ndarray:
        """How far the bins are off: in size (typical and range), in their part of each class, and in their own mix."""
        off = (loads - self.targets) / self.totals
        typical = np.sqrt((off**2).mean(0))
        classes = loads[:, 1:]
        mix = classes / np.maximum(classes.sum(1, keepdims=True), 1) - self.totals[1:] / self.totals[1:].sum()
        return np.round([typical[0], np.ptp(off[:, 0]), typical[1:].mean(), np.sqrt((mix**2).mean())], 9)

    def score(self, bins: np.ndarray, chance: random.Random) -> float:
        """Lower is better. Among unequal splits, the largest should also divide into even folds.

        That counts whether or not folds were asked for, so that adding --folds does not change the test split.
        """
        score = self.unevenness(self.loads(bins)).sum()
        inside = self.blocks[bins == self.shares.argmax()]
        if np.ptp(self.shares) and 0 < len(inside) <= _WINDOW:
            inside = inside[:, inside.any(0)]
            empty = np.zeros((_USUAL_FOLDS, inside.shape[1]), int)
            folds = _Packing(inside, empty, np.full(_USUAL_FOLDS, 1 / _USUAL_FOLDS))
            score += folds.unevenness(folds.loads(folds.improved(folds.random_deal(chance), 1, chance))).sum()
        return round(score, 9)

    def in_pieces(self, share: float) -> tuple["_Packing", np.ndarray]:
        """With each bin cut into equal pieces of about this share; and each piece's bin."""
        counts = np.maximum((self.shares / share).round().astype(int), 1)
        bin_of = np.repeat(np.arange(len(counts)), counts)
        held = (self.held[bin_of] + (np.arange(len(bin_of)) % counts[bin_of])[:, None]) // counts[bin_of, None]
        return _Packing(self.blocks, held, (self.shares / counts)[bin_of]), bin_of

    def greedy_deal(self, chance: random.Random) -> np.ndarray:
        """The most lopsided blocks go first, each to the bin that leaves the classes most evenly spread."""
        classes = self.blocks[:, 1:]
        lopsided = classes.shape[1] * (classes**2).sum(1) - classes.sum(1) ** 2
        loads, bins = self.held.copy(), np.zeros(len(classes), int)
        for block in np.lexsort((_shuffled(len(bins), chance), -lopsided)):
            counts = self.blocks[block]
            off = loads - self.shares[:, None] * (loads.sum(0) + counts)
            squares = np.maximum((off**2).sum(0) + counts * (2 * off + counts), 0).round(6)
            spread = (np.sqrt(squares) / self.totals)[:, 1:].sum(1)
            bins[block] = np.lexsort((off[:, 0].round(6), spread.round(9)))[0]
            loads[bins[block]] += counts
        return self.without_empty_bins(bins)

    def random_deal(self, chance: random.Random) -> np.ndarray:
        """The blocks of each main class stand in a ring, in random order, which is cut by the shares."""
        order = _shuffled(len(self.blocks), chance)
        main = (self.blocks[:, 1:] / self.totals[1:]).argmax(1)[order]
        bins = np.zeros(len(order), int)
        for one in np.unique(main):
            ring = order[main == one]
            sizes = self.blocks[ring, 0]
            places = ((sizes.cumsum() - sizes / 2) / sizes.sum() + chance.random()) % 1
            bins[ring] = np.searchsorted(self.shares.cumsum()[:-1], places)
        return self.without_empty_bins(bins)

    def without_empty_bins(self, bins: np.ndarray) -> np.ndarray:
        for empty in np.flatnonzero(self._occupants(bins) == 0):
            if len(spare := np.flatnonzero(self._occupants(bins)[bins] > 1)):
                bins[spare[self.blocks[spare, 0].argmin()]] = empty
        return bins

    def _occupants(self, bins: np.ndarray) -> np.ndarray:
        """The blocks in each bin. All that it held at the start counts as one."""
        return np.bincount(bins, minlength=len(self.shares)) + (self.held[:, 0] > 0)

    def improved(
        self, bins: np.ndarray, size_weight: float, chance: random.Random, bar: np.ndarray | None = None
    ) -> np.ndarray:
        """The deal after trades, none of which takes its unevenness over the `bar`."""
        weights = 1 / (self.totals / self.totals[0]) ** 2
        weights[0] = size_weight * (len(weights) - 1)
        if len(bins) <= _WINDOW:
            self._trade(bins, np.arange(len(bins)), weights, bar)
            return bins
        # The largest blocks do the coarse work, and then random ones the rest, until they find no more to do.
        window, idle = np.argsort(-self.blocks[:, 0], kind="stable")[:_WINDOW], 0
        for _ in range(_MAX_WINDOWS):
            before = bins[window]
            self._trade(bins, window, weights, bar)
            if (idle := idle + 1 if (before == bins[window]).all() else 0) == 2:
                break
            window = np.unique([int(chance.random() * len(bins)) for _ in range(_WINDOW)])
        return bins

    def _trade(self, bins: np.ndarray, window: np.ndarray, weights: np.ndarray, bar: np.ndarray | None) -> None:
        """Moves a block of the window, or swaps two, while that lowers the weighted squares of what the bins are off.

        Each bin lends an empty block, so that a move is a swap too. With many bins, those that lag most do.
        """
        loads, occupants, count = self.loads(bins), self._occupants(bins), len(window)
        lenders = np.argsort((loads - self.targets)[:, 0].round(6), kind="stable")[:_WINDOW]
        counts = np.concatenate([self.blocks[window], np.zeros((len(lenders), len(weights)), int)])
        where, weighted = np.concatenate([bins[window], lenders]), counts * weights
        squares = (weighted * counts).sum(1)
        apart = squares[:, None] + squares  # becomes the weighted squares of each pair's differences
        for weight, column in zip(weights, counts.T, strict=True):
            some = np.flatnonzero(column)
            apart[np.ix_(some, some)] -= 2 * weight * np.outer(column[some], column[some])
        # How well each block fits each bin: the lower, the more the bin lacks what the block has.
        fit = np.stack([(weighted * off).sum(1) for off in loads - self.targets], 1)
        for _ in range(count):
            change = fit[:, where] - fit[np.arange(len(where)), where][:, None]
            cost = (apart + change + change.T)[:count].round(6)
            cost[occupants[where[:count]] == 1, count:] = 0  # no bin gives up its last block
            best = [cost.argmin()] if bar is None else np.argsort(cost, axis=None, kind="stable")[:_TRADES_CHECKED]
            for one, other in (divmod(int(at), len(where)) for at in best if cost.flat[at] < 0):
                pair, traded = where[[one, other]], loads.copy()
                traded[pair] += np.outer([1, -1], counts[other] - counts[one])
                if bar is None or (self.unevenness(traded) <= bar).all():
                    break
            else:
                break
            loads, where[one] = traded, pair[1]
            if other < count:
                where[other] = pair[0]
            else:
                occupants[pair] += [-1, 1]
            for changed in pair:
                fit[:, changed] = (weighted * (loads[changed] - self.targets[changed])).sum(1)
        bins[window] = where[:count]


def _shuffled(count: int, chance: random.Random) -> np.ndarray:
    """Only `random()` is promised to give the same numbers in every version of Python."""
    return np.argsort([chance.random() for _ in range(count)], kind="stable")
