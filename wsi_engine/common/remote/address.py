"""What a URL names, kept apart from the secrets in it."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from wsi_engine.common.text import digest
from wsi_engine.errors import UsageError

WEB_SCHEMES = ("https", "http")
_STORE_SCHEMES = ("s3", "gs", "az")
# pathlib turns two slashes into one, and on Windows into a backslash.
_URL = re.compile(r"(?i)(s3|gs|az|https?)(?::[/\\]+)|([a-z][a-z\d+.-]+)://")
_WEB = re.compile(r"(?:([^/?#]*)@)?([\w.\-\[\]:]+?(?::\d+)?)(/[^?#]*)?(?:\?([^#]*))?(?:#(.*))?")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(signature|token|secret|credential|expires|accessid|keyid|api.?key).*|auth|policy|"
    r"key-pair-id|sig|s[eiprstv]|s(dd|es|ip|pr|rt)|sk([ot]id|[estv])"
)
"""The names of a query's parameters that grant access, and so change from one link to the next."""
_SIGNATURE = re.compile(r"(?i)\b(sig|signature)=\S{16}")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    """Or the bucket."""
    key: str
    """Without a slash at either end."""
    tag: str = ""
    """Tells apart links that differ only in their query, as `get?id=1` and `get?id=2` do."""
    login: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False, compare=False)
    spelling: str = field(default="", repr=False, compare=False)
    """The key as a link escapes it, which its signature may cover."""

    def __str__(self) -> str:
        """With no secret in it."""
        key = quote(self.key, safe="/,;=@:+()!$&'*") if self.is_web else self.key
        return f"{self.scheme}://{self.host}/{key}".rstrip("/") + (f"#{self.tag}" if self.tag else "")

    @property
    def is_web(self) -> bool:
        return self.scheme in WEB_SCHEMES

    def joined(self, relative: str) -> "Address":
        key = posixpath.normpath(posixpath.join("/", self.key, relative)).strip("/")
        return replace(self, key=key, spelling=quote(key, errors="replace"))


def without_secrets(text: str) -> str:
    """Any text, less the logins and queries of the links in it, and less a signed query that stands alone."""
    if "://" in text:
        text = re.sub(r"(?<=://)[^\s/?#]*@|\?\S+", "", text)
    return re.sub(r"[^\s?]+", lambda word: "" if _SIGNATURE.search(word[0]) else word[0], text)


def parse_url(text: str) -> Address | None:
    """None for a local path. No error quotes the text, which may hold a secret."""
    if not (start := _URL.match(text)):
        return None
    scheme, rest = (start[1] or start[2]).lower(), text[start.end() :]
    if scheme in _STORE_SCHEMES:
        bucket, _, key = rest.partition("/")
        names = re.findall(r"[?&]([\w-]+)=", key[key.find("?") :])
        if not re.fullmatch(r"[\w.$-]+", bucket) or any(map(_SIGNING.fullmatch, names)):
            raise UsageError(
                f"A URL that starts with {scheme}:// takes only a bucket and a key. "
                "Give credentials in the environment, and a signed link as https://."
            )
        return Address(scheme, bucket, key.strip("/"))
    if scheme not in WEB_SCHEMES:
        raise UsageError(f"{scheme}:// is not supported. Give a path, or an s3://, gs://, az:// or https:// URL.")
    if not (parts := _WEB.fullmatch(rest)) or not re.fullmatch(r"(\[.*\]|[^:]+)(:\d+)?", parts[2]):
        raise UsageError(f"A URL that starts with {scheme}:// names no server. Check how it is written.")
    login, host, path, query, fragment = parts.groups("")
    naming = sorted(each for each in query.split("&") if each and not _SIGNING.fullmatch(each.partition("=")[0]))
    tag = fragment if re.fullmatch(r"[\da-f]{8}", fragment) else ""
    if naming:
        tag = digest(naming)[:8]
    return Address(scheme, host, unquote(path).strip("/"), tag, login, query, path.strip("/"))
