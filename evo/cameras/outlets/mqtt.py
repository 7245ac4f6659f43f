"""Publishes events, and the cameras' present state, to an MQTT broker."""

import logging
import sys
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client, DisconnectFlags, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from evo.cameras.event_json import event_json
from evo.cameras.event_settings import MqttSettings, login_of
from evo.cameras.outlets.delivery import Unavailable
from evo.cameras.outlets.mqtt_topics import (
    DISCOVERY_TOPICS,
    CameraState,
    retained_messages,
    status_of,
    topic_of,
    topics_left_by,
)
from evo.cameras.tracking.events import Event

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEP_ALIVE_S = 30
_RECONNECT_WAITS_S = 1, 30

log = logging.getLogger("evo")


class Mqtt:
    """An Outlet with one lasting connection, which paho's thread makes again when it is lost.

    State goes out at QoS 0, and all of it again on each connection, so none queues in an outage.
    What an earlier run left on the broker, of cameras and zones that are gone, is deleted.
    paho calls back under its own locks, so an event is never published under this object's.
    """

    def __init__(self, settings: MqttSettings, identity: str) -> None:
        self.problem: str | None = None
        self._root, self._identity = settings.topic, identity
        self._status_topic = topic_of(self._root, "status")
        self._changed = threading.Condition()
        self._acknowledged: set[int] = set()
        self._state_lock = threading.Lock()
        self._cameras: Mapping[str, CameraState] = {}
        self._retained: dict[str, str] = {}  # what was last sent to each topic
        self._left_over: set[str] = set()  # topics that the broker had kept
        self._knows_all_cameras = self._is_connected = self._is_closed = False

        url = urlsplit(settings.url)
        # With the same id after a crash, the broker ends the old session, and so sends its will,
        # before this one says that it is online.
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"evo{identity}")
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_disconnect, client.on_publish = self._on_disconnect, self._on_publish
        client.on_message = self._on_message
        client.will_set(self._status_topic, status_of(False), qos=1, retain=True)
        client.reconnect_delay_set(*_RECONNECT_WAITS_S)
        if login := login_of(url):
            client.username_pw_set(*login)
        if url.scheme == "mqtts":
            client.tls_set()
        client.connect_async(url.hostname or "", url.port or _PORTS[url.scheme], _KEEP_ALIVE_S)
        client.loop_start()

    def wants(self, event: Event) -> bool:
        return True

    def send(self, event: Event, message_id: str) -> None:
        """Wait for the broker's acknowledgement. paho sends it again after each reconnection."""
        with self._changed:
            self._acknowledged.clear()
        topic = topic_of(self._root, event.source, event.name, "events")
        number = self._client.publish(topic, event_json(event), qos=1).mid
        with self._changed:
            self._changed.wait_for(lambda: number in self._acknowledged or self._is_closed)
            if number not in self._acknowledged:
                raise Unavailable("the connection is closed.")

    def show(self, cameras: Mapping[str, CameraState], is_complete: bool) -> None:
        """Publish what has changed in the cameras' state, and clear what is gone."""
        with self._state_lock:
            self._cameras, self._knows_all_cameras = cameras, is_complete
            self._publish_state(only_changes=True)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        stopped = {name: state._replace(is_up=False) for name, state in self._cameras.items()}
        self.show(stopped, self._knows_all_cameras)
        self._client.publish(self._status_topic, status_of(False), retain=True)
        self._client.disconnect()  # which follows them
        # paho's thread may be in a connect that cannot be cut short, and loop_stop waits for it.
        stopper = threading.Thread(target=self._client.loop_stop, daemon=True)
        stopper.start()
        stopper.join(2.0)

    def _publish_state(self, only_changes: bool) -> None:
        if not self._is_connected:
            return
        wanted: dict[str, str] = {}
        for name, state in self._cameras.items():
            wanted |= retained_messages(self._root, self._identity, name, state)
        unwanted = set(self._retained)
        if self._knows_all_cameras:
            unwanted, self._left_over = unwanted | self._left_over, set()
        # An empty message deletes the one that the broker has kept.
        for topic, payload in (dict.fromkeys(unwanted, "") | wanted).items():
            if not only_changes or payload != self._retained.get(topic):
                self._client.publish(topic, payload, retain=True)
        self._retained = wanted

    def _on_connect(self, client: Client, _: Any, __: Any, reason: ReasonCode, ___: Any) -> None:
        if reason.is_failure:
            self._note_problem(f"the broker refused the connection: {str(reason).lower()}.")
        elif self._is_closed:
            client.disconnect()
        else:
            if self.problem:
                self.problem = None
                log.info("Events reach mqtt again.")
            with self._state_lock:
                self._is_connected = True
                self._publish_state(only_changes=False)
            client.publish(self._status_topic, status_of(True), retain=True)
            client.subscribe(DISCOVERY_TOPICS)

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        if message.retain:
            topics = topics_left_by(self._identity, message.topic, message.payload)
            with self._state_lock:
                if left_over := set(topics) - self._retained.keys():
                    self._left_over |= left_over
                    self._publish_state(only_changes=True)

    def _on_connect_fail(self, *_: Any) -> None:
        error = sys.exception()  # paho calls this as it handles the error, and does not pass it
        reason = getattr(error, "strerror", None) or error
        self._note_problem(f"cannot connect to the broker: {reason}.")

    def _on_disconnect(self, _: Client, __: Any, ___: DisconnectFlags, *____: Any) -> None:
        was_connected, self._is_connected = self._is_connected, False
        if was_connected or not self.problem:
            self._note_problem("the broker closed the connection.")

    def _on_publish(self, _: Client, __: Any, number: int, *___: Any) -> None:
        with self._changed:
            self._acknowledged.add(number)
            self._changed.notify_all()

    def _note_problem(self, problem: str) -> None:
        if problem != self.problem and not self._is_closed:
            self.problem = problem
            log.warning("Events wait for mqtt: %s", problem)
