"""One run of a sweep, as a process: `python -m pdg_jax.sweeps.worker`, with its config on the first line of input."""

import gc
import json
import logging
import os
import signal
import sys
import threading

import pdg_jax
from pdg_jax.errors import Interrupted, UserError
from pdg_jax.files.allocator import reuse_freed_memory
from pdg_jax.urls import as_urls


class _WithUrls(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_urls(super().format(record))


def _stop_with_parent() -> None:
    """The sweep holds our input open. So if it is killed, this run saves and stops too."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int | str:
    # Slurm's warning may reach every process of a job. It is for the parent, which answers with a SIGTERM.
    # Loader processes inherit this.
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)
    # As in `pdg_jax.main`: importing and tracing make millions of small objects.
    gc.set_threshold(50_000)
    reuse_freed_memory()
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(_WithUrls())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("pdg_jax").setLevel(logging.INFO)
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        pdg_jax.train(job["config"], job["workdir"])
    except Interrupted as stop:
        return 128 + stop.signal
    except (UserError, OSError) as error:
        return as_urls(f"Error: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
