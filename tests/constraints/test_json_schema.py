import calendar
import datetime
import enum
import json
import socket
import uuid
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
from jsonschema_specifications import REGISTRY
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PositiveInt

from unmask import UnmaskError
from unmask.constraints.string_formats import FORMAT_PATTERNS

INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def build_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# A schema, texts that it must generate, and texts that it must not.
CASES = {
    "pattern with maxLength": (STRING | {"pattern": "^[a-z]+$", "maxLength": 3}, ['"abc"'], ['"abcd"', '"A"']),
    "unanchored pattern": (STRING | {"pattern": "^a|b"}, ['"ax"', '"xbx"'], ['"xa"']),
    "pattern is escaped": (
        STRING | {"pattern": r'^["\\\n\x01]$'},
        [r'"\""', r'"\\"', r'"\n"'],
        ['"""', '"\n"', '"\x01"'],
    ),
    "pattern in both dialects": (STRING | {"pattern": r"^\d\W.$"}, ['"1-é"'], ['"٣-a"', '"1éa"', r'"1-\r"']),
    "white space in both dialects": (STRING | {"pattern": r"^\S$"}, ['"é"'], ['"\xa0"', '"\ufeff"']),
    "escape is one character": (STRING | {"minLength": 2, "maxLength": 2}, [r'"\n😨"'], [r'"\n"']),
    "allOf": ({"allOf": [INTEGER, {"minimum": 5}, {"maximum": 7}]}, ["5", "7"], ["4", "8"]),
    "allOf of objects": (
        {"allOf": [build_object_schema(a=INTEGER), build_object_schema(b=STRING)]},
        ['{"a": 1, "b": ""}'],
        ['{"a": 1}'],
    ),
    "$ref with siblings": ({"$ref": "#/$defs/s", "maxLength": 1, "$defs": {"s": STRING}}, ['"a"'], ['"ab"']),
    "$ref to an anchor": ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", "const": 1}}}, ["1"], ["2"]),
    "$ref to an escaped name": ({"$ref": "#/definitions/a~1b%20", "definitions": {"a/b ": INTEGER}}, ["1"], ['""']),
    "recursion": ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
    "minProperties": (
        {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "minProperties": 2, "maxProperties": 2},
        ['{"a":1,"c":2}', '{"b":1,"c":2}'],
        ['{"a":1}', '{"a":1,"b":1,"c":2}', '{"c":1,"a":2}'],
    ),
    "any object": ({"type": "object"}, ["{}", '{"a": [{"b": [1.5, null]}], "": "x"}'], ["[]", '{"a":1,}', "{  }"]),
    "any value": ({}, ["null", "-1e+5", '{"a": [1]}'], ["", "01"]),
    "mapping": (
        {"additionalProperties": INTEGER, "propertyNames": {"enum": ["x", "y"]}, "minProperties": 1},
        ['{"y": 1, "x": 2}'],
        ["{}", '{"z": 1}', "1"],
    ),
    "undeclared required": ({"required": ["a"], "additionalProperties": INTEGER}, ['{"a":1}'], ["{}", '{"a":1,"a":1}']),
    "keywords as property names": (
        build_object_schema(**{"not": INTEGER, "$ref": INTEGER}),
        ['{"not":1,"$ref":2}'],
        [],
    ),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": INTEGER}, "unevaluatedProperties": False}, {"properties": {"b": INTEGER}}]},
        ['{"a":1}'],
        ['{"b":1}'],
    ),
    "enum with other keywords": ({"enum": ["a", "bb", 1], "type": "string", "minLength": 2}, ['"bb"'], ['"a"', "1"]),
    "enum with format": ({"enum": ["2023-02-31", "2024-02-29"], "format": "date"}, ['"2024-02-29"'], ['"2023-02-31"']),
    "const object": ({"const": {"a": [1, "\n"]}}, [r'{"a": [1, "\n"]}', r'{"a":[1,"\n"]}'], ["{}"]),
    "wide bounds": (INTEGER | {"exclusiveMinimum": 0, "maximum": 2**63 - 1}, ["1", str(2**63 - 1)], ["0", str(2**63)]),
    "open interval": ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.5"], ["0.0", "0.99999999999999999999"]),
    "multipleOf": (INTEGER | {"multipleOf": 7}, ["-14", "0", "700"], ["8"]),
    "tuple": ({"prefixItems": [INTEGER, STRING], "minItems": 1}, ["[1]", '[1, ""]'], ["[]", '[""]', '[1,"",1]']),
    "huge maxima": (
        {"items": STRING | {"maxLength": 10**9}, "maxItems": 10**9},
        ['["a", "b"]'],
        [],
    ),
    "oneOf numbers": ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, ["1", "2.5"], ["2", "3.0", "1.5"]),
    "oneOf strings": ({"type": "string", "oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, ['"a"', '"b"'], ['"ab"']),
    "oneOf literals": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, ["1", "3"], ["2"]),
    "oneOf arrays": ({"type": "array", "oneOf": [{"items": INTEGER}, {"items": STRING}]}, ["[1]", '[""]'], ["[]"]),
    "oneOf required": (
        {"properties": {"a": INTEGER, "b": INTEGER}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"b":1}'],
    ),
    "annotations": (
        INTEGER | {"title": "", "default": {"not": 1}, "x-a": {"$ref": "b"}, "format": "int32", "uniqueItems": False},
        ["1"],
        [],
    ),
    "strict mode": (
        build_object_schema(unit={"type": ["string", "null"], "enum": ["C", "F", None]})
        | {"additionalProperties": False},
        ['{"unit": null}', '{"unit": "C"}'],
        ["{}"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_schema_is_followed(compile_language, name):
    schema, accepted, rejected = CASES[name]
    language = compile_language(schema)
    assert [text for text in accepted + rejected if text in language] == accepted


def test_spellings_of_earlier_drafts_are_followed(compile_language):
    bounded = INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}
    assert set(compile_language(bounded, validator_class=Draft4Validator).sample_texts(20)) == {"2"}
    pair = {"$id": "#/pair", "items": [INTEGER], "additionalItems": STRING}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/pair"}
    assert '[1, "a"]' in compile_language(schema | {"definitions": {"pair": pair}}, validator_class=Draft7Validator)


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_format_generates_only_valid_strings(compile_language, name):
    assert len(set(compile_language(STRING | {"format": name}, sample_count=300).sample_texts(300))) > 20
    assert not compile_language(STRING | {"format": name, "maxLength": 255}, sample_count=20).automaton.is_empty


def test_validator_checks_formats():
    expected = {"date", "time", "date-time", "duration", "hostname", "uri", "uri-reference", "json-pointer"}
    assert expected <= Draft202012Validator.FORMAT_CHECKER.checkers.keys()


def test_date_format_equals_calendar(compile_language):
    language = compile_language(STRING | {"format": "date"})
    for year in range(1000, 10000):
        assert (f'"{year}-02-29"' in language) == calendar.isleap(year)
    for month in range(1, 13):
        days = [day for day in range(40) if f'"2023-{month:02}-{day:02}"' in language]
        assert days == list(range(1, calendar.monthrange(2023, month)[1] + 1))


def test_date_inputs_reject_invalid_dates(compile_language, input_directory):
    timestamps = compile_language(json.loads((input_directory / "datetime.json").read_text()))
    assert '{"at": "2017-12-15T10:00:00Z"}' in timestamps
    assert '{"at": "202017-12-15T10:00:00Z"}' not in timestamps
    assert '{"at": "2017-12-15T10:00:00"}' not in timestamps
    days = compile_language(json.loads((input_directory / "date_max_length.json").read_text()))
    assert '{"day": "2023-02-28"}' in days
    assert '{"day": "2023-02-31"}' not in days
    assert '{"day": "one dr eit"}' not in days


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    color: Color = Field(Color.RED, description="Beside a $ref.")


class Owner(BaseModel):
    id: uuid.UUID
    name: str = Field(min_length=1, max_length=20)
    age: PositiveInt | None = None
    score: float = Field(ge=0, le=1)
    born: datetime.datetime
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    position: tuple[int, bool]
    counts: dict[Color, int]


class Page(BaseModel):
    url: HttpUrl
    metadata: dict[str, Any]


class Tree(BaseModel):
    value: int
    left: "Tree | None" = None
    children: list["Tree"] = []


@pytest.mark.parametrize(
    "instance",
    [
        Owner(
            id=uuid.UUID(int=1),
            name="Mia",
            age=70000,
            score=0.25,
            born="2000-02-29T12:00:00Z",
            pets=[Cat(kind="cat", lives=9), Dog(kind="dog")],
            position=(1, True),
            counts={"red": 1},
        ),
        Page(url="https://example.com/a?b=c", metadata={"a": [1]}),
        Tree(value=1, left=Tree(value=2), children=[Tree(value=3, children=[Tree(value=4)])]),
    ],
)
def test_pydantic_schema_is_followed(compile_language, instance):
    assert instance.model_dump_json() in compile_language(instance.model_json_schema())


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "thing"}, "not a JSON Schema: at 'type'"),
        ({"properties": {"a": {"required": True}}}, "at 'properties/a/required'"),
        ({"properties": {"a": {"format": "colour"}}}, "'format' 'colour'"),
        ({"pattern": "("}, r"pattern '\(' is not a regular expression"),
        ({"enum": ["a"], "pattern": "("}, r"pattern '\(' is not a regular expression"),
        ({"pattern": "(?=a)"}, "pattern cannot contain lookaround"),
        ({"multipleOf": 0.01}, "'multipleOf'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"oneOf": [STRING | {"format": "date"}, STRING]}, "'oneOf' may overlap"),
        ({"oneOf": [STRING, STRING]}, "allows no value.*'oneOf'"),
        (build_object_schema(a=STRING | {"format": "date", "maxLength": 9}), "allows no value.*'format', 'maxLength'"),
        (build_object_schema(a={"$ref": "#"}), r"allows no value.*'\$ref'"),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, r"'\$ref' cycle"),
        ({"$ref": "#/nope"}, r"'\$ref' '#/nope'"),
        ({"$ref": "#/enum/x", "enum": [1]}, r"'\$ref' '#/enum/x'"),
        ({"allOf": [False]}, "'allOf'.*leads to false"),
        ({"$ref": "#a", "$defs": {"a": {"$dynamicAnchor": "a"}}}, r"'\$dynamicAnchor'"),
        ({"$ref": 1}, r"'\$ref' 1"),
        ({"$id": 1}, r"'\$id'"),
        ({"items": {"$id": 1}}, r"'\$id'"),
        (STRING | {"minLength": 10**30}, "4,096 states.*'minLength'"),
        ({"type": "array", "minItems": 10**30}, "4,096 states.*'minItems'"),
    ],
)
def test_schema_is_refused_by_keyword(compile_language, schema, cause):
    with pytest.raises(UnmaskError, match=cause):
        compile_language(schema)


def test_every_assertion_keyword_of_the_draft_is_followed_or_refused(compile_language):
    """`None` is an invalid argument for each of them, so only an ignored keyword would compile."""
    vocabularies = [f"https://json-schema.org/draft/2020-12/meta/{name}" for name in ("applicator", "validation")]
    keywords = {keyword for uri in vocabularies for keyword in REGISTRY.contents(uri)["properties"]}
    for keyword in (keywords | Draft202012Validator.VALIDATORS.keys() | {"dependencies"}) - {"const"}:
        with pytest.raises(UnmaskError, match=f"'{keyword}'".replace("$", r"\$")):
            compile_language({keyword: None})


def test_reference_reads_no_file_and_opens_no_connection(compile_language, tmp_path):
    path = tmp_path / "other.json"
    path.write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.json"
        for schema in [{"$ref": url}, {"$ref": path.as_uri()}, {"$ref": str(path)}, {"$id": url, "$ref": "b.json"}]:
            with pytest.raises(UnmaskError, match="another file"):
                compile_language({"const": 1} | schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
