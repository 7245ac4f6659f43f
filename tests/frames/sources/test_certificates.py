"""No server gets a request before its certificate has been checked."""

import base64
import ssl
import subprocess

import pytest

import evo
from tests import clips
from tests.programs import evo_command

HLS = "-f lavfi -i testsrc=s=64x48:r=5:d=3 -pix_fmt yuv420p -g 5 -hls_time 1 -hls_playlist_type vod"


@pytest.fixture(autouse=True)
def clip(tmp_path):
    return clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 3)


@pytest.fixture
def certify(tmp_path):
    """Makes a certificate's file, and a server's context that presents it."""

    def make(name, alternative="IP:127.0.0.1", signer=None):
        path = tmp_path / f"{name}.pem"
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec"]
        command += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-subj", f"/CN={name}", "-out", path, "-keyout", f"{path}.key"]
        command += ["-addext", f"subjectAltName={alternative}"] if alternative else []
        command += ["-CA", signer, "-CAkey", f"{signer}.key"] if signer else []
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path, f"{path}.key")
        return path, context

    return make


@pytest.fixture
def impostor(certify, serve):
    """The URL of a server that is not trusted, which must get no request."""
    requests = []
    yield serve(requests.append, certify("impostor")[1])
    assert requests == []


def redirect(routes, **headers):
    def respond(request):
        if request.path not in routes:
            return False
        request.send_response(302)
        for name, value in {"Location": routes[request.path], **headers}.items():
            request.send_header(name, value)
        request.end_headers()
        return True

    return respond


def count_frames(url, **settings):
    with evo.open_source(url, live=False, **settings) as source:
        return len(list(source))


@pytest.mark.parametrize("scheme", ["https", "HTTPS", "rtsps", "rtmps", "tls"])
@pytest.mark.parametrize("path", ["a.mp4", "v.m3u8"])
def test_a_self_signed_server_is_refused_with_advice(impostor, scheme, path):
    server = impostor.removeprefix("https://")
    with pytest.raises(evo.FrameError, match=r"not trusted \(self.signed") as caught:
        count_frames(f"{scheme}://me:hunter2@{server}/{path}")
    assert f"-connect {server} " in str(caught.value)
    assert "pass verify=False" in str(caught.value)


@pytest.mark.parametrize("scheme", ["rtmpts", "gophers", "async:https"])
def test_tls_that_ffmpeg_would_not_check_is_refused(impostor, scheme):
    with pytest.raises(evo.FrameError):
        count_frames(impostor.replace("https", scheme) + "/9/a.mp4")


def test_the_advice_works(tmp_path, certify, serve, colours):
    url = f"{serve(tls=certify('door', None)[1])}/a.mp4"
    with pytest.raises(evo.FrameError) as caught:
        count_frames(url)
    subprocess.run(str(caught.value).split("`")[1], shell=True, cwd=tmp_path, check=True)
    for flag in "--ca-file=camera.pem", "--no-verify":
        flags = "--color", "rgb", "--json", flag
        assert evo_command("run", colours, url, *flags, cwd=tmp_path).stdout.count("\n") == 3


@pytest.mark.parametrize(
    ("name", "alternative", "is_signed"),
    [
        ("IP Camera", None, False),
        ("door", "IP:192.0.2.9", False),
        ("door", "DNS:*.example.org", False),
        ("door", "DNS:door.local", True),
    ],
)
def test_a_cameras_own_certificate_need_not_name_its_address(
    ffmpeg, certify, serve, name, alternative, is_signed
):
    ffmpeg(f"{HLS} v.m3u8")
    own, context = certify(name, alternative, certify("maker")[0] if is_signed else None)
    url = serve(tls=context)
    assert count_frames(f"{url}/a.mp4", verify=own) == 3
    assert count_frames(f"{url}/v.m3u8", verify=own) == 15
    namesake, _ = certify(name, alternative)
    for path in "a.mp4", "v.m3u8":
        with pytest.raises(evo.FrameError, match="not trusted"):
            count_frames(f"{url}/{path}", verify=namesake)


def test_a_certificate_without_a_usable_name_is_explained(certify, serve):
    own, context = certify("192.0.2.9", None)
    with pytest.raises(evo.FrameError, match="holds no name that can be checked"):
        count_frames(serve(tls=context).replace("https", "rtsps"), verify=own)
    assert count_frames(f"{serve(tls=context)}/a.mp4", verify=own) == 3  # Python needs no name


