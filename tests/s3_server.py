"""A real S3 server on localhost: SeaweedFS."""

import json
import subprocess
import time
from contextlib import contextmanager

from tests.support import free_port

KEY, SECRET = "test-key-8f31", "test-secret-5c07e2"


@contextmanager
def s3_server(folder):
    """Gives its process, and the environment under which clients reach it and nothing else."""
    user = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
    options |= {"s3": "true", "s3.config": folder / "users.json", "master.telemetry": "false", "master.peers": "none"}
    options |= {"master.volumeSizeLimitMB": 512, "volume.max": 100, "volume.minFreeSpace": "0"}
    options |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("filer", "s3")}
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 120
            while "Start Seaweed S3 API Server" not in (said := (folder / "log").read_text()):
                assert server.poll() is None and time.monotonic() < deadline, said
                time.sleep(0.1)
            yield server, environment
        finally:
            server.kill()
