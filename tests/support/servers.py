"""Stand-ins, on this machine's loopback, for the MMseqs2 server and for the host of the weights."""

import io
import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


def archive(files, mode="w:gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


@contextmanager
def serving(answer):
    """`answer(path, form, headers)` gives the body, or that with a status and how many of its bytes to send."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            reply = answer(self.path, {key: x[0] for key, x in form.items()}, self.headers)
            body, status, sent = reply if isinstance(reply, tuple) else (reply, 200, None)
            body = json.dumps(body).encode() if isinstance(body, dict) else body
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:sent])

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MMseqs:
    """`script` has what to answer before the usual reply, by the first words of the path."""

    def __init__(self, script=(), hits="", structures=(), change=lambda files: files):
        self.script, self.hits, self.structures, self.change = dict(script), hits, dict(structures), change
        self.submitted, self.paths = [], []

    def __call__(self, path, form, headers):
        assert headers["User-Agent"].startswith("foldspeed/")
        self.paths.append(path)
        for start, replies in self.script.items():
            if path.startswith(start) and replies:
                return reply(self.result(path)) if callable(reply := replies.pop(0)) else reply
        if form:
            self.submitted.append((form["mode"], form["q"].split()[1::2]))
            return {"status": "PENDING", "id": f"t{len(self.submitted) - 1}"}
        if path.startswith("/template/"):
            return archive(self.structures)
        return {"status": "COMPLETE"} if path.startswith("/ticket/") else self.result(path)

    def result(self, path):
        mode, sequences = self.submitted[int(path.rpartition("/t")[2])]

        def blocks(letter):  # In another order than they were asked for.
            rows = [f">{i}\n{x}\n>hit\n{letter}{x[1:]}\n\0" for i, x in enumerate(sequences, 101)]
            return "".join(reversed(rows))

        if mode.startswith("pair"):
            return archive(self.change({"pair.a3m": blocks("P")}))
        more = {"bfd.mgnify30.metaeuk30.smag30.a3m": blocks("E")} if mode == "env" else {}
        return archive(self.change({"uniref.a3m": blocks("W"), "pdb70.m8": self.hits} | more))