def test_an_authoritys_certificates_must_name_the_host(certify, serve, monkeypatch):
    authority, _ = certify("authority")
    named = serve(tls=certify("door", signer=authority)[1])
    misnamed = serve(tls=certify("yard", "IP:192.0.2.9", authority)[1])
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    for verify in True, authority:
        assert count_frames(f"{named}/a.mp4", verify=verify) == 3
        with pytest.raises(evo.FrameError, match=r"not trusted \(IP address mismatch"):
            count_frames(f"{misnamed}/a.mp4", verify=verify)


@pytest.mark.parametrize("is_tls", [False, True])
@pytest.mark.parametrize("path", ["/a.mp4", "/v.m3u8"])
def test_a_redirect_is_checked(certify, serve, impostor, is_tls, path):
    own, context = certify("door")
    url = serve(redirect({path: impostor + path}), context if is_tls else None)
    with pytest.raises(evo.FrameError, match=f"{impostor[8:]} is not trusted"):
        count_frames(url + path, verify=own if is_tls else True)


@pytest.mark.parametrize("stray", ["v0.ts", "v2.ts", "key", "v.m3u8"])
@pytest.mark.parametrize("path", ["/main.m3u8", "/watch"])
def test_all_that_a_playlist_names_is_checked(
    tmp_path, ffmpeg, certify, serve, impostor, stray, path
):
    (tmp_path / "key").write_bytes(bytes(range(16)))
    (tmp_path / "info").write_text("key\nkey\n")
    ffmpeg(f"{HLS} -hls_key_info_file info -b:v 50k -master_pl_name main.m3u8 v.m3u8")
    own, context = certify("door")
    url = serve(redirect({"/watch": "/main.m3u8"}), context) + path
    assert count_frames(url, verify=own) == count_frames(url, verify=False) == 15
    for playlist in tmp_path.glob("*.m3u8"):
        playlist.write_text(playlist.read_text().replace(stray, f"{impostor}/{stray}"))
    with pytest.raises(evo.FrameError, match=f"{impostor[8:]} is not trusted"):
        count_frames(url, verify=own)


@pytest.mark.parametrize("flags", ["", "-hls_flags single_file", "-hls_segment_type fmp4"])
def test_hls_keeps_its_password_cookie_and_folder_after_a_redirect(tmp_path, ffmpeg, serve, flags):
    (tmp_path / "moved").mkdir()
    ffmpeg(f"{HLS} {flags} moved/v.m3u8")
    move = redirect({"/v.m3u8": "/moved/v.m3u8"}, **{"Set-Cookie": "seat=7; Path=/"})

    def respond(request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'me:p#ss').decode()}":
            request.send_response(401)
            request.send_header("WWW-Authenticate", 'Basic realm="door"')
            request.end_headers()
        elif request.headers["Cookie"] == "seat=7":
            return False
        elif not move(request):
            request.send_error(403)
        return True

    assert count_frames(serve(respond).replace("//", "//me:p#ss@") + "/v.m3u8") == 15


def test_a_playlist_cannot_name_a_local_file(tmp_path, ffmpeg, serve):
    ffmpeg(f"{HLS} -hls_base_url file://{tmp_path}/ v.m3u8")
    with pytest.raises(evo.FrameError, match="Cannot open"):
        count_frames(f"{serve()}/v.m3u8")


@pytest.mark.parametrize(
    ("verify", "reason"), [(1, "not int"), ("gone.pem", "cannot read"), (__file__, "holds none")]
)
def test_a_bad_verify_is_refused(clip, verify, reason):
    with pytest.raises(evo.ConfigError, match=reason):
        evo.open_source(clip, verify=verify)


def test_a_configs_camera_is_verified_by_default(tmp_path, impostor, colours):
    url = impostor.replace("://", "://me:hunter2@") + "/a.mp4?u=admin&p=sesame"
    (tmp_path / "site.toml").write_text(
        f"[engines.main]\nmodel = '{colours}'\npreprocess = {{}}\n"
        f"[cameras.door]\nsource = '{url}'\n"
    )
    done = evo_command("run", "--config=site.toml", "--limit=1", cwd=tmp_path)
    shown = done.stdout + done.stderr
    assert done.returncode == 1
    assert "is not trusted" in shown
    assert "hunter2" not in shown and "sesame" not in shown
