"""Stopping, in processes that import little and compile nothing."""

import itertools
import signal
import socket
import subprocess
import sys

import pytest

from pdg_jax.devices.signals import stop_request, stoppable
from pdg_jax.errors import STOPPED, Interrupted

SCRIPT = """
import ctypes, signal, sys, threading, time
from pdg_jax.config import RuntimeConfig
from pdg_jax.devices import signals
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.processes import gathered

index = int(sys.argv[2])
runtime = RuntimeConfig(coordinator=sys.argv[1], processes=2, process=index)
with signals.stoppable(lambda: join_cluster(runtime)):
    stop, points = signals.stop_request(), 0
    stop.defer()
    # Process 0 is seven points ahead when process 1 gets the signal.
    for _ in range(0 if index else 7):
        points += not stop.due()
    gathered(None)
    if index:
        signal.raise_signal(signal.SIGTERM)
    while not stop.signal:
        time.sleep(0.01)
    while not stop.due():
        points += 1
    print("points", points, "signal", stop.signal, flush=True)

def announce_once_stuck(mutex, uncontended):
    # A waiter marks the mutex from C. Any sooner, Python could still handle the signal.
    while mutex.raw == uncontended:
        time.sleep(0.01)
    print("waiting", flush=True)

signals.UNWINDING_SECONDS = 1
with signals.stoppable(lambda: None):
    try:
        gathered(None)
        if index:
            # Waits for itself, and like a collective it never lets Python handle a signal.
            mutex, library = ctypes.create_string_buffer(128), ctypes.CDLL(None)
            library.pthread_mutex_lock(mutex)
            threading.Thread(target=announce_once_stuck, args=(mutex, mutex.raw), daemon=True).start()
            library.pthread_mutex_lock(mutex)
        print("waiting", flush=True)
        gathered("never answered")
    finally:
        print("unwound", flush=True)
"""


def alone():
    return stoppable(lambda: None)


def test_with_nothing_to_save_a_stop_passes_every_handler_and_leaves_the_callers_own():
    def run(number):
        with alone():
            try:
                signal.raise_signal(number)
            except Exception:
                pytest.fail("The stop was taken for an error.")
            pytest.fail("The run went on.")

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted, match=STOPPED) as stopped:
        run(signal.SIGTERM)
    assert stopped.value.signal == signal.SIGTERM
    with pytest.raises(KeyboardInterrupt):
        run(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_deferred_stop_waits_for_the_next_point_and_only_a_second_ctrl_c_does_not():
    with alone():
        stop = stop_request()
        stop.defer()
        assert not stop.due()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            signal.raise_signal(number)
        assert stop.due()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.skipif(sys.platform != "linux", reason="A mutex of zeros is glibc's.")
def test_two_processes_stop_at_one_point_and_both_end_though_one_is_stuck():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", SCRIPT, address, str(index)] for index in range(2)]
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        for each in processes:
            assert "points 7 signal 15\n" in list(itertools.takewhile("waiting\n".__ne__, each.stdout))
        processes[1].terminate()
        printed, said = zip(*(each.communicate(timeout=120) for each in processes), strict=True)
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [143, 143], said
    assert all(STOPPED in each and "Traceback" not in each for each in said)
    assert printed == ("unwound\n", "")
