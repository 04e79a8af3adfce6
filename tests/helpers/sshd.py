"""A real sshd on loopback, with throw-away keys."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.helpers.runtimes import wait_for


def write_program(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def loopback(folder):
    """Yield a PATH whose ssh knows the host `loop`, and the same server as `stranger`, whose key it lacks.

    ssh finds the user's configuration through the password file, so only a wrapper can give it another.
    """
    server, client = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin"), shutil.which("ssh")
    if not server or not client:
        pytest.skip("needs OpenSSH's server and client")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "tmp dir").mkdir()
    (folder / "known").write_text(f"loop {(folder / 'host.pub').read_text()}")
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f'SetEnv "TMPDIR={folder}/tmp dir"\n'
        # Login scripts often print something.
        'ForceCommand printf Welcome; echo; exec sh -c "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "client").write_text(
        f"Host loop\nHostKeyAlias loop\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "bin").mkdir()
    write_program(folder / "bin" / "ssh", client, "-F", folder / "client")
    if os.getuid() == 0:
        # Started by root, sshd wants this empty folder, which a container lacks.
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([server, "-D", "-E", folder / "log", "-f", folder / "server"]) as sshd:
        try:
            wait_for(lambda: sshd.poll() is not None or _listens(port))
            assert sshd.poll() is None, (folder / "log").read_text()
            yield f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        finally:
            sshd.terminate()
