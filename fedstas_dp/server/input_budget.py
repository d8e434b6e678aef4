"""Which input statistics repay their cost, and the share of the budget that each gets."""

import math

from fedstas_dp.protocol.input_statistics import (
    COLUMNS,
    LENGTH,
    MEAN,
    MOMENT,
    ROUGH_MOMENT,
    SCALE,
    SPECTRUM,
    SPREADS,
    input_statistics,
    noise_edge,
)
from fedstas_dp.protocol.plan import InputLayout

_LEAST_SHARE, _MOMENT_SHARE = 0.001, 0.06


def input_shares(layout: InputLayout | None, noise: float) -> dict[str, float]:
    """The share of mu squared for each statistic to release, in order.

    Args:
        noise: The noise on each value of a mean over all units, in clip norms, if one release had
            the whole budget.
    """
    if layout is None:
        return {}
    width, offered = layout.width, input_statistics(layout.shape)
    on_vector = noise * math.sqrt(width)
    shares = {}
    if layout.dense and len(layout.shape) == 1 and not layout.scaled and COLUMNS in offered:
        shares[COLUMNS] = _share(on_vector, wanted=0.01, useful=0.045, most=0.15)
    if not shares.get(COLUMNS):
        shares[SCALE] = _share(noise, wanted=0.015, useful=0.07, most=0.1)
    if not any(shares.values()):
        return {}
    if layout.centred:
        shares[MEAN] = _share(on_vector, wanted=0.045, useful=0.4, most=0.04)
        if shares.get(COLUMNS) and shares[MEAN]:
            shares[SPREADS] = _share(on_vector, wanted=0.015, useful=0.035, most=0.04)
    if layout.scaled and not shares.get(MEAN):
        return {}
    if layout.pixels and SPECTRUM in offered:
        shares[SPECTRUM] = _share(on_vector, wanted=0.005, useful=0.3, most=0.015)
    if layout.dense and not (layout.embedded and noise) and MOMENT in offered:
        edge = noise_edge(width, noise)
        share = _share(edge, wanted=0.004, useful=0.06, most=_MOMENT_SHARE)
        if layout.linear and share == _MOMENT_SHARE:  # Noise limits how far it can whiten.
            shares[ROUGH_MOMENT] = _share(edge, wanted=0.004, useful=0.06, most=0.02)
        shares[MOMENT] = share
    if layout.dense:
        shares[LENGTH] = _share(noise, wanted=0.015, useful=0.07, most=0.02)
    return {name: share for name, share in shares.items() if share}


def _share(error: float, wanted: float, useful: float, most: float) -> float:
    """The share that brings an error to `wanted`, up to `most`, or 0 if it stays above `useful`.

    `error` is what the whole budget would give. It grows as one over the root of the share.
    """
    share = min(max((error / wanted) ** 2, _LEAST_SHARE), most)
    return share if error / math.sqrt(share) <= useful else 0.0
