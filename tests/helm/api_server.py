"""A real kube-apiserver and etcd on loopback, with no nodes or controllers: it validates, and runs nothing."""

import json
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx

from lockstep.deploy.runtime.local_ray import free_ports
from tests.programs import require

_START_TIMEOUT_S = 90


class ApiServer:
    def __init__(self, client, helm_flags):
        self.client, self.helm_flags = client, helm_flags

    def create(self, manifest, namespace=None, dry_run=True):
        """Return the response. An unknown field is an error, where by default it would be dropped."""
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        plural = kind[:-1] + "ies" if kind.endswith("y") else kind + ("es" if kind.endswith("s") else "s")
        scope = f"/namespaces/{namespace}" if namespace else ""
        return self.client.post(
            f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}",
            params={"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {}),
            content=json.dumps(manifest),
        )

    def define(self, *definitions):
        for definition in definitions:
            response = self.create(definition, dry_run=False)
            assert response.status_code == 201, response.text
        for spec in (definition["spec"] for definition in definitions):
            self.wait_for(f"/apis/{spec['group']}/v1/{spec['names']['plural']}")

    def wait_for(self, path, alive=lambda: True):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while alive() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get(path).status_code == 200:
                    return
            time.sleep(0.1)
        raise TimeoutError(f"the API server did not answer {path}")


@contextmanager
def api_server(folder):
    etcd, apiserver, openssl = map(require, ["etcd", "kube-apiserver", "openssl"])
    port, store_port, peer_port = free_ports(3)
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    key, certificate, token = folder / "key.pem", folder / "certificate.pem", secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 1 -subj /CN=test"
    subprocess.run(
        [openssl, *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    commands = {
        etcd: {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        },
        apiserver: {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "watch-cache": "false",  # A new kind is refused for a second or two while its cache fills.
            # These look up objects that belong to the user's cluster.
            "disable-admission-plugins": "ServiceAccount,Priority,RuntimeClass",
        },
    }
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for program, flags in commands.items():
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            # With no environment there is no proxy to go through. Etcd 3.4 wants its variable on Arm.
            process = subprocess.Popen(command, stdout=log, stderr=log, env={"ETCD_UNSUPPORTED_ARCH": "arm64"})
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        client = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
            timeout=60,
        )
        (folder / "kubeconfig").touch(0o600)
        flags = {"kubeconfig": folder / "kubeconfig", "kube-apiserver": client.base_url, "kube-token": token}
        helm_flags = [f"--{name}={value}" for name, value in (flags | {"kube-ca-file": certificate}).items()]
        server = ApiServer(stack.enter_context(client), helm_flags)
        try:
            server.wait_for("/readyz", lambda: all(process.poll() is None for process in processes))
        except TimeoutError as error:
            error.add_note((folder / "log").read_text()[-4000:])
            raise
        yield server
