"""Labels that hold several attributes between commas, such as "positive, past". An empty field is unknown."""

from collections.abc import Sequence

from unmask.data.values import normalize_name
from unmask.errors import UnmaskError


class Attributes:
    def __init__(self, labels: Sequence[str]) -> None:
        self.are_several = len({label.count(",") for label in labels}) == 1 and "," in labels[0]
        fields = zip(*map(self._fields, labels), strict=True)
        self.values = [sorted(set(own) - {""}) for own in fields]

    def _fields(self, label: str) -> list[str]:
        return [normalize_name(field) for field in (label.split(",") if self.are_several else [label])]

    def codes(self, label: str) -> list[int]:
        """The index of each attribute's value, or -1. A label may name only some, in any order where that is clear."""
        codes, fields = [-1] * len(self.values), self._fields(label)
        for place, field in enumerate(fields):
            owners = [index for index, values in enumerate(self.values) if field in values]
            owners = [place] if place in owners and len(fields) == len(codes) else owners
            if field and (len(owners) != 1 or codes[owners[0]] >= 0):
                fault = "Unknown" if not owners else "Ambiguous" if owners[1:] else "Contradictory"
                choices = "; ".join(", ".join(values) for values in self.values)
                raise UnmaskError(f"{fault} label '{label[:80]}'. Choose from: {choices}.")
            if field:
                codes[owners[0]] = self.values[owners[0]].index(field)
        return codes
