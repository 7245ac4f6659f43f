"""A real service, a real mosquitto on loopback, and a subscriber whose session the broker keeps."""

import contextlib
import getpass
import json
import re
import shutil
import socket
import subprocess

import jinja2
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from tests.cameras.stores import event, open_hub, store_events
from tests.cli.test_serve import serve
from tests.fakes import HANG, until
from tests.serving.sites import camera, open_site, write_site
from tests.test_reload import edit

PASSWORD = "p@ss/word"
MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")

pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="there is no mosquitto")


class Broker:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"mqtt://ann:${{MQTT_PASSWORD}}@127.0.0.1:{self.port}"
        self.config, passwords = folder / "mosquitto.conf", folder / "passwords"
        subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "ann", PASSWORD], check=True)
        self.config.write_text(
            f"listener {self.port} 127.0.0.1\nuser {getpass.getuser()}\nlog_dest none\n"
            f"password_file {passwords}\npersistence true\npersistence_location {folder}/\n"
        )

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self.config])

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        until(is_listening)

    def stop(self):
        self.process.terminate()
        self.process.wait(HANG)

    @contextlib.contextmanager
    def subscriber(self, name="watcher"):
        """Yield each topic's latest payload, and the list of the events so far."""
        latest, events, subscribed = {}, [], []

        def receive(client, _, message):
            latest[message.topic] = message.payload.decode()
            if message.topic.endswith("/events"):
                events.append(json.loads(message.payload))

        client = Client(CallbackAPIVersion.VERSION2, name, clean_session=False)
        client.on_message, client.on_subscribe = receive, lambda *_: subscribed.append(True)
        client.username_pw_set("ann", PASSWORD)
        client.on_connect = lambda *_: client.subscribe("#", qos=1)  # which brings what is retained
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            until(lambda: subscribed)
            yield latest, events
        finally:
            client.disconnect()
            client.loop_stop()


@pytest.fixture
def broker(tmp_path, monkeypatch):
    monkeypatch.setenv("MQTT_PASSWORD", PASSWORD)
    broker = Broker(tmp_path)
    broker.start()
    yield broker
    broker.stop()


def discovered(latest):
    """Return each entity's config by its component, if its topic is one that discovery reads."""
    topics = (re.fullmatch(r"homeassistant/(\w+)/[a-z0-9_]+/config", topic) for topic in latest)
    return {each[1]: json.loads(latest[each[0]]) for each in topics if each and latest[each[0]]}


def render(config, payload):
    templates = jinja2.Environment()
    templates.filters["to_json"] = json.dumps
    template = templates.from_string(config["value_template"])
    return template.render(value=payload, value_json=json.loads(payload))


def test_events_occupancy_availability_and_discovery(tmp_path, broker):
    table = f'[events]\nmqtt = {{ url = "{broker.url}", topic = "my/shop" }}\n'
    door = "my/shop/front%2Fdoor %231"
    with broker.subscriber() as (latest, events):
        with open_site(tmp_path, camera('"front/door #1"'), table) as service:
            until(lambda: events and latest.get(f"{door}/yard/occupancy") == "1")
            entities = discovered(latest)
            assert entities.keys() == {"sensor", "binary_sensor", "event"}
            for config in entities.values():
                assert config["device"]["name"] == "front/door #1"
                topics = [each["topic"] for each in config["availability"]]
                until(lambda topics=topics: [*map(latest.get, topics)] == ["online"] * 2)
            assert latest[entities["sensor"]["state_topic"]] == "1"
            assert [render(entities["binary_sensor"], n) for n in "02"] == ["OFF", "ON"]
            shown = json.loads(render(entities["event"], latest[entities["event"]["state_topic"]]))
            assert shown["event_type"] == "enter" in entities["event"]["event_types"]

            edit(service.origin, "yard", "lawn")
            assert service.reload()
            until(lambda: len(events) == 3 and latest[f"{door}/yard/occupancy"] == "")
        until(lambda: latest["my/shop/status"] == "offline")
        assert [(each["seq"], each["name"], each["kind"]) for each in events] == [
            (1, "yard", "enter"),
            (2, "yard", "leave"),
            (3, "lawn", "enter"),
            (4, "lawn", "leave"),
        ]
    with broker.subscriber("late") as (kept, events):
        until(lambda: len(kept) == 6)
        assert (kept[f"{door}/status"], kept[f"{door}/lawn/occupancy"]) == ("offline", "0")
        assert "yard" not in str(kept) and not events


