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


def _stop_with_parent() -> None:
    """The sweep holds our input open. So if it is killed, this run saves and stops too."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int | str:
    # As in `pdg_jax.main`: importing and tracing make millions of small objects.
    gc.set_threshold(50_000)
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pdg_jax").setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        pdg_jax.train(job["config"], job["workdir"])
    except Interrupted as stop:
        return 128 + stop.signal
    except (UserError, OSError) as error:
        return f"Error: {error}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
