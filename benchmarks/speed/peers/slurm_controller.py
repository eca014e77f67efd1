"""slurmctld with no authentication, accounting or slurmd, on nodes that it takes for a cloud's."""

import argparse
import getpass
import os
import socket
import subprocess
import time
from pathlib import Path

from benchmarks.speed.peers import harness

_CLIENTS = 8
_PORT = 6817
_NO_LIMIT = 10**6


def measure(arguments: argparse.Namespace, folder: Path) -> harness.Figures:
    # Slurm resolves with AI_ADDRCONFIG, which finds nothing if 127.0.0.1 is the only address.
    subprocess.check_call(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    usr = arguments.peers / "slurm" / "usr"
    (plugins,) = usr.glob("lib/*/slurm-wlm")
    os.environ["LD_LIBRARY_PATH"] = f"{plugins.parent}:{plugins}"
    os.environ["SLURM_CONF"] = str(_configure(folder, plugins, arguments.nodes))
    client, controller = folder / "client", folder / "slurmctld"
    libraries = [f"-I{usr}/include", f"-L{plugins.parent}", "-lslurm"]
    source = Path(__file__).with_name("slurm_client.c")
    subprocess.check_call(["gcc", "-O2", source, *libraries, "-o", client])
    controller.symlink_to(usr / "sbin" / "slurmctld-wlm")  # it ignores GPUs under another name
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen([controller, "-D", "-c"], stdout=log, stderr=log, cwd=folder)
    _await_controller(process)

    seconds, share = arguments.seconds, arguments.burst // _CLIENTS
    bursts = [_rate(_run_clients(client, _CLIENTS, seconds, share, "keep")) for _ in range(2)]
    alone = _run_clients(client, 1, seconds, _NO_LIMIT, "keep")
    return {
        "version": subprocess.check_output([controller, "-V"], text=True).split()[-1],
        "idle": harness.latency([granted - asked for asked, granted in alone]),
        "burst": harness.fastest(*bursts),
        "steady": _rate(_run_clients(client, _CLIENTS, seconds, _NO_LIMIT, "release")),
        "memory_mib": harness.memory_mib(),
    }


def _configure(folder: Path, plugins: Path, nodes: int) -> Path:
    settings = {
        "ClusterName": "bench",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": _PORT,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": getpass.getuser(),
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "PluginDir": plugins,
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "pid",
        "SlurmctldLogFile": folder / "controller.log",
        "SlurmctldDebug": "error",
        "MpiDefault": "none",
        "ProctrackType": "proctrack/pgid",
        "SchedulerType": "sched/builtin",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "GresTypes": "gpu",
        "MaxJobCount": 100_000,
        "SlurmdTimeout": 0,
        **dict.fromkeys(("SuspendTime", "ResumeTimeout"), 3600),
        **dict.fromkeys(("MailProg", "SuspendProgram", "ResumeProgram"), "/bin/true"),
    }
    gpus = harness.GPUS_PER_NODE
    machine = f"NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket=64 RealMemory=262144 Gres=gpu:{gpus}"
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName=n{number} {machine} State=CLOUD" for number in range(nodes)]
    lines += ["PartitionName=all Nodes=ALL Default=YES State=UP", ""]
    for card in range(gpus):
        (folder / f"gpu{card}").symlink_to(os.devnull)
    cards = f"NodeName=n[0-{nodes - 1}] Name=gpu File={folder}/gpu[0-{gpus - 1}]\n"
    (folder / "gres.conf").write_text(cards)
    (path := folder / "slurm.conf").write_text("\n".join(lines))
    return path


def _await_controller(process: "subprocess.Popen[bytes]") -> None:
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", _PORT)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError(f"slurmctld ended with status {process.returncode}")


def _run_clients(client: Path, count: int, *words: object) -> list[list[float]]:
    logs = [client.with_name(f"times-{number}") for number in range(count)]
    running = []
    for log in logs:
        with log.open("w") as output:
            running.append(subprocess.Popen([client, *map(str, words)], stdout=output))
    if any(process.wait() for process in running):
        raise RuntimeError("Slurm refused a request")
    lines = (line for log in logs for line in log.read_text().splitlines())
    return [[float(word) for word in line.split()] for line in lines]


def _rate(spans: list[list[float]]) -> harness.Figures:
    asked, granted = zip(*spans, strict=True)
    return harness.rate(len(spans), max(granted) - min(asked))


if __name__ == "__main__":
    harness.run_driver(measure)
