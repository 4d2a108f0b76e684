"""The baseline for ingest: a FastAPI route that parses a report and does nothing with it."""

import threading

from fastapi import FastAPI

from preflight import Report
from preflight_server.http.serving import listen, serving, tune_interpreter

app = FastAPI()


@app.post("/api/v1/reports", status_code=201)
async def post_report(report: Report) -> dict[str, str]:
    return {"node": report.node}


if __name__ == "__main__":
    tune_interpreter()
    with serving(app, listen("127.0.0.1", 0)) as address:
        print(f"Listening on {address}, bare", flush=True)
        threading.Event().wait()
