"""A regular expression for each supported `format`. Each matches only valid strings, in their usual spelling."""

_YEAR = "(?:[1-9][0-9]{3})"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[1-9][0-9]{_MULTIPLE_OF_4}|(?:[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"

# RFC 3339, appendix A: no unit can be skipped between two others.
_COUNT = "[0-9]{1,4}"
_DURATION_TIME = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DURATION_DATE = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9a-f]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEXTET = f"{_HEX}{{1,4}}"
_HEXTETS = f"(?:{_HEXTET}(?::{_HEXTET}){{0,2}})?"

# The counts keep a label within 63 characters, and a host name within 253.
_LABEL = "[a-z0-9](?:-?[a-z0-9]){0,19}"
_DOMAIN = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
_EMAIL = f"[A-Za-z0-9]+(?:[._+-][A-Za-z0-9]+)*@{_DOMAIN}"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL}){{0,3}}"
_URI_CHARACTER = "(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})"
_URI = (
    f"(?:https?|ftp)://(?:{_DOMAIN}|localhost)(?::[1-9][0-9]{{0,3}})?(?:[/?]{_URI_CHARACTER}*)?(?:#[A-Za-z0-9_-]*)?"
    "|urn:[a-z][a-z0-9]+(?::[A-Za-z0-9._-]+)+"
)
_JSON_POINTER = "(?:/(?:[^/~]|~[01])*)*"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|{_COUNT}W)",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": f"{_HEXTET}(?::{_HEXTET}){{7}}|{_HEXTETS}::{_HEXTETS}",
    "hostname": _HOSTNAME,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|/(?:[A-Za-z0-9._-]{_URI_CHARACTER}*)?",
    "json-pointer": _JSON_POINTER,
    # The rest are emitted by pydantic. The last three constrain nothing.
    "uuid4": f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}",
    "binary": "(?s).*",
    "password": "(?s).*",
    "path": "(?s).*",
}
