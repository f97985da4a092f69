"""As much of a W&B server, on loopback, as the real client needs to open, resume and fill a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandBServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.runs = {}
        """By id: what was upserted, and `lines` of history by their offsets."""
        self.deleted = set()
        """Ids that are refused for good."""
        self.stalled = threading.Event()
        """While set, requests get no answer."""
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client that was killed.

    def rows(self, run):
        lines = self.runs[run]["lines"]
        rows = (json.loads(lines[offset]) for offset in sorted(lines))
        return [{k: v for k, v in row.items() if not k.startswith("_")} for row in rows]

    def graphql(self, query, variables):
        entity = {"name": "someone"}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"lines": {}})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"name": run.get("project"), "entity": entity}
            bucket = {"id": name, "name": name, "project": project}
            return {"upsertBucket": {"bucket": bucket | {"displayName": run.get("displayName")}}}
        if "RunResumeStatus" in query:
            if (run := self.runs.get(variables["name"])) is None:
                return {"model": {"name": variables["project"], "entity": entity, "bucket": None}}
            last = [run["lines"][max(run["lines"])]] if run["lines"] else []
            bucket = {
                "id": variables["name"],
                "name": variables["name"],
                "summaryMetrics": run.get("summary", "{}"),
                "historyLineCount": len(run["lines"]),
                "historyTail": json.dumps(last),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "config": run.get("config", "{}"),
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"name": variables["project"], "entity": entity, "bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/f"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "someone", "username": "someone"}}
        return {}

    def stream(self, name, body):
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            self.runs[name]["lines"] |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self.runs[name]["summary"] = summary["content"][-1]
        if "exitcode" in body:
            self.runs[name]["exitcode"] = body["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests += 1
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.stalled.is_set():
            self.server._closing.wait()
            return
        raw = gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw
        answer, status = {}, 200
        if self.path == "/graphql":
            body = json.loads(raw)
            query, variables = body["query"], body.get("variables") or {}
            if "upsertBucket" in query and (name := variables.get("name")) in self.server.deleted:
                message = f"run {name} was previously created and deleted; try a new run id"
                answer, status = {"errors": [{"message": message}]}, 409
            else:
                answer = {"data": self.server.graphql(query, variables)}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(raw))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(answer))))
        self.end_headers()
        self.wfile.write(text.encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
