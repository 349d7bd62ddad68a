"""The access token that a page requires from other computers."""

from __future__ import annotations

import secrets
from pathlib import Path

from edge.config import Config, is_loopback
from edge.errors import EdgeError
from edge.files.atomic import write_atomically

MIN_TOKEN_LENGTH = 12


def get_token_path(config: Config) -> Path:
    return config.web.token_file or config.log_dir / "web-token"


def load_token(config: Config) -> str | None:
    """Return the token, or None on loopback. A new token file is readable by its owner only."""
    if is_loopback(config.web.host):
        return None
    path = get_token_path(config)
    if not path.exists():
        write_atomically(path, secrets.token_urlsafe(16) + "\n", mode=0o600)
    token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if len(token) < MIN_TOKEN_LENGTH:
        raise EdgeError(f"{path}: a token needs {MIN_TOKEN_LENGTH} characters or more")
    return token
