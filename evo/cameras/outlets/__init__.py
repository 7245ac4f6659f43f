"""Outlets, which deliver stored events to other programs: webhooks and MQTT."""
