"""The set-up phase: statistics that are released once, after the gate is frozen."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fedstas_dp.protocol.federation import Broadcast, Federation
from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.input_statistics import COUNT, INPUT_STATISTICS
from fedstas_dp.protocol.outputs import Reading
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.protocol.requests import StatisticRequest
from fedstas_dp.protocol.statistic import Statistic
from fedstas_dp.protocol.table_statistics import TABLE_STATISTICS
from fedstas_dp.server.aggregation import weighted_total
from fedstas_dp.server.client_statistics import ClientStatistics
from fedstas_dp.server.progress import Progress, Saved
from fedstas_dp.server.shared_total import payers
from privacy.core.schema import Floats

_SAVED, _MAP, _KEPT = "statistics", "input map.", "kept "


@dataclass(frozen=True, eq=False)
class ModelFacts:
    """What the server knows of the model: its first weights, and the sizes of what it is sent.

    Attributes:
        inputs: The number of input values in one record.
        outputs: The number of output values for one record.
        statistics: Each statistic that the run may release, in order, by name.
        shapes: The shape of each statistic's mean, by name.
        reading: What the outputs stand for, if they are one prediction for each record.
        first_weights: Gives the weights to start from under an input map.
        centring: The map that the input statistics start from, if public data gives one.
    """

    weights: Tensor
    inputs: int
    outputs: int
    statistics: Mapping[str, Statistic] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    reading: Reading | None = None
    first_weights: Callable[[InputMap], Tensor] | None = None
    centring: InputMap | None = None

    @property
    def own_statistics(self) -> list[Statistic]:
        """Those that are not built in."""
        built_in = *INPUT_STATISTICS, *TABLE_STATISTICS
        return [each for name, each in self.statistics.items() if name not in built_in]


class Setup:
    """The statistics released so far, and the input map that they have made."""

    def __init__(self, plan: Plan, facts: ModelFacts, progress: Progress) -> None:
        self._plan, self._facts, self._progress = plan, facts, progress
        saved = progress.saved[_SAVED].arrays if _SAVED in progress.saved else {}
        self.means = {name: value for name, value in saved.items() if " " not in name}
        """Each released mean, by name. It is empty where the statistic is not published."""
        self._kept = {name: value for name, value in saved.items() if name.startswith(_KEPT)}
        parts = {name.removeprefix(_MAP): saved[name] for name in saved if name.startswith(_MAP)}
        self.input_map = InputMap(**parts) if parts else None

    def kept(self, name: str) -> tuple[Floats, float] | None:
        """The flat mean and the noise of a statistic that is kept, if it has been released."""
        values = self._kept.get(_KEPT + name)
        return None if values is None else (values[:-1], float(values[-1]))

    def run(self, federation: Federation, known: ClientStatistics) -> None:
        """Release the planned statistics that are left. Once training has begun, none is."""
        for name in () if self._progress.rounds else self._plan.statistics:
            reads_inputs = name in INPUT_STATISTICS and name != COUNT
            if reads_inputs and self._facts.centring and not self.input_map:
                self.input_map = self._facts.centring
                self._save()
            current = self.input_map or InputMap.identity(self._facts.inputs)
            due = name not in self.means and self._facts.statistics[name].is_needed(current)
            if due and (released := self._release(name, federation, known)):
                self._take(name, *released, current)

    def _release(
        self, name: str, federation: Federation, known: ClientStatistics
    ) -> tuple[Floats, float] | None:
        """The mean over all clients that can pay, and its noise. None if no client can."""
        mechanism, shape = self._plan.mechanism(name), self._facts.shapes[name]
        willing = known.sized.copy()
        while True:
            asked = np.flatnonzero(willing & federation.reachable())
            asked = payers(self._plan, federation.ledger, asked, name)
            if not len(asked):
                return None
            request = StatisticRequest(
                round=0, clients=asked, channel=name, mechanism=mechanism, width=math.prod(shape)
            )
            state = Broadcast(self._facts.weights, self.input_map)
            total = weighted_total(federation, request, np.ones(len(asked)), state)
            willing[total.missing] = False
            if total.values is not None:
                units = known.total_units(asked[willing[asked]])
                if counted := self.kept(COUNT):  # As a multiple of the assumed sizes.
                    units *= max(float(counted[0][0]), counted[1], 1 / units)
                return total.values.reshape(shape).astype(np.float64) / units, total.noise / units

    def _take(self, name: str, mean: Floats, noise: float, current: InputMap) -> None:
        statistic = self._facts.statistics[name]
        if statistic.kept:
            self._kept[_KEPT + name] = np.append(mean, noise)
        self.means[name] = mean if statistic.published else np.zeros(0)
        try:
            if (reshaped := statistic.reshape_inputs(mean.copy(), noise, current)) is not current:
                self.input_map = reshaped.checked(self._facts.inputs)
        finally:  # The mean is paid for, whatever the user's code does with it.
            self._save()

    def _save(self) -> None:
        parts = self.input_map.arrays() if self.input_map else {}
        arrays = self.means | self._kept | {_MAP + key: value for key, value in parts.items()}
        self._progress.save(_SAVED, Saved(0, arrays))
