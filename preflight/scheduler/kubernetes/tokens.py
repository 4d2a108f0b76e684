"""Finds out which node an agent is on, from its pod-bound service account token.

The API server signs the pod's node into the token, by default since Kubernetes 1.30. With the
NodeRestriction admission plugin, it gives a kubelet tokens only for that kubelet's own pods.
"""

import base64
from functools import cached_property

from pydantic import Field, FiniteFloat

from preflight.model.base_record import clip
from preflight.scheduler.kubernetes.api_server import ApiServer
from preflight.scheduler.kubernetes.objects import ApiObject
from preflight.scheduler.protocol import TokenRefusedError

AUDIENCE = "preflight"
AGENT_ACCOUNT = "preflight-agent"
DEFAULT_NAMESPACE = "preflight"

_API = "/apis/authentication.k8s.io/v1"
_ACCOUNT_PREFIX = "system:serviceaccount:"
_POD_NAME = "authentication.kubernetes.io/pod-name"
_NODE_NAME = "authentication.kubernetes.io/node-name"


class Claims(ApiObject):
    aud: tuple[str, ...]
    exp: FiniteFloat


class User(ApiObject):
    username: str = ""
    extra: dict[str, list[str]] = Field(default_factory=dict)


class TokenReviewStatus(ApiObject):
    authenticated: bool = False
    audiences: tuple[str, ...] = ()
    user: User = User()
    error: str = ""


class TokenReview(ApiObject):
    status: TokenReviewStatus


class SelfSubjectReviewStatus(ApiObject):
    user_info: User


class SelfSubjectReview(ApiObject):
    status: SelfSubjectReviewStatus


class ServiceAccountTokens:
    """A `TokenReviewer` that accepts the agents' service account, in the server's own namespace."""

    def __init__(self, api: ApiServer) -> None:
        self._api = api

    def read_expiry(self, token: str) -> float:
        """Return the expiry that a token claims, which its review does not give."""
        try:
            payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
            claims = Claims.model_validate_json(payload)
        except ValueError:
            raise TokenRefusedError("that is not a projected service account token") from None
        _require_audience(claims.aud)
        return claims.exp

    def review(self, token: str) -> str:
        """Return the node of the pod that has this token."""
        body = {"spec": {"token": token, "audiences": [AUDIENCE]}}
        status = self._api.create(f"{_API}/tokenreviews", TokenReview, body).status
        user = status.user
        if not status.authenticated:
            cause = clip(status.error, 200) or "it gave no cause"
            raise TokenRefusedError(f"Kubernetes does not accept that token: {cause}")
        _require_audience(status.audiences)  # an authenticator may ignore the ones asked for
        if user.username != self._agent_username:
            raise TokenRefusedError(
                f"that token is {clip(user.username)}'s, but agents run as {self._agent_username}"
            )
        if not user.extra.get(_POD_NAME):
            raise TokenRefusedError("that token is bound to no pod; use a projected volume's")
        if not (nodes := user.extra.get(_NODE_NAME)):
            raise TokenRefusedError(
                "that token names no node; its pod must be on one, in Kubernetes 1.30 or later"
            )
        return nodes[0]

    @cached_property
    def _agent_username(self) -> str:
        """The agents' user name. Asking who we are needs no role."""
        review = self._api.create(f"{_API}/selfsubjectreviews", SelfSubjectReview, {})
        ours, namespace = review.status.user_info.username, DEFAULT_NAMESPACE
        if ours.startswith(_ACCOUNT_PREFIX):
            namespace = ours.removeprefix(_ACCOUNT_PREFIX).partition(":")[0]
        return f"{_ACCOUNT_PREFIX}{namespace}:{AGENT_ACCOUNT}"


def _require_audience(audiences: tuple[str, ...]) -> None:
    if AUDIENCE not in audiences:
        raise TokenRefusedError(f"that token lacks the audience `{AUDIENCE}`")
