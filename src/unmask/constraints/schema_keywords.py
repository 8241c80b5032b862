"""Normalizes a JSON Schema to the Draft 2020-12 keywords that the compiler supports."""

from typing import TYPE_CHECKING, Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from unmask.constraints.regular_expressions import validate_regex
from unmask.errors import UnmaskError, first_line

if TYPE_CHECKING:
    from referencing._core import Resolver

Subschema = dict[str, Any] | bool

KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"prefixItems", "items", "minItems", "maxItems"},
    "object": {"properties", "additionalProperties", "propertyNames", "required", "minProperties", "maxProperties"},
}
ASSERTION_KEYWORDS = {"type", "enum", "const"}.union(*KEYWORDS_BY_TYPE.values())
SUBSCHEMA_KEYWORDS = {"items", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
SUBSCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
# With those of other drafts. A keyword that is in none of these sets is an annotation.
UNSUPPORTED_KEYWORDS = {
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "patternProperties",
    "dependentRequired", "dependentSchemas", "dependencies", "propertyDependencies",
    "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "extends", "disallow", "divisibleBy",
}  # fmt: skip
DEFINITION_PREFIX = "#/$defs/"


def normalize_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return an equivalent valid schema without annotations, in which each `$ref` names a key of the root's `$defs`."""
    normalizer = _Normalizer(schema)
    normalized = {"$ref": normalizer.add_definition(schema, normalizer.root_resolver), "$defs": normalizer.definitions}
    try:
        Draft202012Validator.check_schema(normalized, format_checker=None)
    except SchemaError as error:
        location = "/".join(map(str, list(error.absolute_path)[2:])) or "$ref"
        raise UnmaskError(f"That is not a JSON Schema: at {location!r:.100}, {first_line(error)}.") from None
    return normalized


class _Normalizer:
    """Copies the reachable subschemas. Malformed values are copied as they are, for the metaschema to report."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._specification = specification_with(str(root.get("$schema")), default=DRAFT202012)
        # A registry without a `retrieve` function reads no file and opens no connection.
        registry: Registry[Any] = Registry().with_resource("", self._specification.create_resource(root))
        self.root_resolver = self._enter_subschema(root, registry.resolver())

    def add_definition(self, schema: Any, resolver: "Resolver[Any]") -> str:
        """Return the `$ref` of the normalized `schema`. `resolver` already has the base URI of `schema`."""
        if id(schema) not in self._names:
            name = self._names[id(schema)] = str(len(self._names))
            self.definitions[name] = self._normalize_keywords(schema, resolver)
        return DEFINITION_PREFIX + self._names[id(schema)]

    def _enter_subschema(self, schema: Any, resolver: "Resolver[Any]") -> "Resolver[Any]":
        if not isinstance(schema, dict):
            return resolver
        try:
            return resolver.in_subresource(self._specification.create_resource(schema))
        except (AttributeError, TypeError, ValueError):
            raise UnmaskError("That is not a JSON Schema: an '$id' is not a URI.") from None

    def _normalize_subschema(self, schema: Any, resolver: "Resolver[Any]") -> Any:
        return self._normalize_keywords(schema, self._enter_subschema(schema, resolver))

    def _normalize_keywords(self, schema: Any, resolver: "Resolver[Any]") -> Any:
        if not isinstance(schema, dict):
            return schema
        normalized: dict[str, Any] = {}
        for keyword, value in _upgrade_keywords(schema).items():
            if keyword in UNSUPPORTED_KEYWORDS and not (keyword == "uniqueItems" and value is False):
                raise UnmaskError(f"The schema keyword '{keyword}' is not supported. Remove it.")
            if keyword == "pattern" and isinstance(value, str):
                validate_regex(value)
            if keyword == "$ref":
                normalized[keyword] = self._resolve_reference(value, resolver)
            elif keyword in SUBSCHEMA_KEYWORDS:
                normalized[keyword] = self._normalize_subschema(value, resolver)
            elif keyword in SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
                normalized[keyword] = [self._normalize_subschema(child, resolver) for child in value]
            elif keyword == "properties" and isinstance(value, dict):
                normalized[keyword] = {key: self._normalize_subschema(child, resolver) for key, child in value.items()}
            elif keyword in ASSERTION_KEYWORDS | SUBSCHEMA_LIST_KEYWORDS:
                normalized[keyword] = value
        return normalized

    def _resolve_reference(self, reference: Any, resolver: "Resolver[Any]") -> str:
        try:
            resolved = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the last three come from a malformed document
            if isinstance(reference, str) and not reference.startswith("#"):
                raise UnmaskError(
                    f"The schema's '$ref' {reference!r:.100} refers to another file. Copy that part into its $defs."
                ) from None
            raise UnmaskError(f"The schema's '$ref' {reference!r:.100} does not refer to a part of it.") from None
        return self.add_definition(resolved.contents, resolved.resolver)


def _upgrade_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the tuples of Draft 7 and the exclusive bounds of Draft 4."""
    upgraded = dict(schema)
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        upgraded["items"] = schema.get("additionalItems", True)
        if schema["items"]:
            upgraded["prefixItems"] = schema["items"]
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            del upgraded[exclusive]
            if schema[exclusive] and inclusive in schema:
                upgraded[exclusive] = upgraded.pop(inclusive)
    return upgraded
