"""Undoes a level of the 9/7 wavelet (F.3), or goes straight to the mean of each two samples that this would give.

Every sum is written in one order, which LLVM keeps, so all processors give the same result.
"""

import numpy as np

from imaging_io.compiled.jpeg2000.header import MAX_SIDE
from imaging_io.compiled.primitives import Floats, inlined, offset, on_stack

_GAIN = 1.230174104914001  # table F.4
_LIFTS = 0.443506852043971, 0.882911075530934, -0.052980118572961, -1.586134342059924
_MARGIN = 16
_LINE = MAX_SIDE // 2 + 2 * _MARGIN


def _filters() -> list[tuple]:
    """The steps of F.3.8.2 as weights of nine coefficients, of which the first is high-pass and three samples back."""
    signal = np.diag([1 / _GAIN, _GAIN] * 4 + [1 / _GAIN])
    for step, lift in enumerate(_LIFTS):
        padded, lifted = np.pad(signal, ((1, 1), (0, 0))), np.s_[1 - step % 2 :: 2]
        signal[lifted] -= lift * (padded[:-2] + padded[2:])[lifted]
    return [tuple(weights.astype(np.float32)) for weights in (signal[3], signal[4], (signal[3] + signal[4]) / 2)]


_EVEN, _ODD, _MEAN = _filters()


@inlined
def _weighed(weights: tuple, nine: tuple, x: int) -> np.float32:
    a, b, c, d, e, f, g, h, i = nine
    outer = (weights[0] * a[x] + weights[1] * b[x]) + (weights[7] * h[x] + weights[8] * i[x])
    inner = (weights[2] * c[x] + weights[3] * d[x]) + (weights[5] * f[x] + weights[6] * g[x])
    return outer + (inner + weights[4] * e[x])


@inlined
def _stored_at(position: int, length: int) -> int:
    """Where a coefficient is, given that those at odd positions come last. Past the ends they are mirrored (F.3.7)."""
    while not 0 <= position < length:
        position = -position if position < 0 else 2 * length - 2 - position
    return (position >> 1) + (position & 1) * (length + 1 >> 1)


@inlined
def _three_rows(bands: Floats, first: int, width: int, height: int) -> tuple:
    return (
        offset(bands, _stored_at(first, height) * width),
        offset(bands, _stored_at(first + 1, height) * width),
        offset(bands, _stored_at(first + 2, height) * width),
    )


@inlined
def synthesise(bands: Floats, width: int, height: int, out: Floats, stride: int, halve_x: int, halve_y: int) -> None:
    """`bands` holds LL beside HL, above LH beside HH. Its sides are 2 or more. `out` has rows `stride` apart."""
    low, high = offset(on_stack(_LINE, np.float32), _MARGIN), offset(on_stack(_LINE, np.float32), _MARGIN)
    before, after = (offset(high, -2), offset(low, -1), offset(high, -1)), (offset(low, 2), offset(high, 2))
    columns = (*before, low, high, offset(low, 1), offset(high, 1), *after)
    lows = width + 1 >> 1
    for y in range(height + halve_y >> halve_y):
        even = y << halve_y & ~1
        rows = (
            _three_rows(bands, even - 3, width, height)
            + _three_rows(bands, even, width, height)
            + _three_rows(bands, even + 3, width, height)
        )
        weights = _MEAN if halve_y else _ODD if y & 1 else _EVEN
        for x in range(lows):
            low[x] = _weighed(weights, rows, x)
        for x in range(width - lows):
            high[x] = _weighed(weights, rows, lows + x)
        for beyond in range(-3, 5):  # as far as the filters reach past either end
            position = beyond if beyond < 0 else width + beyond
            if position & 1:
                high[position >> 1] = high[_stored_at(position, width) - lows]
            else:
                low[position >> 1] = low[_stored_at(position, width)]
        row = offset(out, y * stride)
        if halve_x:
            for x in range(lows):
                row[x] = _weighed(_MEAN, columns, x)
        else:
            for x in range(width >> 1):
                row[2 * x], row[2 * x + 1] = _weighed(_EVEN, columns, x), _weighed(_ODD, columns, x)
            if width & 1:
                row[width - 1] = _weighed(_EVEN, columns, lows - 1)
