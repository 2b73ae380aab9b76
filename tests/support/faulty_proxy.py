"""An HTTP proxy on loopback in front of one server, which cuts, holds or damages the downloads of large files."""

import http.client
import math
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGE_BYTES = 100_000
"""A file of this size counts as weights. Other replies pass unharmed."""


class FaultyProxy(ThreadingHTTPServer):
    """It passes the Host header on, so S3's signatures hold."""

    request_queue_size = 64
    """A download opens more connections at once than the default of 5, and the others would wait for seconds."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.host = f"127.0.0.1:{self.server_port}"
        self.sent_bytes = 0
        """Of weights, in all."""
        self.reply_bytes = math.inf
        """Each reply is cut after so many."""
        self.total_bytes = math.inf
        """Once so many have been sent in all, each reply is cut, or with `holds`, waits for `release`."""
        self.holds = False
        self.held = 0
        """How many replies wait."""
        self.damages = 0
        """How many of the next replies get a wrong byte."""
        self.ignores_ranges = False
        self.status = None
        """If set, it answers every request with this."""
        self.on_weights = lambda: None
        """Is called before a request for weights gets its reply."""
        self.lock = threading.Lock()
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release()
        self.shutdown()
        self.server_close()

    def release(self):
        self.total_bytes = math.inf
        self.released.set()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        if proxy.status:
            self.send_error(proxy.status)
            return
        headers = {name: value for name, value in self.headers.items() if name != "Range" or not proxy.ignores_ranges}
        connection = http.client.HTTPConnection(proxy.upstream)
        connection.request(self.command, self.path, headers=headers)
        reply = connection.getresponse()
        body = reply.read()
        connection.close()
        whole_bytes = int(reply.getheader("Content-Range", f"/{len(body)}").rpartition("/")[2])
        is_weights = self.command == "GET" and whole_bytes >= LARGE_BYTES
        if is_weights:
            proxy.on_weights()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if is_weights:
            self._send_weights(body)
        else:
            self.wfile.write(body)

    do_HEAD = do_GET

    def _send_weights(self, body):
        proxy = self.server
        with proxy.lock:
            if proxy.damages:
                proxy.damages -= 1
                body = bytes([body[0] ^ 1]) + body[1:]
            count = max(0, min(len(body), proxy.reply_bytes, proxy.total_bytes - proxy.sent_bytes))
            proxy.sent_bytes += count
            waits = proxy.holds and count < len(body)
            proxy.held += waits
        self.wfile.write(body[:count])
        if waits:
            proxy.released.wait()

    def log_message(self, *_):
        pass
