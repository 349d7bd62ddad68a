"""MQTT: the daemon's side, the embedded broker, and the reference receiver."""
