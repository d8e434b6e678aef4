"""The `data` settings that decide what a unit is, which site holds a row, and whether it is public.

A run's report states them once, for all sites. So a site joins only if it has each one that the
run sets, and it names any that it adds, for the report to list.
"""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from fedstas_dp.config.base import Settings
from fedstas_dp.config.data import DataConfig, Fraction
from fedstas_dp.data.table_file import column_key

RuleName = Literal[
    "person_column",
    "id_column",
    "exact_ids",
    "client_column",
    "public_fraction",
    "validation_fraction",
]
RULES: tuple[RuleName, ...] = get_args(RuleName)
PERSON: tuple[RuleName, ...] = ("person_column", "exact_ids")
FRACTIONS: tuple[RuleName, ...] = ("public_fraction", "validation_fraction")
_Column = Annotated[str, Field(max_length=1000)]


class RowRules(Settings):
    """Those settings, with one spelling for each column. None stands for one that is not set."""

    person_column: _Column | None = None
    exact_ids: bool | None = None
    """Set wherever a column of ids is."""
    id_column: _Column | None = None
    client_column: _Column | None = None
    public_fraction: Fraction | None = None
    validation_fraction: Fraction | None = None

    @classmethod
    def of(cls, config: DataConfig, names: tuple[RuleName, ...] = RULES) -> Self:
        rules: dict[str, Any] = {name: getattr(config, name) for name in names}
        if not (config.person_column or config.id_column):
            rules.pop("exact_ids", None)
        columns = {name: column_key(v) for name, v in rules.items() if isinstance(v, str)}
        return cls.model_validate(rules | columns)

    def names(self) -> tuple[RuleName, ...]:
        """The settings that are set."""
        return tuple(name for name in RULES if getattr(self, name) is not None)

    def __str__(self) -> str:
        shown = {name: getattr(self, name) for name in self.names()}
        return ", ".join(
            f"data.{name} = {str(value).lower() if isinstance(value, bool) else repr(value)}"
            for name, value in shown.items()
        )
