import logging
import re

import pytest

from tests.serving.servers import serving

GUARDED = ["/v2", "/v2/models/m", "/metrics", "/v1/events", "/page/state"]


def test_a_token_guards_all_but_health(caplog):
    caplog.set_level(logging.DEBUG)
    with serving({}, token="s3cret") as server:
        for path in [*GUARDED, "/page/static/../state", "/v2/health/live/..", "/v2?token=s3cret"]:
            for value in (None, "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "Bearer \xe9"):
                reply = server.get(path, {"Authorization": value} if value else {})
                assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
                assert "s3cre" not in reply.error
        assert server.get("/v2/health/live").status == server.get("/v2/health/ready").status == 200
        proxied = {"Authorization": "bearer s3cret", "Host": "cameras.example"}
        assert server.get("/v2", proxied).status == 200
    assert "s3cre" not in caplog.text


def test_without_a_token_other_sites_are_refused():
    with serving({}) as server:
        for path in [*GUARDED, "/", "/v2/health/live"]:
            for origin in ("http://evil.example", "null", "http://127.0.0.1:1", "http://localhost"):
                reply = server.get(path, {"Origin": origin})
                assert (reply.status, "Origin" in reply.error) == (403, True)
            for host in ("evil.example", "127.0.0.1.evil.example", "localhost:1@evil", "10.0.0.1"):
                reply = server.get(path, {"Host": host, "Origin": f"http://{host}"})
                assert (reply.status, "Host" in reply.error) == (403, True)
        for host in (server.address, "LocalHost:8000", "[::1]:8000"):
            assert server.get("/v2", {"Host": host, "Origin": f"http://{host}"}).status == 200


def test_off_loopback_any_host_is_taken_but_no_other_origin():
    with serving({}, host="0.0.0.0") as server:  # only the app is told so
        assert server.get("/v2", {"Host": "nas:8000", "Origin": "http://nas:8000"}).status == 200
        assert server.get("/v2", {"Host": "nas:8000", "Origin": "http://nas:80"}).status == 403


@pytest.mark.parametrize("headers", [{}, {"Host": "evil.example"}])
def test_every_reply_has_the_security_headers(headers):
    with serving({}) as server:
        for path in ("/docs", "/v2", "/missing"):
            got = server.get(path, headers).headers
            assert got["Content-Security-Policy"].startswith("default-src 'none'")
            assert got["X-Content-Type-Options"] == "nosniff"
            assert got["Cross-Origin-Resource-Policy"] == "same-origin"


def test_the_docs_list_every_route_and_link_only_to_this_server():
    with serving({}) as server:
        page, paths = server.get("/docs").body.decode(), server.get("/openapi.json").json()["paths"]
        assert "/v1/engines/{name}/predict" in paths
        for path, operations in paths.items():
            assert f" {path}</h3>" in page
            for operation in operations.values():
                given = [p["name"] for p in operation.get("parameters", []) if p["in"] == "path"]
                assert given == re.findall(r"\{(\w+)", path)
        assert "//" not in page.replace(server.url, "") and "<script" not in page
        for link in re.findall(r'href="(.*?)"', page):
            assert server.get(f"/{link}").status == 200
