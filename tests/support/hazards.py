"""A private machine for a shell line: its own mounts, network and processes, which all end with the line.

As a program, it sets one trap there, and goes on in the background:

    hazards.py deaf FOLDER    a FUSE mount that never reads a request; who waits on it can be killed
    hazards.py mute FOLDER    one that reads each and never answers; who waits on it can't
    hazards.py silent         a DNS server, and a web server on port 8080, that never answer
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import sys

FUSE_INIT = 26
PRELUDE = f"""
ip link set lo up
hazard() {{ {sys.executable} -B {__file__} "$@" || exit 99; }}
left() {{  # names what still lives, the hazards and this shell aside, and what the kernel won't let die
    for _ in $(seq 100); do
        found=
        for each in /proc/[0-9]*; do
            words=(); mapfile -d '' words 2>/dev/null <$each/cmdline
            read -r _ _ state _ 2>/dev/null <$each/stat; [ "$state" = D ] && continue
            case "$each ${{words[*]}}" in "/proc/1 "* | *hazards.py* | "$each ") ;; *) found="${{words[*]}}" ;; esac
        done
        [ "$found" ] || return 0
        sleep 0.1
    done
    echo "LEFT $found"
}}
"""


def sandbox(line, cwd, **variables):
    """Run a bash line; fail if it shows a traceback or leaves a process behind. Gives its output and errors."""
    from tests.support.rig import NAMESPACES
    from tests.support.running import environment

    words = ["setpriv", "--pdeathsig", "KILL", *NAMESPACES, "bash", "-c", f"{PRELUDE}\n{line}\ncd /; left"]
    done = subprocess.run(
        words, cwd=cwd, env=environment(**variables), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True, errors="replace", timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout
    for sign in ("Traceback", "LEFT ", "crashed at", "internal error"):
        assert sign not in " ".join(done.stdout.split()), done.stdout
    return done.stdout


def hang_folder(folder, reads):
    """The connection is aborted when this process ends, which frees all who wait."""
    os.makedirs(folder, exist_ok=True)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    if ctypes.CDLL(None).mount(b"hung", os.fsencode(folder), b"fuse", 0, options):
        sys.exit("FUSE can't be mounted here")
    _go_to_background()
    while reads:
        _, operation, unique = struct.unpack_from("IIQ", os.read(device, 2**21))
        if operation == FUSE_INIT:
            answer = struct.pack("IIIIHHI", 7, 22, 0, 0, 16, 12, 4096)
            os.write(device, struct.pack("IiQ", 16 + len(answer), 0, unique) + answer)
    signal.pause()


def hang_network():
    with socket.socket(type=socket.SOCK_DGRAM) as names, socket.create_server(("127.0.0.1", 8080)):
        names.bind(("127.0.0.1", 53))
        _go_to_background()
        signal.pause()


def _go_to_background():
    if os.fork():
        os._exit(0)
    os.setsid()
    os.closerange(0, 3)


if __name__ == "__main__":
    hang_network() if sys.argv[1] == "silent" else hang_folder(sys.argv[2], reads=sys.argv[1] == "mute")
