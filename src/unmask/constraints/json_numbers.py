"""Automata of JSON numbers."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from string import digits

from unmask.constraints.automata import EMPTY, MAX_STATES, Automaton, build_alphabet, build_automaton, get_mask
from unmask.constraints.nfa import build_union
from unmask.constraints.regular_expressions import compile_regex
from unmask.constraints.schema_alternatives import Alternative
from unmask.constraints.schema_keywords import KEYWORDS_BY_TYPE
from unmask.errors import UnmaskError

INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-][0-9]{{1,2}})?"
# Under a numeric keyword there is no exponent or negative zero. A fraction has at most 15 digits in all, so that it
# compares with a bound in the same way before and after it is rounded to a float64.
MAX_INTEGER_DIGITS = 20
MAX_FRACTION_DIGITS = 15
NEGATIVE_ZERO = r"-0(?:\.0+)?"
COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def build_number(alternative: Alternative, excluded: Sequence[Alternative]) -> Automaton:
    """Build the numbers of `alternative` that match none of `excluded`."""
    is_integer = not alternative.allows_type("number")
    if not excluded and KEYWORDS_BY_TYPE["number"].isdisjoint(alternative.keywords):
        return _compile_ascii(INTEGER if is_integer else NUMBER)
    pattern = f"-?(?:0|[1-9][0-9]{{0,{MAX_INTEGER_DIGITS - 1}}})"
    numbers = _compile_ascii(pattern)
    if not is_integer and not alternative.get_values("multipleOf"):
        fractions = _compile_ascii(rf"{INTEGER}\.[0-9]+") & _compile_ascii(f"-?[0-9.]{{1,{MAX_FRACTION_DIGITS + 1}}}")
        numbers = build_union([numbers, fractions])
    numbers = _apply_keywords(numbers - _compile_ascii(NEGATIVE_ZERO), alternative)
    for other in excluded:
        numbers -= _apply_keywords(numbers, other)
    return numbers


def _compile_ascii(pattern: str) -> Automaton:
    return compile_regex(pattern, build_alphabet(""))


def _apply_keywords(numbers: Automaton, alternative: Alternative) -> Automaton:
    if not alternative.allows_type("number"):
        numbers &= _build_multiples(1)
    if (literals := alternative.get_literals()) is not None:
        patterns = [_build_literal_pattern(value) for value in literals if type(value) in (int, float)]
        numbers &= _compile_ascii("|".join(patterns)) if patterns else EMPTY
    for keyword, compare in COMPARISONS.items():
        for bound in alternative.get_values(keyword):
            numbers &= _build_comparison(compare, bound)
    for divisor in alternative.get_values("multipleOf"):
        if divisor != int(divisor) or divisor > MAX_STATES:
            raise UnmaskError(
                f"The schema's 'multipleOf' must be an integer up to {MAX_STATES:,}, not {divisor!r:.30}."
            )
        numbers &= _build_multiples(int(divisor))
    return numbers


def _split_digits(value: float) -> tuple[str, str]:
    """Return the digits of `abs(value)` before and after the decimal point."""
    text = str(abs(int(value))) if value == int(value) else format(Decimal(repr(abs(value))), "f")
    integer_digits, _, fraction_digits = text.partition(".")
    return integer_digits, fraction_digits


def _build_literal_pattern(value: float) -> str:
    integer_digits, fraction_digits = _split_digits(value)
    sign = "-" if value < 0 else ""
    return re.escape(sign + integer_digits) + (rf"\.{fraction_digits}0*" if fraction_digits else r"(?:\.0+)?")


def _build_multiples(divisor: int) -> Automaton:
    """The state is the remainder so far, or -1 after the decimal point."""

    def get_edges(remainder: int) -> Iterator[tuple[int, int]]:
        if remainder < 0:
            yield -1, get_mask("0")
            return
        for digit in digits:
            yield (remainder * 10 + int(digit)) % divisor, get_mask(digit)
        if remainder == 0:
            yield 0, get_mask("-")
            yield -1, get_mask(".")

    return build_automaton(0, get_edges, lambda remainder: remainder <= 0)


def _build_comparison(compare: Callable[[int, int], bool], bound: float) -> Automaton:
    """Build the decimals `x` with `compare(x, bound)`.

    The state is the sign, whether the point was read, the count of digits read, and the order of those digits
    against the same digits of `bound`: -1, 0 or 1.
    """
    integer_digits, fraction_digits = _split_digits(bound)
    bound_digits = integer_digits + fraction_digits
    bound_sign = -1 if bound < 0 else 1

    def get_integer_order(count: int, order: int) -> int:
        return order if count == len(integer_digits) else _get_order(count, len(integer_digits))

    def get_edges(state: tuple[int, bool, int, int]) -> Iterator[tuple[tuple[int, bool, int, int], int]]:
        sign, in_fraction, count, order = state
        if count == 0:
            yield (-1, False, 0, 0), get_mask("-")
        if not in_fraction:
            yield (sign, True, len(integer_digits), get_integer_order(count, order)), get_mask(".")
        bound_digit = int(bound_digits[count : count + 1] or 0)
        for digit in digits:
            next_order = order or _get_order(int(digit), bound_digit)
            yield (sign, in_fraction, min(count + 1, len(bound_digits) + 1), next_order), get_mask(digit)

    def is_accepting(state: tuple[int, bool, int, int]) -> bool:
        sign, in_fraction, count, order = state
        if sign != bound_sign:
            return compare(sign, bound_sign)
        if not in_fraction:
            order = get_integer_order(count, order)
        if order == 0 and count < len(bound_digits):
            order = -1
        return compare(sign * order, 0)

    return build_automaton((1, False, 0, 0), get_edges, is_accepting)


def _get_order(left: int, right: int) -> int:
    return max(-1, min(1, left - right))
