"""Seeded random combinations of keywords. SCHEMA_COUNT and TEST_SEED give a longer or a different run."""

import json
import os
import random
import re

from jsonschema import Draft202012Validator

from unmask import UnmaskError
from unmask.constraints.string_formats import FORMAT_PATTERNS

SCHEMA_COUNT = int(os.environ.get("SCHEMA_COUNT", 150))
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
NAMES = ["a", "b", 'c"']
BOUNDS = [-10, -1.5, -1, 0, 0.001, 0.1, 1, 2.0, 2.5, 10, 99, 1e15, 2**63]
PATTERNS = ["^a+$", "b", r"^\d{2}$", '^["\\\\]', "^.{2}$", r"\s$", "^(a|b)$|c", r"^\W*$", "^2", "^$", "[^a]"]
SCALARS = [None, True, False, 0, 1, -1, 2, 10, 1.5, -0.5, "", "a", "b", "aa", "12", '"', "a\n", "2024-02-29"]
VALUES = [*SCALARS, [], [1], ["a"], [1, "a"], [None, None], {}, {"a": 1}, {"a": "a"}, {"b": None}, {"a": 1, "b": 2}]
UNSUPPORTED = {"not": {}, "uniqueItems": True, "contains": {}, "if": {}, "patternProperties": {}, "format": "colour"}
# These can leave valid values out of the automaton, as the manual describes.
NARROWING_KEYWORDS = re.compile("oneOf|format|unevaluated|minProperties")


def draw_schema(rng, depth, references):
    if rng.random() < 0.04:
        return rng.random() < 0.7

    def draw_child():
        return draw_schema(rng, depth - 1, references) if depth else {"type": rng.choice(TYPES[:5])}

    def draw_children():
        return [draw_child() for _ in range(rng.randint(1, 3))]

    def draw_count():
        return rng.randint(0, 3)

    number_keywords = dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice(BOUNDS)
    ) | {"multipleOf": lambda: rng.choice([1, 2, 3, 10])}
    keywords_by_type = {
        "integer": number_keywords,
        "number": number_keywords,
        "string": {
            "minLength": draw_count,
            "maxLength": lambda: rng.choice([0, 1, 2, 10, 25]),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(list(FORMAT_PATTERNS)),
        },
        "array": {
            "items": draw_child,
            "prefixItems": draw_children,
            "minItems": draw_count,
            "maxItems": draw_count,
            "unevaluatedItems": draw_child,
        },
        "object": {
            "properties": lambda: {name: draw_child() for name in rng.sample(NAMES, draw_count())},
            "required": lambda: rng.sample(NAMES, rng.randint(0, 2)),
            "additionalProperties": lambda: rng.random() < 0.5 and draw_child(),
            "unevaluatedProperties": lambda: rng.random() < 0.5 and draw_child(),
            "propertyNames": lambda: {"pattern": rng.choice(PATTERNS)},
            "minProperties": draw_count,
            "maxProperties": draw_count,
        },
    }
    type_name = rng.choice([*TYPES, "object", "string"])
    schema = {keyword: draw() for keyword, draw in keywords_by_type.get(type_name, {}).items() if rng.random() < 0.35}
    if rng.random() < 0.75:
        schema["type"] = type_name if rng.random() < 0.8 else sorted({type_name, rng.choice(TYPES)})
    if rng.random() < 0.12:
        schema |= rng.choice([{"enum": rng.sample(VALUES, 8)}, {"const": rng.choice(VALUES)}])
    if references and rng.random() < 0.12:
        schema["$ref"] = rng.choice(references)
    if rng.random() < 0.01:
        schema.update([rng.choice(list(UNSUPPORTED.items()))])
    if depth and rng.random() < 0.4:
        keyword = rng.choice(["allOf", "anyOf", "oneOf", "oneOf"])
        schema[keyword] = draw_children()
    return schema


def draw_root_schema(rng):
    definition = draw_schema(rng, 1, ["#/$defs/shared"] if rng.random() < 0.3 else [])
    return {"allOf": [draw_schema(rng, rng.randint(0, 2), ["#/$defs/shared"])], "$defs": {"shared": definition}}


def test_random_schema_is_refused_by_keyword_or_generates_only_valid_instances(compile_language):
    rng = random.Random(os.environ.get("TEST_SEED", "0"))
    compiled_count = 0
    for _ in range(SCHEMA_COUNT):
        schema = draw_root_schema(rng)
        text = json.dumps(schema)
        try:
            assert not compile_language(schema, sample_count=25).automaton.is_empty
            compiled_count += 1
        except UnmaskError as error:
            assert any(f'"{keyword}":' in text for keyword in re.findall(r"'([$\w]+)'", str(error))), (schema, error)
            if "allows no value" in str(error) and not NARROWING_KEYWORDS.search(text):
                assert not any(map(Draft202012Validator(schema).is_valid, VALUES)), schema
    assert compiled_count > 0.6 * SCHEMA_COUNT


def test_random_number_schema_accepts_exactly_the_valid_numbers(compile_language):
    rng = random.Random(0)
    numbers = [*range(-12, 13), 98, 99, 100, 990, -1.51, -1.5, -1.49, -0.5, 0.0009, 0.001, 0.01, 0.1, 0.11, 2.5, 9.99]
    for _ in range(60):
        keywords = rng.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], 2)
        bounded = {"type": rng.choice(["integer", "number"])} | {keyword: rng.choice(BOUNDS) for keyword in keywords}
        language = compile_language({"anyOf": [bounded, {"type": "null"}]}, sample_count=20)
        for number in numbers:
            assert (str(number) in language) == Draft202012Validator(bounded).is_valid(number), (bounded, number)
