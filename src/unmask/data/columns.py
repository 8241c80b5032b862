"""Matching a table's column names to roles, by the known layouts and the user's `--column` options."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from unmask.data.column_layouts import ROLES, ColumnLayout
from unmask.data.values import convert_to_text, normalize_name
from unmask.errors import UnmaskError

# A larger number, such as a year, is a column's name.
MAX_COLUMN_NUMBER = 999
# The optional roles that `--column` may assign without changing the choice of layout.
ASSIGNABLE_OPTIONAL_ROLES = ("label", "system")


def join_texts(texts: Iterable[str]) -> str:
    """Join the non-empty texts with a blank line."""
    return "\n\n".join(text.strip() for text in texts if text.strip())


def flatten_row(row: Any) -> Any:
    """Replace each column that holds a dict with dotted columns, such as `translation.de`."""
    if not isinstance(row, Mapping):
        return row
    flat_row = {}
    for name, value in row.items():
        if isinstance(value, dict):
            flat_row.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat_row[name] = value
    return flat_row


def _is_column_number(selector: str) -> bool:
    return selector.isdecimal() and len(selector) <= len(str(MAX_COLUMN_NUMBER))


@dataclass(frozen=True)
class ColumnMapping:
    """The keys of a row that hold each role of `layout`. A role with several keys is their texts, joined."""

    layout: ColumnLayout
    keys: Mapping[str, Sequence[Any]]

    @property
    def is_complete(self) -> bool:
        return self.layout.required.keys() <= self.keys.keys()

    def extract_record(self, row: Mapping[Any, Any], location: str) -> dict[str, Any]:
        """Return the value of each role in `row`."""
        record = {}
        for role, keys in self.keys.items():
            if len(keys) == 1:
                record[role] = row[keys[0]]
            else:
                record[role] = join_texts(convert_to_text(row[key], location) for key in keys)
        return record

    def list_unused_columns(self, names: Iterable[Any]) -> list[str]:
        used_keys = {key for keys in self.keys.values() for key in keys}
        return [str(name).strip() for name in names if name not in used_keys and normalize_name(name)]

    def validate_unique_names(self, names: Iterable[Any], location: str) -> None:
        normalized_names = [normalize_name(name) for name in names]
        for keys in self.keys.values():
            for name in filter(None, map(normalize_name, keys)):
                if normalized_names.count(name) > 1:
                    raise UnmaskError(f"{location}: several columns are called '{name}'. Rename all but one.")


class ColumnSelector:
    """The layouts that a reader accepts, with the user's columns substituted.

    Args:
        layouts: The accepted layouts, in order of precedence.
        columns: A selector for each role: a name, a number from 1, or several of them joined by `+`. An empty selector
            removes the role. Roles that no layout has are ignored, so one `--column` serves several files.
    """

    def __init__(self, layouts: Sequence[ColumnLayout], columns: Mapping[str, str] | None = None) -> None:
        selectors = {normalize_name(role): str(selector).strip() for role, selector in (columns or {}).items()}
        if unknown_roles := selectors.keys() - set(ROLES):
            raise UnmaskError(f"Unknown column role '{min(unknown_roles)}'. Choose from {', '.join(ROLES)}.")
        accepted_roles = {role for layout in layouts for role in [*layout.required, *layout.optional]}
        self.selectors = {role: selector for role, selector in selectors.items() if role in accepted_roles}
        self._default_layouts = layouts
        # A layout whose own column the user named describes the file best, and brings its optional roles.
        ranked_layouts = sorted(layouts, key=lambda layout: -self._count_named_defaults(layout))
        self.layouts = [self._apply_selectors(layout) for layout in ranked_layouts if self._accepts_selectors(layout)]
        if not self.layouts:
            raise UnmaskError(f"--column gives {' and '.join(selectors)}, which do not make a task together.")
        self._terms = [term.strip() for selector in self.selectors.values() for term in selector.split("+")]

    @property
    def uses_numbers(self) -> bool:
        return any(map(_is_column_number, self._terms))

    @property
    def uses_nested_columns(self) -> bool:
        return any("." in selector for layout in self.layouts for selector in layout.required.values())

    @property
    def custom_names(self) -> list[str]:
        """The selectors that differ from the name of their role."""
        return [selector for role, selector in self.selectors.items() if selector not in ("", role)]

    def _count_named_defaults(self, layout: ColumnLayout) -> int:
        return sum(normalize_name(self.selectors.get(role)) == name for role, name in layout.required.items())

    def _accepts_selectors(self, layout: ColumnLayout) -> bool:
        for role, selector in self.selectors.items():
            is_assignable = role in ASSIGNABLE_OPTIONAL_ROLES and (role in layout.optional or role == "system")
            if selector and role not in layout.required and not is_assignable:
                return False
            if not selector and role in layout.required:
                return False
        return layout.is_pairs or not self.selectors.get("system")

    def _apply_selectors(self, layout: ColumnLayout) -> ColumnLayout:
        required = {**layout.required, **{role: selector for role, selector in self.selectors.items() if selector}}
        optional = {role: names for role, names in layout.optional.items() if role not in self.selectors}
        if "source" in self.selectors:
            optional.pop("context", None)
        return replace(layout, required=required, optional=optional)

    def match_columns(self, names: Iterable[Any], is_pairs: bool | None = None) -> ColumnMapping | None:
        """Return the mapping of the first layout whose required columns are among `names`.

        Args:
            names: The keys of a row, in order.
            is_pairs: If given, only layouts with this value of `is_pairs` are tried.
        """
        names = list(names)
        layouts = [layout for layout in self.layouts if is_pairs in (None, layout.is_pairs)]
        return next((mapping for layout in layouts if (mapping := map_columns(layout, names)).is_complete), None)

    def is_header(self, fields: Sequence[str]) -> bool:
        """Whether `fields` name the columns. With columns selected by number, any row would match a layout."""
        if not self.match_columns(fields):
            return False
        if not self.uses_numbers:
            return True
        names = [name for name in map(normalize_name, fields) if name]
        is_pandas_default = len(names) > 1 and names == [str(index) for index in range(len(names))]
        known_names = {normalize_name(term) for term in self._terms if term and not _is_column_number(term)}
        has_known_layout = any(map_columns(layout, fields).is_complete for layout in self._default_layouts)
        return is_pandas_default or has_known_layout or not known_names.isdisjoint(names)

    def build_missing_error(self, location: object, names: Iterable[Any], may_lack_header: bool = False) -> UnmaskError:
        """Describe the columns that were expected, those in `names`, and the options that would map them."""
        if any(term.isdecimal() and not term.strip("0") for term in self._terms):
            return UnmaskError(f"{location} has no column 0: --column counts from 1.")
        examples: dict[bool, Mapping[str, str]] = {}
        for layout in self.layouts:
            if "references" not in layout.required or "references" in self.selectors:
                examples.setdefault(layout.is_pairs, layout.required)
        expected = ", nor ".join(" and ".join(map(repr, required.values())) for required in examples.values())
        options = " or ".join(" ".join(f"--column {role}=NAME" for role in roles) for roles in examples.values())
        actual = ", ".join(str(name).strip()[:30] for name in islice(names, 12))
        message = f"{location} has no column {expected} (found: {actual}). Use {options}."
        if may_lack_header:
            message += " If it has no header row, give numbers from 1, as in --column label=1 --column text=2+3."
        return UnmaskError(message)


def map_columns(layout: ColumnLayout, names: Sequence[Any]) -> ColumnMapping:
    """Map each role of `layout` whose columns are among `names`."""
    keys_by_name = {normalize_name(name): name for name in reversed(names)}

    def find_key(term: str) -> Any:
        if term not in keys_by_name and _is_column_number(term) and 1 <= int(term) <= len(names):
            return names[int(term) - 1]
        return keys_by_name.get(term)

    keys = {}
    for role, selector in layout.required.items():
        name = normalize_name(selector)
        terms = [name] if name in keys_by_name else map(str.strip, name.split("+"))
        role_keys = [find_key(term) for term in terms]
        if None not in role_keys:
            keys[role] = role_keys
    required_keys = [key for role_keys in keys.values() for key in role_keys]
    for role, alternatives in layout.optional.items():
        for key in map(keys_by_name.get, alternatives):
            if key is not None and key not in required_keys:
                keys.setdefault(role, [key])
    return ColumnMapping(layout, keys)
