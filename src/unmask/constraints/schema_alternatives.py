"""Expands `$ref`, `allOf`, `anyOf` and `oneOf` into a union of alternatives: disjunctive normal form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from unmask.constraints.schema_keywords import ASSERTION_KEYWORDS, DEFINITION_PREFIX, Subschema
from unmask.errors import UnmaskError

MAX_ALTERNATIVES = 4096
JSON_TYPES = ("null", "boolean", "number", "string", "array", "object")


class ExclusionError(UnmaskError):
    """No automaton was found for the values that match one branch of a `oneOf` and no other."""

    def __init__(self) -> None:
        super().__init__(
            "The branches of the schema's 'oneOf' may overlap. Use 'anyOf', or give them different types or a "
            "required property with a different 'const'."
        )


@dataclass(frozen=True)
class Alternative:
    """The values that satisfy all of `schemas`, which have only assertion keywords, and none of `excluded`."""

    schemas: tuple[dict[str, Any], ...] = ()
    excluded: tuple[Subschema, ...] = ()

    def __and__(self, other: "Alternative") -> "Alternative":
        return Alternative(_deduplicate(self.schemas + other.schemas), _deduplicate(self.excluded + other.excluded))

    @property
    def keywords(self) -> list[str]:
        keywords = [keyword for schema in self.schemas for keyword in schema]
        return list(dict.fromkeys([*keywords, "oneOf"] if self.excluded else keywords))

    def get_values(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def get_count_range(self, suffix: str) -> tuple[int, int | None]:
        """Return the tightest bounds of the keywords `min<suffix>` and `max<suffix>`."""
        min_count = max(map(int, self.get_values(f"min{suffix}")), default=0)
        return min_count, min(map(int, self.get_values(f"max{suffix}")), default=None)

    def allows_type(self, name: str) -> bool:
        """Return whether every `type` keyword lists `name`. Here "number" does not stand for "integer"."""
        return all(name in _as_list(types) for types in self.get_values("type"))

    def get_types(self) -> list[str]:
        """Return the JSON types that `type` allows. An integer is a "number"."""
        allows_numbers = all({"integer", "number"} & {*_as_list(types)} for types in self.get_values("type"))
        return [name for name in JSON_TYPES if self.allows_type(name) or (name == "number" and allows_numbers)]

    def get_literals(self) -> list[Any] | None:
        """Return the values of one `const` or `enum`, if there is any. Other keywords may reject some of them."""
        return next(iter([*([value] for value in self.get_values("const")), *self.get_values("enum")]), None)

    def get_property_names(self) -> list[str]:
        return list(dict.fromkeys(name for properties in self.get_values("properties") for name in properties))

    def get_required_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.get_values("required") for name in names))

    def get_property_schemas(self, name: str) -> list[Subschema]:
        return [
            schema.get("properties", {}).get(name, schema.get("additionalProperties", True)) for schema in self.schemas
        ]

    def get_prefix_length(self) -> int:
        return max(map(len, self.get_values("prefixItems")), default=0)

    def get_item_schemas(self, index: int) -> list[Subschema]:
        return [
            schema["prefixItems"][index] if index < len(schema.get("prefixItems", ())) else schema.get("items", True)
            for schema in self.schemas
        ]


class SchemaExpander:
    """Expands subschemas of one normalized schema.

    With `is_superset`, the alternatives may cover more values than a subschema allows, and never fewer. Without it,
    the reverse holds.
    """

    def __init__(self, definitions: dict[str, Subschema], *, is_superset: bool) -> None:
        self._definitions = definitions
        self._is_superset = is_superset
        self._expanded: dict[str, list[Alternative] | None] = {}

    def expand_all(self, schemas: Iterable[Subschema]) -> list[Alternative]:
        """Return the alternatives of the values that satisfy all of `schemas`."""
        return _intersect_unions(self._expand_schema(schema) for schema in schemas)

    def _expand_schema(self, schema: Subschema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [Alternative()] if schema else []
        assertions = {keyword: value for keyword, value in schema.items() if keyword in ASSERTION_KEYWORDS}
        unions = [self._expand_reference(schema["$ref"])] if "$ref" in schema else []
        unions.append(self.expand_all(schema.get("allOf", ())))
        unions.append([Alternative((assertions,) if assertions else ())])
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                unions.append(self._expand_branches(schema[keyword], is_exclusive=keyword == "oneOf"))
        alternatives = _intersect_unions(unions)
        if self._is_superset:
            return alternatives
        return [_apply_unevaluated(schema, alternative) for alternative in alternatives]

    def _expand_branches(self, branches: list[Subschema], *, is_exclusive: bool) -> list[Alternative]:
        alternatives = []
        for index, branch in enumerate(branches):
            excluded = (*branches[:index], *branches[index + 1 :]) if is_exclusive and not self._is_superset else ()
            for alternative in self._expand_schema(branch):
                alternatives.append(Alternative(alternative.schemas, alternative.excluded + excluded))
        return alternatives

    def _expand_reference(self, reference: str) -> list[Alternative]:
        if reference not in self._expanded:
            self._expanded[reference] = None
            self._expanded[reference] = self._expand_schema(
                self._definitions[reference.removeprefix(DEFINITION_PREFIX)]
            )
        alternatives = self._expanded[reference]
        if alternatives is None:
            raise UnmaskError("The schema has a '$ref' cycle that passes through no property or array item.")
        return alternatives


def _intersect_unions(unions: Iterable[list[Alternative]]) -> list[Alternative]:
    alternatives = [Alternative()]
    for union in unions:
        if len(alternatives) * len(union) > MAX_ALTERNATIVES:
            raise UnmaskError(f"The schema's 'anyOf' and 'oneOf' combine to over {MAX_ALTERNATIVES:,} alternatives.")
        alternatives = [left & right for left in alternatives for right in union]
    return alternatives


def _apply_unevaluated(schema: dict[str, Any], alternative: Alternative) -> Alternative:
    """Apply the `unevaluated*` keywords of `schema` to whatever one of its alternatives does not evaluate."""
    remainder: dict[str, Any] = {}
    if "unevaluatedProperties" in schema and not alternative.get_values("additionalProperties"):
        remainder["additionalProperties"] = schema["unevaluatedProperties"]
        if names := alternative.get_property_names():
            remainder["properties"] = dict.fromkeys(names, True)
    if "unevaluatedItems" in schema and not alternative.get_values("items"):
        remainder["items"] = schema["unevaluatedItems"]
        remainder["prefixItems"] = [True] * alternative.get_prefix_length()
    return alternative & Alternative((remainder,)) if remainder else alternative


def _deduplicate(schemas: Sequence[Any]) -> tuple[Any, ...]:
    return tuple({id(schema): schema for schema in schemas}.values())


def _as_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types
