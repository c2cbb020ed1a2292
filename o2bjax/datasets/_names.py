"""Finding columns by name: those that an option chooses, and those of the training file."""

import collections
import re

from o2bjax.datasets._cells import RawTable, name_key, spelling_key
from o2bjax.datasets._options import Choice, ReadingOptions
from o2bjax.datasets._schema import FEATURE_KINDS, DataError, Schema, listed

NEEDED_KINDS = *FEATURE_KINDS, "offset"


def refuse_duplicates(names: list[str], needed: set[str]) -> None:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1 and name in needed]:
        raise DataError(f"the header has duplicate column names: {listed(twice)}; rename them")


def wanted_names(options: ReadingOptions, schema: Schema | None) -> set[str]:
    given = [column.name for column in schema.columns] if schema else [options.label, *(x for _, x in options.roles())]
    return {name_key(name) for name in given if isinstance(name, str)}


def joined_names(levels: list[list[str]], wanted: set[str]) -> list[str]:
    """Picks one row of a multi-row header, or all rows joined, whichever has the most of the `wanted` names."""
    joined = [" ".join(filter(None, names)) for names in zip(*levels, strict=True)]
    choices = [level for level in levels if all(level) and len(set(level)) == len(level)]
    return max([*choices, joined, *levels], key=lambda names: len(wanted.intersection(map(name_key, names))))


def choose(choice: Choice, names: list[str], option: str) -> int:
    """The position of the column that `option` names. A name comes before a position that is spelt the same."""
    if choice in names:
        return names.index(str(choice))
    alike = [
        i for i, name in enumerate(names) if isinstance(choice, str) and spelling_key(name) == spelling_key(choice)
    ]
    if len(alike) == 1:
        return alike[0]
    if re.fullmatch(r"-?\d+", str(choice)) and -len(names) <= int(choice) < len(names):
        return int(choice) % len(names)
    raise DataError(
        f"--{option} {choice!r} is neither a position from 0 to {len(names) - 1} nor one of {listed(names)}"
    )


def roles_by_position(options: ReadingOptions, names: list[str]) -> tuple[dict[int, str], int | None]:
    """The columns' roles by position, and the label's position: by default, the last that no other role excludes."""
    roles: dict[int, str] = {}
    for role, choice in options.roles():
        if roles.setdefault(position := choose(choice, names, role), role) != role:
            raise DataError(f"column {names[position]!r} is named in both --{roles[position]} and --{role}")
    may_be_label = [at for at in range(len(names)) if roles.get(at) in (None, "categorical", "numeric")]
    if options.label is not None:
        if (label := choose(options.label, names, "label")) not in may_be_label:
            raise DataError(f"column {names[label]!r} is named in both --label and --{roles[label]}")
        return roles, label
    return roles, may_be_label[-1] if options.labelled and may_be_label else None


def match(schema: Schema, table: RawTable, options: ReadingOptions) -> dict[str, int]:
    """Returns the position in this table of each training column that it has."""
    names, wanted = table.names, [column.name for column in schema.columns]
    needed = [column.name for column in schema.columns if column.kind in NEEDED_KINDS]
    if table.header is None or not (schema.header or set(needed) <= set(names)):
        unlabelled = [name for name in wanted if name != schema.label]
        if len(names) not in (len(wanted), len(unlabelled)):
            raise DataError(
                f"{table.columns[0].place(0)} has {len(names)} column(s); without names in both tables columns go "
                f"by position, and the training file had {len(unlabelled)} besides any label"
            )
        return {name: i for i, name in enumerate(wanted if len(names) == len(wanted) else unlabelled)}

    # Exact names come first, since "A" and "a" may be two columns.
    refuse_duplicates(names, set(wanted))
    exact = {name: position for position, name in enumerate(names)}
    positions = {name: exact[name] for name in wanted if name in exact}
    spare = collections.defaultdict(list)
    for position, name in enumerate(names):
        if name not in positions:
            spare[spelling_key(name)].append(position)
    for name in wanted:
        if name not in positions and len(spare[spelling_key(name)]) == 1:
            positions[name] = spare[spelling_key(name)].pop()
    if absent := [name for name in needed if name not in positions]:
        raise DataError(f"missing the training column(s) {listed(absent)}; the header has {listed(names)}")
    kept = {choose(choice, names, "keep") for choice in options.keep}
    if extra := [names[position] for group in spare.values() for position in group if position not in kept]:
        table.notes.append(f"Ignored column(s) that training did not have: {listed(extra)}.")
    return positions
