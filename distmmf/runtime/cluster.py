"""Starting a cluster on this machine, or joining one."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask.config
from distributed import Client, LocalCluster, Security
from distributed.comm import connect
from distributed.utils import silence_logging_cmgr

from distmmf.errors import InputError, TryAgainError
from distmmf.runtime.memory import default_workers, format_bytes, machine_memory, parse_bytes, task_memory
from distmmf.runtime.progress import log
from distmmf.runtime.workers import stall_timeout

_LOCAL_SETTINGS = {
    # Tasks keep to a budget, in reused buffers. Dask cannot spill those, and would pause for ever.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    # The sampling profiler takes the GIL a hundred times a second.
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.allowed-failures": 6,
}
# Ctrl-C reaches the whole process group, but the driver stops its workers itself.
_IGNORE_INTERRUPT = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
# The driver waits for each worker's last collection of garbage, which would take half a second.
_EXIT_QUICKLY = "import atexit, gc; atexit.register(gc.freeze)"


@contextmanager
def local_cluster(workers: int | None = None, memory_limit: str | int | None = None) -> Iterator[Client]:
    """Single-threaded worker processes that listen on loopback only. The client is not made the default."""
    workers = workers or default_workers()
    limit = machine_memory() // workers if memory_limit is None else parse_bytes(memory_limit)
    task_memory(limit)
    security = Security()
    # A frozen worker must be replaced before the job gives up on the whole cluster.
    settings = _LOCAL_SETTINGS | {"distributed.scheduler.worker-ttl": f"{stall_timeout() / 4}s"}
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=limit,
            host="127.0.0.1",
            protocol="tls://" if security.require_encryption else "tcp://",
            security=security,
            dashboard_address="127.0.0.1:0",
            preload=[_IGNORE_INTERRUPT, _EXIT_QUICKLY],
            silence_logs=_dask_log_level(),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        log.info("Started %d workers of %s each", workers, format_bytes(limit))
        log.debug("Scheduler at %s, dashboard at %s", cluster.scheduler_address, cluster.dashboard_link)
        yield client


@contextmanager
def joined_cluster(address: str) -> Iterator[Client]:
    """A client of a running scheduler. Certificates come from Dask's own settings."""
    with silence_logging_cmgr(_dask_log_level()):
        try:
            # Client takes a minute to report a wrong address or a missing certificate.
            asyncio.run(_knock(address))
            client = Client(address, set_as_default=False)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"cannot use the scheduler at {address}: {error}") from None
        except OSError as error:
            raise TryAgainError(
                f"cannot reach the scheduler at {address}: {error.__cause__ or error}"
            ) from None
        with client:
            yield client


async def _knock(address: str) -> None:
    connection = await connect(address, **Security().get_connection_args("client"))
    await connection.close()


def _dask_log_level() -> int:
    """Dask logs a traceback for each failure that reaches the user as one line anyway."""
    return logging.INFO if log.isEnabledFor(logging.DEBUG) else logging.CRITICAL