def test_what_was_removed_between_runs_is_cleared_and_another_servers_is_kept(tmp_path, broker):
    table = f'[events]\nstore = "site.db"\nmqtt = "{broker.url}"\n'
    (tmp_path / "other").mkdir()

    def kept():
        return [
            topic for topic, payload in latest.copy().items() if payload and "events" not in topic
        ]

    with broker.subscriber() as (latest, _):
        with open_site(tmp_path / "other", camera("shed"), table):
            until(lambda: latest.get("evo/shed/status"))
        with open_site(tmp_path, camera("door"), camera("till"), table):
            until(lambda: latest.get("evo/door/status") and latest.get("evo/till/status"))
        with open_site(tmp_path, camera("door", zone="lawn"), table):
            until(lambda: not any(re.search("till|door.yard", topic) for topic in kept()))
        topics = [re.sub(r"_\w{8}/config", "", each) for each in kept()]
    components = "event", "sensor", "binary_sensor"
    assert set(topics) == {
        *(f"homeassistant/{a}/evo_{b}" for a in components for b in ("shed_yard", "door_lawn")),
        *("evo/status", "evo/shed/status", "evo/door/status"),
        *("evo/shed/yard/occupancy", "evo/door/lawn/occupancy"),
    }


@pytest.mark.slow
def test_no_event_is_lost_through_a_restart_of_the_broker(tmp_path, broker):
    with broker.subscriber() as (latest, events), open_hub(tmp_path, mqtt=broker.url) as hub:
        store_events(hub, [event()] * 3)
        until(lambda: len(events) == 3 and not hub.deliveries["mqtt"].backlog)
        broker.stop()
        until(lambda: hub.deliveries["mqtt"].problem)
        store_events(hub, [event()] * 3)
        until(lambda: "Connection refused" in hub.deliveries["mqtt"].problem)
        assert hub.deliveries["mqtt"].backlog == 3
        latest.clear()
        broker.start()
        until(lambda: events[-1]["seq"] == 6 and latest.get("evo/status") == "online")
        assert list(dict.fromkeys(each["seq"] for each in events)) == [1, 2, 3, 4, 5, 6]
        assert hub.deliveries["mqtt"].problem is None


def test_events_wait_out_a_wrong_password_and_a_restart(tmp_path, broker, monkeypatch, caplog):
    with broker.subscriber() as (_, events):
        monkeypatch.setenv("MQTT_PASSWORD", "hunter2")
        with open_hub(tmp_path, mqtt=broker.url) as hub:
            store_events(hub, [event()] * 2)
            until(lambda: "not authorized" in str(hub.deliveries["mqtt"].problem))
        assert "hunter2" not in caplog.text
        monkeypatch.setenv("MQTT_PASSWORD", PASSWORD)
        with open_hub(tmp_path, mqtt=broker.url):
            until(lambda: [each["seq"] for each in events] == [1, 2])


@pytest.mark.slow
def test_the_broker_says_offline_for_a_server_that_is_killed(tmp_path, broker):
    config = write_site(tmp_path, f'[events]\nmqtt = "{broker.url}"\n')
    with broker.subscriber() as (latest, _), serve("--config", config) as (process, _):
        until(lambda: latest.get("evo/status") == "online")
        process.kill()
        until(lambda: latest["evo/status"] == "offline")
