"""An HTTP proxy in front of a coordinator on this machine, at which requests meet their faults."""

import http.client
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultyProxy(ThreadingHTTPServer):
    """`choose_fault(path)` may take its time, and may return "cut", "garble" or "lose", which cuts only the answer."""

    daemon_threads = True

    def __init__(self, port, choose_fault):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.choose_fault, self.url = port, choose_fault, f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.sent.append((self.path, dict(self.headers), body))
        fault = self.server.choose_fault(self.path)
        if fault == "cut":
            return
        onward = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=30)
        with suppress(OSError):
            onward.request(self.command, self.path, body, dict(self.headers))
            response = onward.getresponse()
            answer = response.read()
            if fault != "lose":
                self.send_response_only(response.status)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer[::-1] if fault == "garble" else answer)
        onward.close()

    do_GET = do_POST = do_PUT = relay
