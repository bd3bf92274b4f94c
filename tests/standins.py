"""Loopback stand-ins for the Hub and for an OpenAI-compatible endpoint."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c" * 40


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # With the default of 5, a client's sixth connection waits a second to try again.


@contextmanager
def serving(answer):
    """`answer(method, path, headers, body)` gives a status, a body, and optionally headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, content, *headers = answer(self.command, unquote(self.path.partition("?")[0]), self.headers, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(OSError):
                self.send_response(status)
                for name, value in {"content-length": len(content), **dict(*headers)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_POST = do_HEAD = respond

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    def __init__(self):
        self.files, self.private, self.requests = {}, {}, []

    def env(self, url, folder):
        return {
            "HF_ENDPOINT": url,
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf/hub"),
            "HF_TOKEN": "stand-in",
            "HF_HUB_DISABLE_XET": "1",
        }

    def __call__(self, method, path, headers, body):
        self.requests.append(path)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.files.setdefault(repo, {})
            self.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"http://{headers['host']}/{repo}"}
        if path == "/api/validate-yaml":
            return 200, {}
        match = re.fullmatch(r"(?:/api/(?:models|datasets)|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+(?:/(.+))?)?", path)
        repo, action, name = match.groups() if match else (None, None, None)
        if repo not in self.files:
            return 404, {"error": "Repository not found"}, {"x-error-code": "RepoNotFound"}
        return self._in_repo(repo, action, name, body, headers["host"])

    def _in_repo(self, repo, action, name, body, host):
        files = self.files[repo]
        if action == "preupload":
            return 200, {
                "files": [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
            }
        if action == "commit":
            lines = [json.loads(line) for line in body.splitlines()]
            files |= {
                line["value"]["path"]: base64.b64decode(line["value"]["content"])
                for line in lines
                if line["key"] == "file"
            }
            for line in lines:
                if line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return 200, {"commitUrl": f"http://{host}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        if action == "tree":
            return 200, [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for path, data in files.items()
            ]
        if action == "resolve":
            if name not in files:
                return 404, {}, {"x-error-code": "EntryNotFound"}
            return 200, files[name], {"etag": hashlib.sha1(files[name]).hexdigest(), "x-repo-commit": COMMIT}
        return 200, {
            "id": repo,
            "sha": COMMIT,
            "private": self.private.get(repo, False),
            "siblings": [{"rfilename": path} for path in files],
        }


def completion(content=None, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice]}


def refusal(message, param=None):
    return 400, {"error": {"message": message, "type": "invalid_request_error", "param": param}}


def fault_in(messages):
    """What a chat API would object to in the order or the shape of these messages, if anything."""
    unanswered = []
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            if message.get("tool_call_id") not in unanswered:
                return f"message {number} answers no call that stands before it"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            return f"call {unanswered[0]} has no result before message {number}"
        if message["role"] == "system" and number > 0:
            return f"message {number} is a system message, which must come first"
        calls = message.get("tool_calls") or []
        if not all(isinstance(call["function"]["arguments"], str) for call in calls):
            return f"the arguments in message {number} are not a string"
        unanswered = [call["id"] for call in calls]
    if unanswered or messages[-1]["role"] not in ("user", "tool"):
        return "the last message must be the user's, or the last of the results"
    return None


@contextmanager
def chat_endpoint(answer):
    """As strict as a real chat API. `answer(body, headers)` sees only requests that it would take."""

    def respond(method, path, headers, raw):
        if method != "POST" or not path.endswith("/chat/completions"):
            return 404, {"error": {"message": "no such route"}}
        body = json.loads(raw)
        if fault := fault_in(body["messages"]):
            return refusal(fault, "messages")
        if not all(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"]) for tool in body.get("tools", ())):
            return refusal("a tool's name has a character that is not taken", "tools")
        return answer(body, headers)

    with serving(respond) as url:
        yield url
