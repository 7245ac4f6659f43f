"""What is shown of a URL: its scheme, host and port."""

import pytest

from evo._util.text import public_url, redact_urls, redact_words, redacted

ADDRESSES = [
    ("rtsp://cam:554", "rtsp://cam:554"),
    ("http://cam/", "http://cam/"),
    ("rtsp://me:secret@cam:554/1", "rtsp://***@cam:554/***"),
    ("rtsp://secret@cam", "rtsp://***@cam"),
    ("rtsp://a@b.org:se cret@cam/1", "rtsp://***@cam/***"),
    ("rtsp://me:12 34@cam", "rtsp://***@cam"),
    ("http://cam/snapshot.cgi?u=admin&p=secret", "http://cam/***"),
    ("rtsp://cam/user=admin_password=secret_channel=1.sdp", "rtsp://cam/***"),
    ("https://[::1]:8443#secret", "https://[::1]:8443/***"),
    ("srt://cam:9?streamid=#!::r=door,s=secret", "srt://cam:9/***"),
    ("http://cam/?next=rtsp://door/secret", "http://cam/***"),
    ("rtsp://me:${PASSWORD}@${HOST}:554/1", "rtsp://***@${HOST}:554/***"),
    # The host is in doubt.
    ("rtsp://cam:554/1?p=sec@ret", "rtsp://***"),
    ("rtsp://me:123/secret@cam/1", "rtsp://***"),
    ("rtsp://me:sec#ret@cam/1", "rtsp://***"),
    ("rtsp://me:secret", "rtsp://***"),
    ("rtsp://cam;p=secret", "rtsp://***"),
    ("hf://owner/repo@main/a.onnx", "hf://owner/repo@main/a.onnx"),
    ("file:///clips/a.mp4", "file:///clips/a.mp4"),
]
MISTYPED = [
    ("rtsp:/me:secret@cam/1", "rtsp:/***@cam/***"),
    ("rtsp:/cam/secret", "rtsp:/cam/***"),
    ("rtsp//me:secret@cam/1", "rtsp//***@cam/***"),
    ("me:secret@cam/1", "***@cam/***"),
    ("cam/video?p=secret", "cam/***"),
    ("cam:554/secret", "cam:554/***"),
    ("10.0.0.9/secret", "10.0.0.9/***"),
    ("/site/me:secret@cam/1", "/site/***@cam/***"),
    ("frames/key=7/a?.jpg", "frames/key=7/a?.jpg"),
    (r"C:\photos\icon@2x.png", r"C:\photos\icon@2x.png"),
    ("C:/photos/icon@2x.png", "C:/photos/icon@2x.png"),
]


@pytest.mark.parametrize(("address", "shown"), ADDRESSES + MISTYPED)
def test_an_address_shows_only_its_scheme_host_and_port(address, shown):
    assert redacted(address) == redacted(shown) == shown
    for message in "Cannot open {}: no answer.", "Not '{}'.", "No file matches {}.":
        assert redact_words(message.format(address)) == message.format(shown)


@pytest.mark.parametrize(("address", "shown"), ADDRESSES)
def test_a_message_that_is_redacted_twice_keeps_its_words(address, shown):
    for message in f"{shown} has sent no video.", f"{shown} (2)":
        assert redacted(message) == redact_urls(message) == message


def test_a_space_does_not_end_an_address():
    assert redacted("http://cam/v?p=open sesame") == "http://cam/***"
    assert redacted("rtsp://me:open se/same@cam/1") == "rtsp://***"
    assert redacted("rtsp://me:12 se/same@cam/1") == "rtsp://***"
    assert redact_urls("not 'http://cam/v?p=open sesame'.") == "not 'http://cam/***'."


def test_evos_own_urls_are_shown_whole():
    message = f"Cannot download {public_url('https://example.org/a.onnx')}: offline"
    assert redact_urls(message) == message
