"""Calls the Kubernetes API server through the official client.

Answers are parsed into the few fields that we read. The client's own models would keep every image
name of every node.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

from kubernetes import client, config
from pydantic import ValidationError

from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.scheduler.kubernetes.objects import ApiObject, Page, Status
from preflight.scheduler.protocol import SchedulerError
from preflight.version import __version__

PAGE_SIZE = 500
MAX_RETRY_AFTER_SECONDS = 60
MAX_CONNECTIONS = 32

T = TypeVar("T", bound=ApiObject)


class ApiError(SchedulerError):
    """The API server answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, is_unavailable=status == 429 or status >= 500)
        self.status = status


class ApiServer:
    """The API server that `KUBECONFIG` names, or else that of the cluster we run in.

    Each call is tried once, within `timeout` seconds, and raises `SchedulerError` if it fails.
    """

    def __init__(self, timeout: float) -> None:
        self._client, self._timeout = client.ApiClient(_load_configuration()), timeout
        self._client.user_agent = f"preflight/{__version__}"
        self._throttled_until = 0.0

    def get(self, path: str, shape: type[T]) -> T | None:
        """Return an object, or None if there is none."""
        try:
            return self._call("GET", path, shape)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def list(self, path: str, shape: type[T], **selectors: str) -> Iterator[T]:
        """Yield the objects of a collection, a page at a time."""
        page_shape: type[Page[T]] = Page[shape]  # type: ignore[valid-type]
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = self._call("GET", path, page_shape, query)
            yield from page.items
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def create(self, path: str, shape: type[T], body: Mapping[str, Any]) -> T:
        """Create an object, and return it."""
        return self._call("POST", path, shape, body=body)

    def patch(self, path: str, shape: type[T], body: Mapping[str, Any]) -> T:
        """Apply a strategic merge patch, and return the changed object."""
        content_type = "application/strategic-merge-patch+json"
        return self._call("PATCH", path, shape, body=body, content_type=content_type)

    def _call(
        self,
        method: str,
        path: str,
        shape: type[T],
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
        content_type: str = "application/json",
    ) -> T:
        if time.monotonic() < self._throttled_until:
            raise ApiError("the API server has asked us to wait", HTTPStatus.TOO_MANY_REQUESTS)
        try:
            request = self._client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*request, _request_timeout=self._timeout)
            content: bytes = response.response.data
        except Exception as error:  # from urllib3, TLS, a token's file or a login plugin
            message = f"no answer from the API server: {clip(str(error))}"
            raise SchedulerError(message, is_unavailable=True) from error
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            if (wait := response.response.headers.get("Retry-After", "")).isdecimal():
                self._throttled_until = time.monotonic() + min(int(wait), MAX_RETRY_AFTER_SECONDS)
            cause = _explain(content) or response.reason
            raise ApiError(f"the API server answered {response.status}: {cause}", response.status)
        try:
            return shape.model_validate_json(content)
        except ValidationError as error:
            raise SchedulerError(f"the answer to {method} {path} is not Kubernetes'") from error


def _load_configuration() -> client.Configuration:
    """Load the API server's address and our credentials, in the order that client-go tries."""
    configuration, kubeconfig = client.Configuration(), os.environ.get("KUBECONFIG")
    try:
        if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            config.load_kube_config(  # type: ignore[no-untyped-call]
                kubeconfig, client_configuration=configuration, persist_config=False
            )
    except Exception as error:  # the client lets the errors of YAML and of files through
        raise PreflightError(
            f"cannot load Kubernetes credentials from {kubeconfig or 'the usual places'}: "
            f"{clip(str(error)).rstrip('.')}; set KUBECONFIG, or run in a pod"
        ) from error
    configuration.retries = False  # the callers retry, from a fresh reading
    configuration.connection_pool_maxsize = MAX_CONNECTIONS
    return configuration


def _explain(content: bytes) -> str:
    """Return the message in an error's body. A proxy's body has none."""
    with suppress(ValidationError):
        return clip(Status.model_validate_json(content).message, 400)
    return ""
