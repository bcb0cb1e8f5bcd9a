"""Calls to the API server, as this Pod's service account and in its namespace."""

import http.client
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlencode

from elf_proto._errors import ControllerError, UsageError

Object: TypeAlias = dict[str, Any]

_CALL_SECONDS = 3  # several must fit between two renewals of the Lease
_CONFIGMAP_SECONDS = 10  # they are large, and admission webhooks may look at them
_PAGE = 500
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(ControllerError):
    """A call has failed, which a later one need not."""


class Unavailable(ApiError):
    """A write may have happened all the same, or may yet."""


class Missing(ApiError):
    """There is no such object."""


class Conflict(ApiError):
    """The object exists already, or is not at the version that was named."""


class Api:
    """Any thread may use it. `account` is the folder with the files `token`, `ca.crt` and `namespace`."""

    def __init__(self, account: Path) -> None:
        self._token_file = account / "token"
        try:
            self._host, self._port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
            self._namespace = (account / "namespace").read_text().strip()
            self._tls = ssl.create_default_context(cafile=account / "ca.crt")
        except KeyError as error:
            raise UsageError(f"this is not a Kubernetes Pod: {error.args[0]} is not set") from None
        except OSError as error:
            raise UsageError(f"cannot read the Pod's service account in {account}: {error}") from None

    def get(self, path: str) -> Object:
        return self._call("GET", path)

    def metadata(self, kind: str, **selectors: str) -> Iterator[Object]:
        """Of every object that matches."""
        query = selectors | {"limit": str(_PAGE)}
        while True:
            page = self._call("GET", f"{kind}?{urlencode(query)}", accept=_METADATA_ONLY)
            yield from (item["metadata"] for item in page["items"] or ())
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    def create(self, kind: str, body: Object) -> Object:
        return self._call("POST", kind, body)

    def patch(self, path: str, changes: Object) -> Object:
        """With a `resourceVersion` in the changes' metadata, it is a compare-and-swap."""
        return self._call("PATCH", path, changes)

    def delete(self, path: str, **preconditions: str) -> None:
        """At once."""
        with suppress(Missing):
            self._call("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": preconditions})

    def _call(self, method: str, path: str, body: Object | None = None, accept: str = "application/json") -> Object:
        group = "apis/coordination.k8s.io/v1" if path.startswith("leases") else "api/v1"
        url, failed = f"/{group}/namespaces/{self._namespace}/{path}", f"{method} {path.partition('?')[0]} failed"
        headers = {"Accept": accept, "User-Agent": "elf-controller"}
        headers["Content-Type"] = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        seconds = _CONFIGMAP_SECONDS if path.startswith("configmaps") else _CALL_SECONDS
        # A connection for each call, so that none is ever found dead.
        connection = http.client.HTTPSConnection(self._host, self._port, timeout=seconds, context=self._tls)
        try:
            headers["Authorization"] = f"Bearer {self._token_file.read_text().strip()}"  # the kubelet renews it
            with closing(connection):
                connection.request(method, url, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                status, text = response.status, response.read().decode(errors="replace")
            if status < 300:
                return dict(json.loads(text))
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unavailable(f"{failed}: the API server does not answer ({error})") from None
        with suppress(ValueError, KeyError, TypeError):
            text = json.loads(text)["message"]
        kind = Unavailable if status == 429 or status >= 500 else {404: Missing, 409: Conflict}.get(status, ApiError)
        raise kind(f"{failed}: {text}")
