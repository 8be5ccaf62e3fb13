"""Does its imports once, then forks a Python process for each launcher that connects."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

import warm
from warm.launcher import READ_LATE

MOST_DESCRIPTORS = 64


def serve(name, listener, lifeline):
    def someone_calls():
        return lifeline not in select.select([listener, lifeline], [], [])[0]

    del sys.path[0]  # the tests' folder
    if not someone_calls():
        return
    for module in warm.IMPORTS[name]:
        with contextlib.suppress(ImportError):  # the fork will meet it again, and report it
            importlib.import_module(module)
    if name == "parity":
        warm.share_work()
    gc.freeze()  # else each fork's collector would touch, and so copy, every page
    while someone_calls():
        with listener.accept()[0] as launcher:
            if os.fork() == 0:
                listener.close()
                try:
                    watch(launcher, lifeline)
                finally:
                    os._exit(0)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def watch(launcher, lifeline):
    """Starts one process and reports its status. It is killed if its launcher is."""
    request, files, _, _ = socket.recv_fds(launcher, 2**20, MOST_DESCRIPTORS)
    arguments, folder, variables, numbers = marshal.loads(request)
    if (fork := os.fork()) == 0:
        launcher.close()
        os.close(lifeline)
        take_over(folder, variables, dict(zip(numbers, files, strict=True)))
        os._exit(run(*arguments))
    for file in files:
        os.close(file)

    def kill_if_abandoned():
        select.select([launcher, lifeline], [], [])
        for kill in (os.killpg, os.kill):  # it may not have made its group yet
            with contextlib.suppress(ProcessLookupError):
                kill(fork, signal.SIGKILL)

    threading.Thread(target=kill_if_abandoned).start()
    with contextlib.suppress(ConnectionError):
        launcher.sendall(b"%d\n" % fork)
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    launcher.sendall(b"%d\n" % status)


def take_over(folder, variables, files):
    """Gives this process the launcher's surroundings. `files` maps its descriptors to ours."""
    os.setsid()
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith(READ_LATE)]:
        del os.environ[name]
    os.environ.update(variables)
    # They move out of the way first, since one may have the number that another needs.
    moved = {
        number: fcntl.fcntl(file, fcntl.F_DUPFD, max(files) + 1) for number, file in files.items()
    }
    for file in files.values():
        os.close(file)
    for number, file in moved.items():
        os.dup2(file, number)
        os.close(file)
    # The old streams remember what kind of file they had.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        options = {"errors": getattr(sys, name).errors, "buffering": 1, "closefd": False}
        setattr(sys, name, os.fdopen(number, "w" if number else "r", **options))
    if "numpy.random" in sys.modules:  # or every fork would draw the same numbers
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def run(first, *rest):
    """What `python` does with these arguments, and its exit status."""
    status = 0
    try:
        if first == "-m":
            sys.argv[:], sys.path[:0] = rest, [str(Path.cwd())]
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
            exec(rest[0], {"__name__": "__main__"})
        else:
            sys.argv[:], sys.path[:0] = [first, *rest], [str(Path(first).resolve().parent)]
            runpy.run_path(first, run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
    os._exit(0)
