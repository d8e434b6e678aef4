"""The facts about a data set that the server may know."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from fedstas_dp.config.data import Task
from fedstas_dp.protocol.plan import TableLayout

ClientList = Literal["declared", "public rows", "file names", "simulated"]


@dataclass(frozen=True, eq=False)
class PublicData:
    """Public facts about the data. None of them comes from a private row.

    Attributes:
        names: The clients.
        input_shape: The shape of one record's inputs.
        outputs: The number of classes or of regression targets, or None if it is left open.
        task: Classification or regression.
        test: Public inputs and targets to evaluate on.
        encoding: The contents of `encoding.json`.
        unprotected: Sentences for the report that say what was taken as public.
        nominal_records: The number of training records, where that is public knowledge.
        simulated: Whether the records were dealt to simulated clients.
        benchmark: Whether this is one of the built-in public benchmarks.
        columns: The names of the inputs, where the clients gave data frames.
        client_list: Where the names of the clients came from.
    """

    names: tuple[str, ...]
    input_shape: tuple[int, ...]
    outputs: int | None
    task: Task
    test: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    encoding: dict[str, Any] | None = None
    unprotected: tuple[str, ...] = ()
    nominal_records: int | None = None
    simulated: bool = False
    benchmark: bool = False
    columns: tuple[str, ...] = ()
    client_list: ClientList = "declared"

    def table_layout(self) -> TableLayout | None:
        """The layout of the inputs, if they are a table's columns."""
        if not self.encoding or self.encoding["kind"] != "table":
            return None
        from fedstas_dp.data.encoding import Encoding

        return Encoding.model_validate(self.encoding).layout()
