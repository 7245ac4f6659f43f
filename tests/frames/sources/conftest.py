import contextlib
import http.server
import shutil
import subprocess
import threading

import pytest


@pytest.fixture
def ffmpeg(tmp_path):
    """Runs the ffmpeg program in tmp_path."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")

    def run(arguments):
        command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *arguments.split()]
        subprocess.run(command, cwd=tmp_path, check=True)

    return run


@pytest.fixture
def serve(tmp_path):
    """Starts a server of tmp_path's files, or of what `respond(request)` answers with True."""
    with contextlib.ExitStack() as stack:

        def start(respond=lambda request: False, tls=None):
            class Handler(http.server.SimpleHTTPRequestHandler):
                def __init__(self, *arguments):
                    super().__init__(*arguments, directory=tmp_path)

                def do_GET(self):
                    with contextlib.suppress(OSError):
                        if not respond(self):
                            super().do_GET()

                def log_message(self, *_):
                    pass

                def begin(self, content_type="application/octet-stream"):
                    self.send_response(200)
                    self.send_header("Content-Type", content_type)
                    self.end_headers()

            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

        yield start
