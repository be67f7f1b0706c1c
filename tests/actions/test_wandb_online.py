"""W&B's real client against a mock of the few requests that it makes, on loopback."""

import collections
import gzip
import http.server
import json
import os
import threading

import pytest

from expkit.runs import continuing
from expkit.runs.results import Results
from expkit.tracking import snapshot
from expkit.tracking.to_wandb import Wandb
from tests.report import written
from tests.report.written import ACCURACY

pytestmark = pytest.mark.slow


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if self.path.endswith("/file_stream"):
            code, answer = self.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body).get("files") or {})
        else:
            code, answer = self.graphql(**json.loads(body)) if self.path == "/graphql" else (404, {})
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def stream(self, run, files):
        if self.server.is_down:
            return 503, {}
        if rows := files.get("wandb-history.jsonl"):
            run["rows"][rows["offset"] :] = map(json.loads, rows["content"])
        if summary := files.get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        return 200, {}

    def graphql(self, query, variables=None, **_):
        runs, name = self.server.runs, (variables or {}).get("name")
        if "RunResumeStatus" in query:
            run = runs.get(name)
            bucket = run and {
                "id": name,
                "name": name,
                "summaryMetrics": json.dumps(run["summary"]),
                "historyLineCount": len(run["rows"]),
                "historyTail": json.dumps([json.dumps(row) for row in run["rows"][-1:]]),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
                "config": "{}",
                "tags": run["tags"],
            }
            return 200, {"data": {"model": {"bucket": bucket}}}
        if "UpsertBucket" in query:
            name = name or variables["id"]
            if name in self.server.deleted:
                return 410, {"errors": [{"message": f"run {name} was previously created and deleted"}]}
            runs[name]["tags"] = variables.get("tags") or runs[name]["tags"]
            project = {"id": "p", "name": "p", "entity": {"id": "me", "name": "me"}}
            return 200, {"data": {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}}
        if "CreateRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": own, "uploadUrl": url} for own in variables["files"]]
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}}
        return 200, {"data": {"viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}"}}}

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        variables = {"ERROR_REPORTING": "false", "BASE_URL": f"http://127.0.0.1:{own.server_port}", "API_KEY": "a" * 40}
        for name, value in (variables | {f"{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}).items():
            patch.setenv(f"WANDB_{name}", value)
        yield own
        import wandb

        wandb.teardown()
        own.shutdown()


@pytest.fixture
def server(mock):
    mock.runs = collections.defaultdict(lambda: {"rows": [], "summary": {}, "tags": []})
    mock.deleted, mock.is_down = set(), False
    return mock


def send(run, mode=None):
    tracker = Wandb(run, "p", None, mode)
    tracker.send(snapshot.take(run))
    tracker.close()


def table(server):
    return [run["summary"].get(ACCURACY) for run in server.runs.values()]


def curve(server):
    return [(row["global_step"], row[ACCURACY]) for row in [*server.runs.values()][-1]["rows"] if ACCURACY in row]


def test_the_summary_is_the_newest_step_and_only_the_current_run_has_one(tmp_path, server):
    run = written.run(tmp_path / "run", None, 0.6)
    send(run)
    Results(run).write(10, {ACCURACY: 0.1}, {})
    send(run)
    assert (table(server), curve(server)) == ([0.6], [(20, 0.6), (10, 0.1)])
    Results(run).write(20, {ACCURACY: 0.4}, {})
    send(run)
    assert table(server) == [None, 0.4]
    continuing.restart(run)
    send(written.run(run.path, 0.3))
    assert table(server) == [None, None, 0.3]
    assert [run["tags"] for run in server.runs.values()] == [["superseded"], ["superseded"], []]


def test_what_went_elsewhere_or_never_arrived_is_sent_again(tmp_path, server, monkeypatch):
    run = written.run(tmp_path / "run", 0.5, 0.6)
    send(run, "offline")
    server.is_down = True
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr("expkit.tracking.to_wandb._SECONDS_TO_FINISH", 0.5)
        send(run)
    server.is_down = False
    send(run)
    assert (table(server), curve(server)) == ([0.6], [(10, 0.5), (20, 0.6)])


def test_a_run_that_was_deleted_or_sent_from_a_lost_disk_gets_a_new_id(tmp_path, server):
    run = written.run(tmp_path / "run", 0.5, 0.6)
    send(run)
    server.deleted.add(server.runs.popitem()[0])
    send(run)
    assert table(server) == [0.6]
    next(run.internal.glob("wandb-*.json")).unlink()
    send(run)
    assert (table(server), curve(server)) == ([None, 0.6], [(10, 0.5), (20, 0.6)])
