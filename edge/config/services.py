"""Config tables of the daemon's services: broker, cab page, log and inference."""

from __future__ import annotations

import ipaddress
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from edge.config.field_types import ConfigPath, Name
from edge.files.toml import StrictModel


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Mqtt(StrictModel):
    """The MQTT broker."""

    url: str | None = Field(
        None,
        description="`mqtt://HOST:1883` or `mqtts://HOST:8883`. By default the daemon starts an "
        "embedded broker.",
    )
    embedded_port: int = Field(
        1883, ge=1, le=65535, description="The embedded broker's port on 127.0.0.1."
    )
    username: str | None = Field(None, description="The user name on the broker.")
    password_file: ConfigPath | None = Field(
        None,
        description="A file with the password. By default the password is read from "
        "`EDGE_MQTT_PASSWORD`.",
    )
    ca_file: ConfigPath | None = Field(
        None, description="The certificate authority. By default the system's."
    )
    cert_file: ConfigPath | None = Field(None, description="A client certificate.")
    key_file: ConfigPath | None = Field(None, description="The client certificate's private key.")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if "@" in url:
            raise ValueError("must hold no password; use mqtt.username and mqtt.password_file")
        parts = urlsplit(url)
        if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like mqtt://HOST:1883 or mqtts://HOST:8883")
        return url

    @model_validator(mode="after")
    def _check_credentials(self) -> Mqtt:
        if (self.ca_file or self.cert_file) and not self.tls:
            raise ValueError("certificates need a url that starts with mqtts://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.password_file and not self.username:
            raise ValueError("password_file needs username")
        return self

    @property
    def tls(self) -> bool:
        return urlsplit(self.url or "").scheme == "mqtts"

    @property
    def address(self) -> tuple[str, int]:
        if self.url is None:
            return "127.0.0.1", self.embedded_port
        parts = urlsplit(self.url)
        return str(parts.hostname), parts.port or (8883 if self.tls else 1883)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address[0])


class Web(StrictModel):
    """The cab page."""

    enabled: bool = Field(True, description="Serve the cab page.")
    host: str = Field(
        "127.0.0.1", description="The address to listen on. Other computers need the token."
    )
    port: int = Field(8380, ge=0, le=65535, description="The TCP port; 0 selects a free one.")
    token_file: ConfigPath | None = Field(
        None, description="Created when first needed. By default `web-token` in `log_dir`."
    )


class Log(StrictModel):
    """Photos and video in the field log. The spray records are never deleted."""

    quota_mb: float = Field(
        2000, ge=0, description="The disk space for photos and video; 0 stores none."
    )
    video: bool = Field(False, description="Record every frame that the network processes.")


class Inference(StrictModel):
    """How the network runs."""

    runtime: Literal["onnxruntime", "tensorrt"] | None = Field(
        None,
        description="By default `tensorrt` if it and pycuda are installed. A runtime that cannot "
        "run is an error; there is no fallback to the CPU.",
    )
    precision: Literal["int8", "fp16", "fp32"] | None = Field(
        None, description="By default the bundle's fastest variant."
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=64,
        description="ONNX Runtime's thread count. By default one for each core, up to 4.",
    )
    second_stage: bool = Field(
        True, description="Run the bundle's second stage, if it has one, on idle cores."
    )
    every_frame: bool = Field(
        False,
        description="Process every frame. By default frames are selected by distance travelled.",
    )


class Endpoint(StrictModel):
    """The part of a config that a receiver needs."""

    model_config = ConfigDict(extra="ignore")
    device: Name
    mqtt: Mqtt = Mqtt()
