"""etcd and kube-apiserver on loopback, and a client for them."""

import contextlib
import http.client
import json
import queue
import secrets
import ssl
import subprocess
import threading
import time
from pathlib import Path

PODS = "/api/v1/namespaces/default/pods"
_HOST, _PORT = "127.0.0.1", 6443
_START_DEADLINE_S = 240
_NAMES_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class ControlPlane:
    def __init__(self, programs: Path, folder: Path) -> None:
        self._programs, self._folder = programs, folder
        self._key, self._certificate = folder / "tls.key", folder / "tls.crt"
        self._token = secrets.token_hex(16)
        self._thread = threading.local()
        subject = ["-subj", "/CN=bench", "-addext", f"subjectAltName=IP:{_HOST}"]
        files = ["-keyout", self._key, "-out", self._certificate]
        new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
        subprocess.run([*new, *subject, *files], check=True, capture_output=True)
        self._tls = ssl.create_default_context(cafile=self._certificate)

    def version(self, program: str) -> str:
        said = subprocess.check_output([self._programs / program, "--version"], text=True)
        return said.splitlines()[0].split()[-1].removeprefix("v")

    def start(self) -> None:
        clients, members = f"http://{_HOST}:2379", f"http://{_HOST}:2380"
        self._launch(
            "etcd",
            data_dir=self._folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=members,
            initial_advertise_peer_urls=members,
            initial_cluster=f"default={members}",
        )
        self._launch(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address=_HOST,
            advertise_address=_HOST,
            endpoint_reconciler_type="none",
            cert_dir=self._folder,
            tls_cert_file=self._certificate,
            tls_private_key_file=self._key,
            service_account_key_file=self._certificate,
            service_account_signing_key_file=self._key,
            service_account_issuer=f"https://{_HOST}:{_PORT}",
            service_cluster_ip_range="10.0.0.0/24",
            token_auth_file=self._write("tokens", f"{self._token},bench,1,system:masters\n"),
            authorization_mode="RBAC",
            # No controller runs that would give pods an account, or untaint nodes.
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
            profiling="false",
        )
        give_up_at = time.monotonic() + _START_DEADLINE_S
        while True:
            try:
                self.call("GET", "/readyz")
                self.call("GET", "/api/v1/namespaces/default")
                return
            except OSError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(0.2)

    def start_scheduler(self, rate_limit: int, percent_scored: int) -> subprocess.Popen[bytes]:
        server = {"server": f"https://{_HOST}:{_PORT}"}
        server["certificate-authority"] = str(self._certificate)
        access = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bench", "cluster": server}],
            "users": [{"name": "bench", "user": {"token": self._token}}],
            "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
            "current-context": "bench",
        }
        path = str(self._write("kubeconfig", json.dumps(access)))
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": path, "qps": rate_limit, "burst": rate_limit},
            "leaderElection": {"leaderElect": False},
            "percentageOfNodesToScore": percent_scored,
        }
        file = self._write("scheduler.json", json.dumps(config))
        return self._launch("kube-scheduler", config=file, bind_address=_HOST, secure_port=0)

    def call(self, method: str, path: str, body: object = None) -> None:
        """Each thread keeps its connection. Replies are not parsed, so they come as protobuf."""
        connection = vars(self._thread).pop("connection", None) or self._connect()
        headers = self._headers("application/vnd.kubernetes.protobuf, */*")
        connection.request(method, path, body and json.dumps(body).encode(), headers)
        reply = connection.getresponse()
        content = reply.read()
        self._thread.connection = connection
        if reply.status >= http.client.MULTIPLE_CHOICES:
            raise OSError(f"{method} {path}: {reply.status} {content[:300]!r}")

    def watch_bindings(self, bound: "queue.Queue[tuple[str, float]]") -> None:
        """Each pod's name, once, with the time at which it was seen to have a node."""
        path, seen = f"{PODS}?watch=1&resourceVersion=0&fieldSelector=spec.nodeName%21%3D", set()
        while True:  # the server drops a watcher that lags
            with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
                connection = self._connect()
                connection.request("GET", path, headers=self._headers(_NAMES_ONLY))
                for line in connection.getresponse():
                    now, event = time.perf_counter(), json.loads(line)
                    name = event["object"]["metadata"].get("name")
                    if event["type"] == "ADDED" and name not in seen:
                        seen.add(name)
                        bound.put((name, now))
            time.sleep(0.01)

    def _connect(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(_HOST, _PORT, context=self._tls, timeout=120)

    def _headers(self, accept: str) -> dict[str, str]:
        bearer = f"Bearer {self._token}"
        return {"Authorization": bearer, "Content-Type": "application/json", "Accept": accept}

    def _launch(self, program: str, **flags: object) -> subprocess.Popen[bytes]:
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        # A lazier collector gives Go more of the two cores for its work.
        env = {"HOME": str(self._folder), "GOGC": "400"}
        with (self._folder / f"{program}.log").open("w") as log:
            command = [self._programs / program, *words]
            return subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def _write(self, name: str, text: str) -> Path:
        (path := self._folder / name).write_text(text)
        return path
