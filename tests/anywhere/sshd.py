"""A real sshd with keys of its own, and the client's settings that lead to it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

SSHD = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin:/sbin")
PASSPHRASE = "open sesame"


def make_keys(folder):
    if not (SSHD and shutil.which("ssh")):
        pytest.skip("needs OpenSSH's server and client")
    folder.mkdir()
    for name, passphrase in (("host", ""), ("user", ""), ("locked", PASSPHRASE)):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", passphrase]
        subprocess.run([*keygen, "-f", folder / name], check=True)
    public = {path.stem: path.read_text() for path in folder.glob("*.pub")}
    (folder / "authorized").write_text(public["user"] + public["locked"])
    (folder / "known").write_text(f"* {public['host']}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # its service would have made it


def sshd_command(keys, address, port, session_env):
    variables = " ".join(f'"{name}={value}"' for name, value in session_env.items())
    config = keys / f"sshd-{address}-{port}"
    config.write_text(
        f"ListenAddress {address}:{port}\nHostKey {keys}/host\n"
        f"AuthorizedKeysFile {keys}/authorized\nStrictModes no\nPidFile none\n"
        f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv {variables}\n"
    )
    return [SSHD, "-D", "-e", "-f", config]


def ssh_command(keys, hosts="", key="user"):
    """For SLOTBUS_SSH. It stands for the user's ~/.ssh."""
    config = keys / f"ssh-{key}"
    config.write_text(
        f"{hosts}\nHost *\nIdentityFile {keys}/{key}\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {keys}/known\nKexAlgorithms curve25519-sha256\n"
    )
    return shlex.join(["ssh", "-F", str(config)])
