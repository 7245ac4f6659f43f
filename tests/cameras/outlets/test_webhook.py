import base64
import json
import shutil
import ssl
import subprocess
import threading
import time

import pytest
import standardwebhooks

from evo.cameras.event_json import event_fields
from evo.cameras.outlets import delivery, webhook
from tests.cameras.stores import Receiver, configure, event, open_hub, store_events
from tests.fakes import HANG, until

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_WAIT_S", 0.002)
    monkeypatch.setattr(delivery, "LONGEST_WAIT_S", 0.02)


def in_turn(*statuses):
    rest = iter(statuses)
    return lambda event: next(rest, 204)


def test_the_reference_library_accepts_the_signature(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", f"{SECRET}\n")
    monkeypatch.setenv("PASSWORD", "p@ss/é")
    sent = event("enter", name="é\n", box=(1.0, 2.0, 3.0, 4.0))
    with Receiver(in_turn(503)) as receiver:
        url = receiver.url.replace("//", "//ann:${PASSWORD}@") + "/é?key=${PASSWORD}"
        hook = {"url": url, "secret_env": "HOOK_SECRET", "kinds": ["enter"]}
        with open_hub(tmp_path, webhooks=[hook]) as hub:
            store_events(hub, [event("in"), sent, event("out")])
            until(lambda: not hub.deliveries["webhook 1"].backlog)
    (_, first_try, _), (path, headers, body) = receiver.requests
    assert standardwebhooks.Webhook(SECRET).verify(body, headers) == event_fields(sent) | {"seq": 2}
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(SECRET).verify(body + b" ", headers)
    assert first_try["webhook-id"] == headers["webhook-id"] == f"evo_{hub.feed.identity}_2"
    assert path == "/hook/%C3%A9?key=p%40ss%2F%C3%A9"
    assert base64.b64decode(headers["Authorization"].split()[1]).decode() == "ann:p@ss/é"


def test_only_a_refusal_of_the_event_itself_skips_it(tmp_path, caplog):
    answers = in_turn(500, None, 401, 404, 429, 302, 200, 422, 200)
    with Receiver(answers) as receiver, open_hub(tmp_path, webhooks=receiver.url) as hub:
        receiver.reply_headers["Location"] = f"{receiver.url}/moved"
        store_events(hub, [event()] * 3)
        until(lambda: not hub.deliveries["webhook 1"].backlog)
    assert (receiver.tried, receiver.accepted) == ([1] * 7 + [2, 3], [1, 3])
    assert hub.deliveries["webhook 1"].totals == {"failed": 6, "refused": 1, "delivered": 2}
    assert {path for path, _, _ in receiver.requests} == {"/hook"}
    assert "Event 2 is skipped for webhook 1: it answered 422." in caplog.messages
    assert "/hook" not in caplog.text


def test_waits_double_up_to_a_limit_unless_the_receiver_asks_for_longer(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(delivery.Delivery, "_pause", lambda _, seconds: waits.append(seconds))
    monkeypatch.setattr(delivery.random, "uniform", lambda low, high: high)
    with Receiver(in_turn(*[500] * 6, 200, 429)) as receiver:
        with open_hub(tmp_path, webhooks=receiver.url) as hub:
            store_events(hub, [event()])
            until(lambda: receiver.accepted)
            receiver.reply_headers["Retry-After"] = "120"
            store_events(hub, [event()])
            until(lambda: receiver.accepted == [1, 2])
        assert waits == [0.002, 0.004, 0.008, 0.016, 0.02, 0.02, 120]


def test_delivery_goes_on_after_a_restart_and_a_new_webhook_gets_only_new_events(tmp_path):
    with Receiver(in_turn(200, *[503] * 9999)) as old, Receiver() as new:
        with open_hub(tmp_path, webhooks=[old.url]) as hub:
            store_events(hub, [event(), event("enter"), event()])
            until(lambda: hub.deliveries["webhook 1"].problem == "it answered 503.")
        old.answer = in_turn()
        with open_hub(tmp_path, webhooks=[old.url]) as hub:
            configure(hub, tmp_path, webhooks=[new.url, old.url])
            store_events(hub, [event()])
    assert list(dict.fromkeys(old.accepted)) == [1, 2, 3, 4, 5]
    assert old.accepted == sorted(old.accepted)
    assert json.loads(old.requests[-2][2])["kind"] == "leave"
    assert new.accepted == [5]


def test_a_receiver_that_hangs_holds_up_no_other_and_no_reload(tmp_path):
    release = threading.Event()
    with Receiver(lambda event: release.wait(HANG) and 200) as stuck, Receiver() as quick:
        with open_hub(tmp_path, webhooks=[quick.url, stuck.url]) as hub:
            store_events(hub, [event()] * 20)
            until(lambda: len(quick.accepted) == 20 and stuck.requests)
            waiting = hub.deliveries["webhook 2"]
            assert (waiting.backlog, stuck.accepted) == (20, [])
            configure(hub, tmp_path, webhooks=[quick.url])
            assert not waiting._thread.is_alive()
        release.set()


def test_a_silent_receiver_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_S", 0.05)
    with Receiver(lambda event: time.sleep(0.2)) as receiver:
        with open_hub(tmp_path, webhooks=receiver.url) as hub:
            store_events(hub, [event()])
            until(lambda: hub.deliveries["webhook 1"].problem == "timed out.")
            receiver.answer = in_turn()
            until(lambda: not hub.deliveries["webhook 1"].backlog)
        assert set(receiver.accepted) == {1}


@pytest.mark.skipif(not shutil.which("openssl"), reason="there is no openssl")
def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hook "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with Receiver(tls=tls) as receiver:
        with open_hub(tmp_path, webhooks=receiver.url) as hub:
            store_events(hub, [event()])
            until(lambda: "CERTIFICATE_VERIFY_FAILED" in str(hub.deliveries["webhook 1"].problem))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with open_hub(tmp_path, webhooks=receiver.url):
            until(lambda: receiver.accepted == [1])


def test_events_that_always_fail_are_skipped_once_a_later_one_is_taken(tmp_path, caplog):
    receiver = Receiver(lambda event: 500 if event["seq"] in (1, 3, 5) else 200)
    with receiver, open_hub(tmp_path, webhooks={"url": receiver.url, "kinds": "in"}) as hub:
        store_events(hub, [event(), event("out"), event(), event(), event()])
        until(lambda: receiver.tried.count(5) > delivery.FAILURES_BEFORE_LOOKING_AHEAD)
        assert receiver.accepted == [4]  # and 5 waits, since nothing shows that it is to blame
        store_events(hub, [event(), event()])
        until(lambda: not hub.deliveries["webhook 1"].backlog)
    totals = hub.deliveries["webhook 1"].totals
    assert (receiver.accepted, totals["delivered"], totals["refused"]) == ([4, 6, 7], 3, 3)
    assert "Event 3 is skipped for webhook 1: it answered 500. It took event 4." in caplog.messages


@pytest.mark.parametrize("status, order", [(500, [2, 1, 3]), (503, [1, 2, 3])])
def test_a_receiver_that_recovers_at_the_worst_moment_loses_nothing(tmp_path, status, order):
    answers = in_turn(*[status] * delivery.FAILURES_BEFORE_LOOKING_AHEAD)
    with Receiver(answers) as receiver, open_hub(tmp_path, webhooks=receiver.url) as hub:
        store_events(hub, [event()] * 3)
        until(lambda: not hub.deliveries["webhook 1"].backlog)
    assert receiver.accepted == order


def test_waiting_events_follow_a_new_password_but_not_a_new_address(tmp_path, caplog):
    with Receiver(lambda event: 401) as receiver:
        wrong, right = (receiver.url.replace("//", f"//ann:{word}@") for word in ("old", "new"))
        with open_hub(tmp_path, webhooks=[wrong, f"{wrong}/other"]) as hub:
            store_events(hub, [event()] * 2)
            configure(hub, tmp_path, webhooks=[right])
            receiver.answer = in_turn()
            until(lambda: {1, 2} <= {*receiver.accepted})
    [warning] = [message for message in caplog.messages if "Never sent" in message]
    assert warning == "Never sent to webhook 2, whose URL is no longer given: 2 events."
