"""Evidence: takes the snapshots that agents upload, and gives one out with its part's history."""

import gzip
import tarfile
from typing import Annotated
from uuid import UUID

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from preflight.model.questions.common import NotOnRecordError
from preflight.model.snapshots import SnapshotList, SnapshotUpload, StoredSnapshot
from preflight_server.features.evidence_history import describe_history
from preflight_server.http.auth import FleetDep, own_node_only, readers_only
from preflight_server.http.openapi import REASON, RUN_ID, TIME
from preflight_server.http.routing import (
    FeatureRouter,
    NodeNameParam,
    Tag,
    openapi_body,
    parse_body,
    read_body,
)
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import nodes, snapshots, uptime_clock

MAX_UPLOAD_MIB = 12  # the largest snapshot in base64, and its faults
FULL_RETRY_SECONDS = 600
HISTORY_FILE = "history.txt"
GZIP = "application/gzip"

router = FeatureRouter(Tag(55, "Evidence", "The snapshots that agents take at faults."))


def build_evidence(fleet: Fleet, node: str, snapshot_id: UUID | None = None) -> bytes | None:
    """Return a snapshot and its part's history as one .tar.gz file, or None if there is none.

    By default it is the snapshot from when the node's present or latest fault first appeared.
    """
    wall_time = fleet.clock()
    with fleet.database.read() as connection:
        stored = snapshots.load_list(connection, node, fleet.settings.boot_grace)
        wanted = snapshot_id or stored.default
        if (snapshot := next((s for s in stored.snapshots if s.id == wanted), None)) is None:
            return None
        history = describe_history(connection, node, snapshot, wall_time)
        archive = snapshots.load_archive(connection, node, snapshot.id)
    return _prepend_file(HISTORY_FILE, history.encode(), wall_time, archive)


def nodes_with_snapshots(fleet: Fleet) -> set[str]:
    """Return the nodes of which any snapshot is stored."""
    with fleet.database.read() as connection:
        return snapshots.load_nodes(connection)


def _prepend_file(name: str, content: bytes, time: float, archive: bytes) -> bytes:
    """Add a file to a .tar.gz archive without decompressing that, since it came from a node.

    Gzip files that are joined read as one, and a tar archive is only a series of members.
    """
    member = tarfile.TarInfo(name)
    member.size, member.mtime = len(content), int(time)
    padding = bytes(-len(content) % tarfile.BLOCKSIZE)
    return gzip.compress(member.tobuf() + content + padding) + archive


@router.post(
    "/nodes/{name}/snapshots",
    dependencies=[Depends(own_node_only)],
    status_code=201,
    responses={200: {"description": "Already stored"}},
    openapi_extra=openapi_body("SnapshotUpload"),
)
async def post_snapshot(
    fleet: FleetDep, name: NodeNameParam, request: Request, response: Response
) -> StoredSnapshot:
    """Store a snapshot of a node that has reported. A repeated id is stored only once."""
    body = await read_body(request, MAX_UPLOAD_MIB)
    stored, is_new = await run_in_threadpool(_store, fleet, name, body)
    response.status_code = 201 if is_new else 200
    return stored


def _store(fleet: Fleet, name: str, body: bytes) -> tuple[StoredSnapshot, bool]:
    upload, wall_time = parse_body(SnapshotUpload, body), fleet.clock()
    try:
        with fleet.database.write() as connection:
            if not nodes.exists(connection, name):
                raise NotOnRecordError(f"name: {name} has never reported")
            now = uptime_clock.seconds_up(connection, wall_time)
            return snapshots.add(connection, name, upload, wall_time, now)
    except snapshots.NoRoomError as error:
        raise HTTPException(503, str(error), {"Retry-After": str(FULL_RETRY_SECONDS)}) from None


@router.get("/nodes/{name}/snapshots", dependencies=[Depends(readers_only)])
def list_snapshots(fleet: FleetDep, name: NodeNameParam) -> SnapshotList:
    """List a node's snapshots."""
    with fleet.database.read() as connection:
        return snapshots.load_list(connection, name, fleet.settings.boot_grace)


@router.get(
    "/nodes/{name}/evidence",
    dependencies=[Depends(readers_only)],
    response_class=Response,
    responses={
        200: {"description": "A .tar.gz file", "content": {GZIP: {"schema": {"type": "string"}}}}
    },
)
def get_evidence(
    fleet: FleetDep,
    name: NodeNameParam,
    snapshot: Annotated[UUID | None, Query(description="Its id, if not the `default`.")] = None,
) -> Response:
    """Return a snapshot, with its part's history and its peers' figures in `history.txt`."""
    if (evidence := build_evidence(fleet, name, snapshot)) is None:
        missing = f"snapshot: {name} has none with that id"
        raise NotOnRecordError(missing if snapshot else f"name: {name} has no snapshot of a fault")
    attachment = {"Content-Disposition": f'attachment; filename="{name}.tar.gz"'}
    return Response(evidence, headers=attachment, media_type=GZIP)


_INFO = {
    "id": RUN_ID,
    "time": TIME,
    "faults": [{"check": "rdma.link", "component": "ionic_3", "why": REASON}],
}
_STORED = _INFO | {"received": TIME, "bytes": 41250}
router.examples = {
    SnapshotUpload: _INFO | {"archive": "H4sIAAAAAAACAwMAAAAAAAAAAAA="},
    StoredSnapshot: _STORED,
    SnapshotList: {"snapshots": [_STORED], "default": RUN_ID},
}
