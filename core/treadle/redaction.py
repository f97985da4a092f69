"""Tells URLs from paths, and takes the passwords and signatures out of them."""

import re

WITHHELD = "<withheld>"

_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)
# On the web a lone user name is a token. Elsewhere it is part of the address, as in abfs://a@b.
_WEB_USER = re.compile(r"\b(https?://)[^/\s\"?#]*@", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/\s\"':@]*):(?!\d*[/?#,]|:)[^\s\",]*?@(?![^/\s\",]*@)")
# A comma ends a query only before the next URL of a list, and punctuation only before a space.
_QUERY = re.compile(r"""\?((?:(?!,[\w+.-]+://|[.,;:)\]}]+(?:[\s'"]|$))[^\s'"<>\\#])+)""")
_SECRET_FIELD = re.compile(
    r"(.*[-_])?(sig|signature|(access|auth|sas)?token|secret|pass(word)?|pwd|credential|jwt|hmac"
    r"|(temp)?auth|authorization|(api|access|auth|rl|secret)[-_]?key)=.*|key=[\w-]{20,}",
    re.IGNORECASE,
)
# What is renewed along with a signature: Amazon's, Google's, CloudFront's, Swift's and Azure's.
_SIGNING_FIELD = re.compile(
    r"(x-(amz|goog|oss)-.*|.*access(key)?id|.*expir.*|exp|policy|key-pair-id|keyname|nonce"
    r"|timestamp|s[eiprstv]|spr|sip|srt|sdd|ses|sk[a-z]+)=.*",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASS(WORD|WD)?|PAT|JWT|AUTH|CREDENTIALS?|KEY|APIKEY|CONNECTION_STRING)"
    r"(_|$)|PASSWORD",
    re.IGNORECASE,
)


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.match(text))


def without_secrets(text: str) -> str:
    """`text` without the passwords and signatures of the URLs in it.

    The rest of a query stays, since `?part=2` may say which file is meant. So two signed URLs of
    one file give the same result.
    """
    text = _WEB_USER.sub(r"\1", _PASSWORD.sub(r"\1@", text))
    return _QUERY.sub(_unsigned, text)


def _unsigned(query: re.Match[str]) -> str:
    fields = query[1].split("&")
    if not any(map(_SECRET_FIELD.fullmatch, fields)):
        return query[0]
    kept = [f for f in fields if not (_SECRET_FIELD.fullmatch(f) or _SIGNING_FIELD.fullmatch(f))]
    return "?" + "&".join(kept) if kept else ""


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable holds a secret, and not a switch or the path of a file that does."""
    return bool(_SECRET_NAME.search(name)) and len(value) >= 8 and not value.startswith(("/", "~"))


def holds_secret(name: str, value: str) -> bool:
    """Whether a variable must not be written down, being a secret or a URL that has one."""
    return variable_as_shown(name, value) != value


def variable_as_shown(name: str, value: str) -> str:
    if is_secret_variable(name, value) or re.fullmatch(r"(hf|gh[opsu])_\w{30,}", value):
        return WITHHELD
    if name.lower().endswith("_proxy") and "://" not in value:
        return value.rpartition("@")[2]
    return without_secrets(value)
