"""The kinds and formats of a training table's columns, by which later tables are parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.raw_table import CODE_PAGE, RawTable, ReadOptions
from jaxhpo_envs.preprocessing.table_parsing import ParsedTable


@dataclass(frozen=True)
class Schema:
    """The columns that a model reads. Model files store the fields as JSON.

    Attributes:
        kinds, forms: The kind and format of each feature, in the model's order. A numeric target or
            weight column also has a format.
        missing: The additional strings that denote a missing value.
        columns: All column names of the training table, for a later table without a header.
        separator, code_page: Those of the training file.
        missing_by_value: As in `ReadOptions`. The default is for files of earlier releases.
    """

    kinds: Mapping[str, str]
    forms: Mapping[str, ColumnFormat]
    missing: Sequence[str] = ()
    columns: Sequence[str] = ()
    target: str = ""
    separator: str | None = None
    code_page: str = CODE_PAGE
    missing_by_value: bool = False

    @property
    def text(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.kinds.items() if kind == "text")

    def conform(
        self, table: RawTable, options: ReadOptions, is_training: bool = False
    ) -> ParsedTable:
        """Parse the model's columns from `table`, matched by name, or by position without a header.

        `is_training` marks the training table itself, whose formats are not yet learned.
        """
        table = self.assign_names(table)
        matches = dict(zip(self.kinds, table.find_columns(list(self.kinds)), strict=True))
        # An inexact match is rejected if the training table had another column of that name.
        source_names = {
            key: match
            for key, match in matches.items()
            if match and (key == match or match not in self.columns)
        }
        if absent := [name for name in self.kinds if name not in source_names]:
            names = ", ".join(map(repr, absent[:10])) + (", ..." if len(absent) > 10 else "")
            hint = " If it has no header, give --header-row 0." * (len(absent) == len(self.kinds))
            raise JaxhpoError(f"{table.source} lacks columns that the model needs: {names}.{hint}")
        options = replace(options, kinds=self.kinds, missing=[*self.missing, *options.missing])
        options = replace(options, missing_by_value=self.missing_by_value or not self.missing)
        table = replace(
            table, columns={name: table.columns[source_names[name]] for name in source_names}
        )
        matches_training = table.separator in (None, self.separator)
        training_formats = {
            name: self.forms.get(name, ColumnFormat()) for name in source_names if not is_training
        }
        return table.parse_columns(list(source_names), options, training_formats, matches_training)

    def assign_names(self, table: RawTable) -> RawTable:
        """Return `table`, with the training table's column names if it has no header."""
        if table.has_header:
            return table
        return replace(table, columns=self._match_by_position(table), has_header=True)

    def _match_by_position(self, table: RawTable) -> dict[str, object]:
        columns = list(table.columns.values())
        features = [name for name in self.columns if name != self.target]
        # A trailing separator on every line may or may not denote an empty last column.
        candidates = [columns]
        if table.ends_empty:
            candidates.append([*columns, pd.Series([None] * len(columns[0]))])
        matches = [
            dict(zip(names, candidate, strict=True))
            for names in (self.columns, features)
            for candidate in candidates
            if len(names) == len(candidate)
        ]
        if len(matches) > 1 and self.columns[-1] != self.target:
            raise JaxhpoError(f"It is unclear whether {table.source} has the target. Add a header.")
        if matches:
            return matches[0]
        raise JaxhpoError(
            f"{table.source} has no header, so it needs all {len(self.columns)} columns of the"
            f" training table, with or without the target, but it has {len(table.columns)}."
        )
