"""Two real processes that import little and compile nothing."""

import json
import socket
import subprocess
import sys

import pytest

from pdg_jax.devices.processes import gathered, together
from pdg_jax.errors import UserError

SCRIPT = """
import json, sys
import jax
from pathlib import Path
from pdg_jax.devices import processes
from pdg_jax.devices.processes import gathered, together
from pdg_jax.errors import Interrupted, UserError

address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)
seen = {"values": [gathered({"from": index, "round": each}) for each in range(12)][-1]}
for error in (UserError("No images."), OSError("No space."), Interrupted("Stopped.", 15), KeyError("bug")):
    try:
        with together():
            if index == 1:
                raise error
            with together():
                gathered("never answered")
    except Exception as caught:
        seen[type(error).__name__] = [type(caught).__name__, str(caught)]
processes.SECONDS_TO_APPEAR = 0
processes.require_shared_folder(Path(sys.argv[3]))
try:
    processes.require_shared_folder(Path(sys.argv[3], "elsewhere" if index else ""))
except UserError as error:
    seen["unshared"] = str(error)
seen["afterwards"] = gathered(index)
print(json.dumps(seen))
"""


def test_one_process_agrees_with_itself():
    assert gathered({"a": 1}) == [{"a": 1}]
    with pytest.raises(UserError, match=r"^Mine\.$"), together():
        raise UserError("Mine.")


def test_two_processes_share_values_and_errors_and_notice_an_unshared_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", SCRIPT, address, str(index), tmp_path] for index in range(2)]
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        first, second = (json.loads(each.communicate(timeout=120)[0].splitlines()[-1]) for each in processes)
    finally:
        for each in processes:
            each.kill()
    assert first["values"] == second["values"] == [{"from": 0, "round": 11}, {"from": 1, "round": 11}]
    assert first["afterwards"] == second["afterwards"] == [0, 1]
    assert all("not seen by process 1 on" in each["unshared"] for each in (first, second))
    assert not any(tmp_path.iterdir())
    where = f"Process 1, on {socket.gethostname()}"
    assert first["UserError"] == ["UserError", f"{where}: No images."]
    assert first["OSError"] == ["OSError", f"{where}: No space."]
    assert first["KeyError"] == ["UserError", f"{where}: KeyError: 'bug'"]
    assert first["Interrupted"] == second["Interrupted"] == ["Interrupted", "Stopped."]
    assert second["UserError"] == ["UserError", "No images."]
