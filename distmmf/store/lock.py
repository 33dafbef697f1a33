"""One job at a time in a folder, without help from the storage.

Each contender writes a claim, then looks for others'. Of two that overlap, at least one sees the other.
"""

import json
import logging
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from distmmf.errors import InputError, TryAgainError, is_disk_full
from distmmf.store.folder import Folder

log = logging.getLogger("distmmf")

LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_ATTEMPTS = 4
_PREFIX = "lock-"


def _process_space() -> str:
    """Where this process's number is valid. A host name is not enough: containers share one, and hosts reboot."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _start_mark(pid: int) -> int | None:
    """When a live process started, in seconds since boot. That tells it from a later one with the same number."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time())
    return None


class Lock:
    """A claim that lapses when its process dies (seen at once on the same host) or stops renewing it."""

    def __init__(self, folder: Folder, what: str) -> None:
        self._folder, self._what = folder, what
        self._name = _PREFIX + uuid.uuid4().hex
        self._owner = {
            "host": socket.gethostname(),
            "space": _process_space(),
            "pid": os.getpid(),
            "started": _start_mark(os.getpid()),
        }
        self.has_displaced = False
        """Whether this took over a lease that had run out, whose owner may still be alive."""
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="distmmf-lease", daemon=True)

    def __enter__(self) -> Self:
        for _ in range(_ATTEMPTS):
            rivals = self._claim()
            if not rivals:
                self._renewer.start()
                return self
            self._folder.remove(self._name)
            name, (owner, age) = rivals.popitem()
            if owner.get("space") == self._owner["space"]:
                # Two that start together both step back; chance decides which returns first.
                time.sleep(random.SystemRandom().uniform(0.02, 0.2))
            elif not self._lapses(name, age):
                break
        raise TryAgainError(
            f"{self._what} is in use by process {owner.get('pid')} on {owner.get('host')}; "
            "try again when that has ended"
        )

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError, TryAgainError):
            self._folder.remove(self._name)
            self._folder.remove_partial_files()
            self._folder.remove_if_empty()

    def is_held(self) -> bool:
        return self._folder.modified(self._name) is not None

    def check(self) -> None:
        """Fail if the lease ran out and another job took over."""
        if not self.is_held():
            raise TryAgainError(f"this job lost its lock on {self._what} to another, and has changed nothing")

    def _write(self) -> None:
        self._folder.write(self._name, [json.dumps(self._owner).encode()])

    def _create(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._folder.create()
                return self._write()
            except OSError as error:
                if is_disk_full(error):
                    raise
                # A job that is leaving removes the folder if it finds it empty.
                if not attempts_left:
                    reason = error.strerror or error
                    raise InputError(
                        f"cannot write to {self._what} ({reason}); choose another place"
                    ) from None

    def _claim(self) -> dict[str, tuple[dict[str, Any], float]]:
        """Write our claim and clear away dead ones. Return the owners and ages of the rest."""
        self._create()
        now = self._folder.modified(self._name) or 0.0
        rivals = {}
        for name in self._folder.names():
            if name.startswith(_PREFIX) and name != self._name:
                owner, age = self._read_owner(name), now - (self._folder.modified(name) or 0.0)
                if self._is_alive(owner, age):
                    rivals[name] = owner, age
                else:
                    self.has_displaced |= owner.get("space") != self._owner["space"]
                    self._folder.remove(name)
        return rivals

    def _read_owner(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._folder.read(name))
        return {}

    def _is_alive(self, owner: dict[str, Any], age: float) -> bool:
        if owner.get("space") != self._owner["space"]:
            return age < LEASE_SECONDS
        started = _start_mark(owner["pid"])
        return started is not None and abs(started - owner["started"]) <= 1

    def _lapses(self, name: str, age: float) -> bool:
        """Wait out the lease of a claim from another host, unless its owner renews it."""
        log.info("%s is locked from another host; waiting up to %.0f s", self._what, LEASE_SECONDS - age)
        written = self._folder.modified(name)
        deadline = time.monotonic() + LEASE_SECONDS - age
        while (latest := self._folder.modified(name)) is not None and latest == written:
            time.sleep(LEASE_SECONDS / 30)
            if time.monotonic() > deadline:
                return True
        return latest is None

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            # A passing failure of the storage costs one renewal, not the lease.
            with suppress(OSError, TryAgainError):
                if not self.is_held():
                    return
                self._write()
