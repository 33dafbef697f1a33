"""Keeping credentials out of messages, logs and stores."""

import re

_USER = re.compile(r"\b(\w+)://[^\s@/:]*(:[^\s@]*)?@")
# In Azure's URLs, what stands before the @ is a container.
_CONTAINER_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")


def redact(text: str) -> str:
    """Take the passwords and the query strings out of the URLs in a text."""
    text = _USER.sub(
        lambda url: url[0] if url[1] in _CONTAINER_SCHEMES and not url[2] else f"{url[1]}://", text
    )
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
