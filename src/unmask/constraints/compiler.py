"""Compiles a pattern or a schema, with the phrases to include and to ban, to one automaton."""

import json
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from unmask.constraints.automata import Automaton, SizeLimitError, build_alphabet
from unmask.constraints.regular_expressions import compile_regex
from unmask.constraints.worker import run_in_worker
from unmask.errors import UnmaskError

# The worker imports this module, so it must not import NumPy, whose per-core buffers would count against the limit.
if TYPE_CHECKING:
    from unmask.constraints.schema_document import SchemaDocument

CODE_POINT_ESCAPE = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})")


def compile_constraints(
    source: "str | SchemaDocument", characters: str, required: Sequence[str] = (), forbidden: Sequence[str] = ()
) -> tuple[Automaton, str]:
    """Compile in the worker process.

    Args:
        source: A regular expression or a schema.
        characters: The characters that the model can generate.
        required: Regular expressions that the text must also match.
        forbidden: Regular expressions that the text must not match.

    Returns:
        A nonempty automaton, and its alphabet.
    """
    text = source if isinstance(source, str) else source.text
    # With the characters that `source` names, a valid constraint is not empty merely because the model lacks them.
    code_points = [int(escape[1:], 16) for escape in CODE_POINT_ESCAPE.findall(text)]
    escaped = [chr(code_point) for code_point in code_points if code_point <= sys.maxunicode]
    alphabet = build_alphabet("".join([characters, text, *escaped, *required, *forbidden]))
    subject = "pattern" if isinstance(source, str) else "schema"
    return run_in_worker(partial(_build_automaton, subject, text, alphabet, required, forbidden), subject), alphabet


def _build_automaton(
    subject: str, text: str, alphabet: str, required: Sequence[str], forbidden: Sequence[str]
) -> Automaton:
    if subject == "pattern":
        automaton = _compile_pattern(text, alphabet)
    else:
        from unmask.constraints.json_schema import compile_schema  # importing jsonschema would slow every pattern

        automaton = compile_schema(json.loads(text), alphabet)
    try:
        for pattern in required:
            automaton &= compile_regex(pattern, alphabet)
        for pattern in forbidden:
            automaton -= compile_regex(pattern, alphabet)
    except SizeLimitError as error:
        raise UnmaskError(f"{error} Use fewer phrases with --include and --ban.") from None
    if automaton.is_empty:
        raise UnmaskError("The constraints contradict each other: no match satisfies --include and --ban.")
    return automaton


def _compile_pattern(pattern: str, alphabet: str) -> Automaton:
    try:
        automaton = compile_regex(pattern, alphabet)
    except SizeLimitError as error:
        raise UnmaskError(f"{error} Simplify the pattern, or lower its repetition counts.") from None
    if automaton.is_empty:
        raise UnmaskError("The pattern matches no text that the model can generate.")
    return automaton
