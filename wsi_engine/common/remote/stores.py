"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import from_url

from wsi_engine.common.remote.address import Address
from wsi_engine.common.remote.client import TIMEOUT_S, Entry, Listing, StatusError, bare_etag, changed
from wsi_engine.errors import TransientError, needs_extra

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Credential

_AZURE_SETTINGS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


class StoreClient:
    """For one bucket. obstore reads each cloud's own variables; we add the usual places that it does not."""

    def __init__(self, scheme: str, bucket: str) -> None:
        try:
            settings = _aws_settings() if scheme == "s3" else _azure_settings() if scheme == "az" else {}
            self._store = from_url(
                f"{scheme}://{bucket}",
                # Plain HTTP is used only where the user has set such an endpoint.
                client_options={"allow_http": True, "timeout": "10min", "read_timeout": f"{TIMEOUT_S}s"},
                # These few, unlike ours, go on from the page of a listing that failed.
                retry_config={"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=20)}},
                **settings,
            )
        except exceptions.BaseError:
            raise _no_credentials(f"{scheme}://{bucket}") from None

    def stat(self, address: Address) -> Entry | None:
        try:
            with _statuses(address):
                return _entry(self._store.head(address.key)) if address.key else None
        except StatusError as error:
            if error.status != 404:
                raise
        return None

    def list(self, address: Address, *, recursive: bool) -> Listing:
        prefix, found = f"{address.key}/".lstrip("/"), Listing()
        with _statuses(address):
            if recursive:
                objects = self._store.list(address.key or None).collect()
            else:
                level = self._store.list_with_delimiter(address.key or None)
                objects, found = level["objects"], [(f"{name}/", None) for name in level["common_prefixes"]]
        # Consoles and Azure's folders leave an empty object in a folder's name.
        folders = {prefix, *(name for name, _ in found)}
        found += [(each["path"], _entry(each)) for each in objects if each["size"] or f"{each['path']}/" not in folders]
        return [(name.removeprefix(prefix), entry) for name, entry in found if name.startswith(prefix)]

    def get(self, address: Address, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        with _statuses(address):
            answer = self._store.get(address.key, options={"range": (start, stop)})
            if _entry(answer.meta) != entry:
                raise changed(address)
            yield bytes(answer.bytes())


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["size"], bare_etag(meta["e_tag"]) or str(meta["last_modified"].replace(microsecond=0)))


@contextmanager
def _statuses(address: Address) -> Iterator[None]:
    """obstore gives most statuses only in its message."""
    try:
        yield
    except FileNotFoundError:
        raise StatusError(404) from None
    except (exceptions.BaseError, ValueError) as error:
        if "redirect without LOCATION" in str(error):
            raise StatusError(301) from None
        if status := re.search(r"status code: (\d{3})", str(error)):
            raise StatusError(int(status[1])) from None
        if isinstance(error, exceptions.InvalidPathError) or "Could not parse path" in str(error):
            raise TransientError(f"{address}: a key here has // or a control character. Rename it.") from None
        raise


def _aws_settings() -> dict[str, Any]:
    """botocore knows profiles, single sign-on and roles. It is slow to import, so it is spared where it can be."""
    settings: dict[str, Any] = {}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3"):
        settings["endpoint"] = endpoint
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return settings
    has_region = any(map(os.environ.get, ("AWS_REGION", "AWS_DEFAULT_REGION")))
    has_endpoint = endpoint or any(map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT")))
    if os.environ.get("AWS_ACCESS_KEY_ID") and (has_region or has_endpoint):
        return settings
    with needs_extra("remote", "Reading from S3"):
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    try:
        session = Session()
        profile, credentials = session.get_scoped_config(), session.get_credentials()
    except (BotoCoreError, ClientError):
        raise _no_credentials("S3") from None
    if not has_region and "region" in profile:
        settings["region"] = profile["region"]
    if not has_endpoint and "endpoint_url" in profile:
        settings["endpoint"] = profile["endpoint_url"]
    if credentials is None:
        return settings | {"skip_signature": True}  # the bucket may be public

    def provide() -> "S3Credential":
        """botocore renews them a quarter of an hour before they expire."""
        key, secret, token = credentials.get_frozen_credentials()[:3]
        until = datetime.now(UTC) + timedelta(minutes=10)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}

    return settings | {"credential_provider": provide}


def _azure_settings() -> dict[str, Any]:
    pairs = (each.partition("=") for each in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    return {_AZURE_SETTINGS[name]: value for name, _, value in pairs if name in _AZURE_SETTINGS}


def _no_credentials(what: str) -> TransientError:
    return TransientError(f"{what}: its account or credentials are missing or malformed. See docs/remote.md.")
