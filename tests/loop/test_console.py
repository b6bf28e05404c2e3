import os
import signal
import threading

from jaxcp.loop.reporting import console
from jaxcp.runtime.signals import Signals


def test_long_work_is_announced_again_and_again_and_brief_work_is_not(monkeypatch):
    voice, lines, twice = console.Console(), [], threading.Event()
    monkeypatch.setattr(voice, "say", lambda line: (lines.append(line), len(lines) == 2 and twice.set()))
    monkeypatch.setattr(console, "_BRIEF_SECONDS", 1000)
    with voice.working("loading", "a little"):
        pass

    monkeypatch.setattr(console, "_BRIEF_SECONDS", 0)
    monkeypatch.setattr(console, "_QUIET_SECONDS", 0.01)
    with voice.working("compiling", "the step"):
        assert twice.wait(60)

    assert lines[0] == "compiling  the step" and lines[1].endswith(" s so far")


def test_a_signal_is_announced_by_a_thread_that_does_not_wait_for_the_step():
    signals, said = Signals(), []

    with signals.listening(lambda line: said.append((line, threading.current_thread() is threading.main_thread()))):
        signals.plan = "saving"
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.kill(os.getpid(), number)

    assert said == [("received   SIGUSR1: saving.", False)]
    assert signals.received == signal.SIGUSR1 and signal.set_wakeup_fd(-1) == -1
