"""Compiles a JSON Schema to an automaton that accepts only valid instances.

It does not accept all of them: properties have one order, and recursion has a maximum depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from unmask.constraints.automata import EMPTY, MAX_STATES, Automaton, SizeLimitError
from unmask.constraints.json_numbers import build_number
from unmask.constraints.json_strings import build_string
from unmask.constraints.json_syntax import Member, build_container, build_literals
from unmask.constraints.nfa import build_union
from unmask.constraints.schema_alternatives import Alternative, ExclusionError, SchemaExpander
from unmask.constraints.schema_keywords import KEYWORDS_BY_TYPE, Subschema, normalize_schema
from unmask.errors import UnmaskError

MAX_VALUE_DEPTH = 20
CONTAINER_CLASSES = {"array": list, "object": dict}

# The schemas of the arrays and objects that enclose a value, outermost first.
Ancestors = tuple[tuple[dict[str, Any], ...], ...]


@dataclass(frozen=True)
class SizeBudget:
    recursion_depth: int
    """How often a schema can occur in a chain of nested values. This also limits values that have no schema."""
    optional_characters: int | None
    """Under `maxLength`, the maximum number of characters beyond the shortest string."""
    optional_members: int | None
    """Under `maxItems` or `maxProperties`, the maximum number of members beyond the minimum and the declared ones."""


# The first budget whose automaton fits the limits is used.
SIZE_BUDGETS = (SizeBudget(3, None, None), SizeBudget(3, 256, 16), SizeBudget(2, 96, 6), SizeBudget(1, 32, 2))


class _LocatedSizeLimitError(SizeLimitError):
    """Its message already names the keywords of the innermost subschema that exceeds the limit."""


def compile_schema(schema: dict[str, Any], alphabet: str) -> Automaton:
    """Return a nonempty automaton, or raise an `UnmaskError` that names a keyword."""
    root = normalize_schema(schema)
    for budget in SIZE_BUDGETS[:-1]:
        try:
            return _SchemaCompiler(root, alphabet, budget).build_root()
        except SizeLimitError:
            continue
    return _SchemaCompiler(root, alphabet, SIZE_BUDGETS[-1]).build_root()


class _SchemaCompiler:
    def __init__(self, root: dict[str, Any], alphabet: str, budget: SizeBudget) -> None:
        self._root = root
        self._alphabet = alphabet
        self._budget = budget
        self._subsets = SchemaExpander(root["$defs"], is_superset=False)
        self._supersets = SchemaExpander(root["$defs"], is_superset=True)
        self._validator = Draft202012Validator(
            root, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
        )
        self._conflicts: list[str] = []
        """The keywords of the subschemas that made the current value empty, innermost first."""

    def build_root(self) -> Automaton:
        automaton = self._build_value([self._root], ())
        if automaton.is_empty and self._conflicts:
            raise UnmaskError(f"The schema allows no value that can be generated. Check its {self._conflicts[0]}.")
        if automaton.is_empty:
            raise UnmaskError("The schema allows no value: its '$ref', 'allOf', 'anyOf' or 'oneOf' leads to false.")
        return automaton

    def _build_value(
        self, schemas: Sequence[Subschema], ancestors: Ancestors, excluded: Sequence[Subschema] = ()
    ) -> Automaton:
        """Build the values that satisfy all of `schemas` and none of `excluded`."""
        conflict_count = len(self._conflicts)
        automata = []
        keywords = "'anyOf' or 'oneOf'"
        try:
            for alternative in self._subsets.expand_all(schemas):
                alternative &= Alternative(excluded=tuple(excluded))
                keywords = ", ".join(map(repr, alternative.keywords)) or "'items' or 'additionalProperties'"
                automata.append(self._build_alternative(alternative, ancestors))
                if automata[-1].is_empty:
                    self._conflicts.append(keywords)
            keywords = "'anyOf' or 'oneOf'"
            automaton = build_union(automata)
        except _LocatedSizeLimitError:
            raise
        except SizeLimitError as error:
            raise _LocatedSizeLimitError(f"{error} Simplify the part of the schema that has {keywords}.") from None
        if not automaton.is_empty:
            del self._conflicts[conflict_count:]
        return automaton

    def _is_valid(self, value: Any, schema: Subschema) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))

    def _build_alternative(self, alternative: Alternative, ancestors: Ancestors) -> Automaton:
        if (literals := alternative.get_literals()) is not None:
            return self._build_valid_literals(literals, alternative)
        types = alternative.get_types()
        if not alternative.get_values("type"):
            # {"properties": ...} allows any string too, but its author expects an object.
            implied_types = [name for name in types if KEYWORDS_BY_TYPE.get(name, set()) & {*alternative.keywords}]
            automaton = build_union(self._build_type(name, alternative, ancestors) for name in implied_types)
            if not automaton.is_empty:
                return automaton
            types = [name for name in types if name not in implied_types]
        return build_union(self._build_type(name, alternative, ancestors) for name in types)

    def _build_valid_literals(self, values: list[Any], alternative: Alternative) -> Automaton:
        # Looking each value up in the `enum` that it came from would take quadratic time.
        schemas = [
            {
                keyword: argument
                for keyword, argument in schema.items()
                if (keyword, id(argument)) != ("enum", id(values))
            }
            for schema in alternative.schemas
        ]
        valid_values = [
            value
            for value in values
            if all(self._is_valid(value, schema) for schema in schemas)
            and not any(self._is_valid(value, schema) for schema in alternative.excluded)
        ]
        return build_literals(valid_values, self._alphabet)

    def _build_type(self, name: str, alternative: Alternative, ancestors: Ancestors) -> Automaton:
        if name in ("null", "boolean"):
            return self._build_valid_literals([None] if name == "null" else [True, False], alternative)
        excluded = [
            other
            for schema in alternative.excluded
            for other in self._supersets.expand_all([schema])
            if name in other.get_types()
        ]
        if name == "number":
            return build_number(alternative, excluded)
        if name == "string":
            return build_string(alternative, excluded, self._alphabet, self._budget.optional_characters)
        excluded = [other for other in excluded if _may_allow_instance(other, CONTAINER_CLASSES[name])]
        if any(not {*other.keywords} & {"const", "enum", *KEYWORDS_BY_TYPE[name]} for other in excluded):
            return EMPTY
        if ancestors.count(alternative.schemas) >= self._budget.recursion_depth:
            self._conflicts.append("'$ref', which recurses without end")
            return EMPTY
        if len(ancestors) >= MAX_VALUE_DEPTH:
            raise _LocatedSizeLimitError(
                f"The schema's 'items' and 'properties' nest values over {MAX_VALUE_DEPTH} levels deep."
            )
        build = self._build_array if name == "array" else self._build_object
        return build(alternative, excluded, (*ancestors, alternative.schemas))

    def _limit_max_count(self, max_count: int | None, base_count: int) -> int | None:
        if max_count is None or self._budget.optional_members is None:
            return max_count
        return min(max_count, base_count + self._budget.optional_members)

    def _build_array(self, alternative: Alternative, excluded: list[Alternative], ancestors: Ancestors) -> Automaton:
        min_count, max_count = alternative.get_count_range("Items")
        if min_count > MAX_STATES:
            raise SizeLimitError
        prefix_length = alternative.get_prefix_length()
        if prefix_length and all(items is True for items in alternative.get_values("items")):
            # As an object has only its declared properties, a tuple has only its declared items.
            tuple_length = max(prefix_length, min_count)
            max_count = tuple_length if max_count is None else min(max_count, tuple_length)
        length = max([prefix_length, *(max(1, other.get_prefix_length()) for other in excluded)])
        items = [self._build_value(alternative.get_item_schemas(index), ancestors) for index in range(length + 1)]
        for other in excluded:
            other_min, other_max = other.get_count_range("Items")
            if (other_max is not None and min_count > other_max) or (max_count is not None and max_count < other_min):
                continue
            for index in range(length if max_count is None else min(length, max_count)):
                item = self._exclude_from_member(
                    items[index], alternative.get_item_schemas(index), other.get_item_schemas(index), ancestors
                )
                if not item.is_empty:
                    items[index] = item
                    min_count = max(min_count, index + 1)
                    break
            else:
                raise ExclusionError
        return build_container(
            "[]",
            [Member(item) for item in items[:-1]],
            Member(items[-1]),
            required_length=0,
            min_count=min_count,
            max_count=self._limit_max_count(max_count, max(min_count, length)),
        )

    def _build_object(self, alternative: Alternative, excluded: list[Alternative], ancestors: Ancestors) -> Automaton:
        required_names = alternative.get_required_names()
        members = {}
        for name in dict.fromkeys([*alternative.get_property_names(), *required_names]):
            conflict_count = len(self._conflicts)
            is_allowed = all(self._is_valid(name, schema) for schema in alternative.get_values("propertyNames"))
            value = self._build_value(alternative.get_property_schemas(name), ancestors) if is_allowed else EMPTY
            if name not in required_names:
                del self._conflicts[conflict_count:]
            elif value.is_empty:
                return EMPTY
            members[name] = Member(value, build_literals([name], self._alphabet), name not in required_names)
        for other in excluded:
            self._exclude_from_object(members, alternative, other, ancestors)
        min_count, max_count = alternative.get_count_range("Properties")
        declared = [member for member in members.values() if not member.value.is_empty]
        repeated = Member(EMPTY)
        if not alternative.get_values("properties") or min_count > len(declared):
            key = self._build_value([{"type": "string"}, *alternative.get_values("propertyNames")], ancestors)
            value = self._build_value(alternative.get_values("additionalProperties"), ancestors)
            repeated = Member(value, key - build_literals(members, self._alphabet))
        if min_count > 1 and not repeated.value.is_empty:
            # An automaton cannot keep undeclared keys distinct, so only the first of them is sure to count.
            if min_count > len(declared) + 1:
                raise UnmaskError(
                    f"The schema's 'minProperties' is {min_count!r:.30}, and it can be at most one more than the "
                    f"{len(declared)} declared properties. Declare more under 'properties'."
                )
            declared = [replace(member, is_optional=False) for member in declared]
        if repeated.value.is_empty and max_count is not None and max_count >= len(declared):
            max_count = None
        return build_container(
            "{}",
            declared,
            repeated,
            required_length=len(declared),
            min_count=min_count,
            max_count=self._limit_max_count(max_count, max(min_count, len(declared))),
        )

    def _exclude_from_object(
        self, members: dict[str, Member], alternative: Alternative, other: Alternative, ancestors: Ancestors
    ) -> None:
        """Restrict `members`, as little as possible, so that `other` rejects every object."""
        missing_names = other.get_required_names()
        for name in missing_names:
            # An empty member also keeps the name from being generated as an undeclared key.
            if members.setdefault(name, Member(EMPTY, is_optional=True)).value.is_empty:
                return
        restrictions = []
        # A discriminator has a small automaton, so it is usually the first to be tried.
        for name, member in sorted(members.items(), key=lambda item: len(item[1].value.accepting)):
            value = self._exclude_from_member(
                member.value, alternative.get_property_schemas(name), other.get_property_schemas(name), ancestors
            )
            if value == member.value and not member.is_optional:
                return
            if not value.is_empty:
                restrictions.append((name, Member(value, member.key)))
        omissions = [(name, Member(EMPTY, is_optional=True)) for name in missing_names if members[name].is_optional]
        if not omissions and not restrictions:
            raise ExclusionError
        members.update([*omissions, *restrictions][:1])

    def _exclude_from_member(
        self, value: Automaton, schemas: list[Subschema], other_schemas: list[Subschema], ancestors: Ancestors
    ) -> Automaton:
        """Return a part of `value`, which was built from `schemas`, that violates `other_schemas`. It may be empty."""
        if value.is_empty or all(schema is True for schema in other_schemas):
            return EMPTY
        try:
            return value & self._build_value(schemas, ancestors, [{"allOf": other_schemas}])
        except ExclusionError:
            return EMPTY


def _may_allow_instance(alternative: Alternative, value_class: type) -> bool:
    literals = alternative.get_literals()
    return literals is None or any(isinstance(value, value_class) for value in literals)
