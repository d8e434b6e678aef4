"""A statistic of the set-up phase, which may be the user's own."""

from functools import partial

import torch
from torch import Tensor

from fedstas_dp.backends.separate import by_record_or_zero
from fedstas_dp.client.contributions import histograms, vectors
from fedstas_dp.client.releases.base import Release
from fedstas_dp.client.task import Task
from fedstas_dp.data.fields import as_given, parts_of
from fedstas_dp.data.generators import forked
from fedstas_dp.data.reach import copied
from fedstas_dp.data.state import Isolated
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.input_statistics import COUNT, Count, input_statistics
from fedstas_dp.protocol.requests import StatisticRequest
from fedstas_dp.protocol.statistic import Statistic
from fedstas_dp.protocol.table_statistics import table_statistics


class StatisticRelease(Release[StatisticRequest]):
    """Runs the statistic's function on one record at a time."""

    def prepare(self) -> None:
        offered = input_statistics(parts_of(self.task.synthetic[0])[0].shape[1:])
        offered |= {COUNT: Count(), **table_statistics(self.task.table), **self.statistics}
        if (statistic := offered.get(self.request.channel)) is None:
            raise ValueError(f"this site has no release named {self.request.channel!r}")
        left, right = (*statistic_shape(statistic, self.task), 0)[:2]
        contribution = _isolated(statistic)
        values = left if statistic.bins else left + right

        def one_record(inputs: Tensor, target: Tensor) -> Tensor:
            parts = _parts(contribution(as_given(inputs), target))
            return torch.cat([part.flatten().float() for part in parts]).reshape(values)

        def bin_numbers(*batch: Tensor) -> Tensor:
            """Counted from 1 and back, so that the zeros of a record that fails name no bin."""
            return by_record_or_zero(lambda *own: one_record(*own).floor() + 1, values, *batch) - 1

        self.width = left * max(right, 1)
        if statistic.bins:
            self.contribution = histograms(bin_numbers, left, right)
        else:
            self.contribution = vectors(partial(by_record_or_zero, one_record, values), left, right)


def statistic_shape(statistic: Statistic, task: Task) -> tuple[int, ...]:
    """The shape of the statistic's mean, as it comes out on a synthetic record."""
    inputs, targets = task.synthetic
    try:
        with forked():
            parts = _parts(_isolated(statistic)(as_given(inputs[0].clone()), targets[0].clone()))
        shape = tuple(part.numel() for part in parts) + (statistic.bins,) * (statistic.bins > 0)
        if 1 <= len(shape) <= 2 and all(shape):
            return shape
        raise ValueError("it returned no values, or more than two tensors")
    except Exception as error:
        raise ConfigError(
            f"The release {statistic.name!r} must turn one record's inputs and target into a "
            f"tensor, but on a synthetic record: {type(error).__name__}: {error}"
        ) from error


def _isolated(statistic: Statistic) -> Isolated:
    return Isolated(copied(statistic.contribution), trained=False)


def _parts(contribution: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return contribution if isinstance(contribution, tuple) else (contribution,)
