"""E-mail addresses, IP addresses and keys.

Each pattern begins only at the edge of a word and has bounded repeats, so the time stays linear.
They are in ASCII mode, since Chinese puts no space before an address.
"""

import ipaddress
import re
from dataclasses import dataclass

from treadle import Filter

# With any ending allowed, `x@self.weight` and `always@top.clock` would be addresses.
_ENDINGS = (
    "com|org|net|edu|gov|mil|int|info|biz|name|pro|dev|app|xyz|tech|online|site|cloud|email|blog|"
    "shop|store|club|asia|museum|example|test|invalid|local|internal|[a-z]{2}"
)
_EMAIL = re.compile(
    r"(?<![\w.%+-])(?!git@|always(?:_ff)?@)[\w.%+-]{1,64}@(?!self\.)"
    rf"(?:[a-z0-9-]{{1,63}}\.){{1,8}}(?:{_ENDINGS})(?![\w(\[]|\.\w)",
    re.ASCII | re.IGNORECASE,
)
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", re.ASCII)
_IPV6 = re.compile(
    r"(?<![\w:])(?:[23][0-9a-f]{3}|f[cde][0-9a-f]{2})(?::[0-9a-f]{0,4}){2,7}(?!\w)",
    re.ASCII | re.IGNORECASE,
)
_NUMBERING = re.compile(r"(version|release|section|clause|§|==|版本)\W{0,3}$", re.IGNORECASE)
_NETWORKING = re.compile(r"\b(ip|host|server|dns|ping|ssh|addr|gateway)|://|地址", re.I | re.ASCII)
_LOOK_BACK = 24
_LARGEST_CHAPTER = 50
_LARGEST_SECTION = 30

_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:(?!-----).){1,20000}-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"|(?:\s+[A-Za-z0-9+/=]{40,})+)",  # A document may end in the middle of one.
    re.DOTALL,
)
_TOKEN = re.compile(
    r"(?<![\w-])(?:"
    r"(?:AKIA|ASIA)[A-Z0-9]{16}"  # Amazon
    r"|gh[pousr]_[A-Za-z0-9]{30,255}|github_pat_\w{30,255}|glpat-[\w-]{20,255}"
    r"|hf_[A-Za-z0-9]{30,255}"
    r"|sk-(?=[\w-]{0,255}\d)[\w-]{20,255}"  # OpenAI and Anthropic
    r"|[sr]k_(?:live|test)_[A-Za-z0-9]{16,255}"  # Stripe
    r"|xox[abeprs]-[\w-]{10,255}"  # Slack
    r"|AIza[\w-]{35}"  # Google
    r"|eyJ[\w-]{8,4096}\.eyJ[\w-]{8,8192}\.[\w-]{8,4096}"  # JSON Web Tokens
    r")(?![\w-])",
    re.ASCII,
)
_TOKEN_STARTS = re.compile(r"AKIA|ASIA|gh[pousr]_|github_pat_|glpat-|hf_|sk-|k_[lt]|xox|AIza|eyJ")
_ASSIGNED = re.compile(
    r"""((?:(?:api|access|secret|private)[_-]?key|secret|token|password)["']?\s{0,3}[:=]\s{0,3}["']?"""
    r"|bearer )"
    # Letters and digits mixed, as they seldom are in the name of a variable.
    r"(?=[\w+/-]{0,255}\d[a-z]{1,8}\d)[\w+/-]{16,255}={0,2}(?![\w(\[]|\.\w)",
    re.ASCII | re.IGNORECASE,
)
_ASSIGNED_WORDS = ("key", "secret", "token", "password", "bearer")
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{1,64}:)[^\s/@${<]{1,128}(?=@)")


@dataclass(kw_only=True)
class Redact(Filter):
    """Replaces e-mail addresses, IP addresses and keys with `<EMAIL>`, `<IP>` and `<KEY>`.

    It goes by patterns, so it makes a leak less likely and guarantees nothing. Names, telephone
    numbers and plain passwords stay.
    """

    emails: bool = True
    """Whether to replace e-mail addresses."""
    ips: bool = True
    """Whether to replace IPv4 and IPv6 addresses. Loopback, masks and what looks like the number
    of a version or a section, such as `9.2.1.3`, stay."""
    keys: bool = True
    """Whether to replace private keys, well-known services' tokens, passwords in URLs, and
    random-looking values of names such as `api_key`."""

    def rewrite(self, text: str) -> str:
        if self.keys:
            text = _without_keys(text)
        if self.emails and "@" in text:
            text = _EMAIL.sub("<EMAIL>", text)
        if self.ips:
            text = _IPV6.sub(_instead_of_ipv6, _IPV4.sub(_instead_of_ipv4, text))
        return text


def _without_keys(text: str) -> str:
    text = _URL_PASSWORD.sub(r"\1<KEY>", _PRIVATE_KEY.sub("<KEY>", text))
    if _TOKEN_STARTS.search(text):
        text = _TOKEN.sub("<KEY>", text)
    lowered = text.lower()
    if any(word in lowered for word in _ASSIGNED_WORDS):
        text = _ASSIGNED.sub(r"\1<KEY>", text)
    return text


def _instead_of_ipv4(found: re.Match[str]) -> str:
    numbers = [int(each) for each in found[0].split(".")]
    before = found.string[max(found.start() - _LOOK_BACK, 0) : found.start()]
    if max(numbers) > 255 or numbers[0] in (0, 127, 255) or _NUMBERING.search(before):
        return found[0]
    is_small = numbers[0] <= _LARGEST_CHAPTER and max(numbers[1:]) <= _LARGEST_SECTION
    may_be_a_section = is_small and numbers[:2] != [10, 0]
    if may_be_a_section and not _NETWORKING.search(before):
        return found[0]
    return "<IP>"


def _instead_of_ipv6(found: re.Match[str]) -> str:
    # A sentence may go on with a colon. `a[2048::2]` is a slice.
    address = found[0] if found[0].endswith("::") else found[0].removesuffix(":")
    if re.fullmatch(r"\d+::\d*", address):
        return found[0]
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return found[0]
    return "<IP>" + found[0].removeprefix(address)
