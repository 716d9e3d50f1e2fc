"""Debian's RabbitMQ and PostgreSQL, on loopback and in temporary folders."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from benchmarks.harness.faults import until
from benchmarks.harness.server import family_of, free_port

_PGBOUNCER = Path("/usr/sbin/pgbouncer")
_RABBIT = Path(os.environ.get("RABBITMQ_SBIN", "/usr/lib/rabbitmq/bin"))


class Missing(Exception):
    pass


class _Service(ExitStack):
    def __enter__(self) -> Self:
        self.folder, self.port = (
            Path(self.enter_context(tempfile.TemporaryDirectory())),
            free_port(),
        )
        self._process: subprocess.Popen[bytes] | None = None
        self.callback(self.kill)
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def _prepare(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    @property
    def processes(self) -> list[psutil.Process]:
        assert self._process
        return family_of(self._process)

    def kill(self) -> None:
        if process := self._process:
            children, self._process = self.processes[1:], None
            process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()
            until(lambda: not self._listening())

    def _launch(self, *command: object, **popen: Any) -> None:
        with (self.folder / "log").open("a") as log:
            line = list(map(str, command))
            process = self._process = subprocess.Popen(line, stdout=log, stderr=log, **popen)
        until(lambda: process.poll() is not None or self._listening())
        if process.poll() is not None:
            self._process = None
            raise RuntimeError((self.folder / "log").read_text()[-3000:])

    def _listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Rabbit(_Service):
    """With RabbitMQ 4's limit on the size of a message, and with TLS on a second port."""

    password = "hutch-pass-7"

    @property
    def url(self) -> str:
        return f"amqp://ada:{self.password}@127.0.0.1:{self.port}/"

    @property
    def tls_url(self) -> str:
        """Only one who trusts `certificate` can connect."""
        return f"amqps://ada:{self.password}@127.0.0.1:{self._tls_port}/"

    def _prepare(self) -> None:
        if not (_RABBIT / "rabbitmq-server").exists():
            raise Missing("RabbitMQ is not installed (apt install rabbitmq-server)")
        self._tls_port, self.certificate = free_port(), self.folder / "certificate.pem"
        command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=rabbit -keyout key.pem"
        command += f" -addext subjectAltName=IP:127.0.0.1 -out {self.certificate.name}"
        subprocess.run(command.split(), cwd=self.folder, check=True, capture_output=True)
        (self.folder / "plugins").write_text("[].")
        self._environment = {
            **os.environ,
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(free_port()),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
        }
        # Erlang would otherwise start one that outlives it.
        names = self.enter_context(subprocess.Popen(["epmd"], env=self._environment))
        self.callback(names.kill)

    def start(self, settings: Mapping[str, object] = {}, erlang: str = "") -> None:
        own = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "listeners.ssl.1": f"127.0.0.1:{self._tls_port}",
            "distribution.listener.interface": "127.0.0.1",
            "ssl_options.certfile": self.certificate,
            "ssl_options.keyfile": self.folder / "key.pem",
            "ssl_options.verify": "verify_none",
            "default_user": "ada",
            "default_pass": self.password,
            "max_message_size": 16 * 2**20,
        }
        lines = (f"{name} = {value}\n" for name, value in {**own, **settings}.items())
        (self.folder / "rabbitmq.conf").write_text("".join(lines))
        more = {"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-start_epmd false {erlang}"}
        self._launch(_RABBIT / "rabbitmq-server", env=self._environment | more, cwd=self.folder)

    def control(self, *arguments: str) -> str:
        command = [str(_RABBIT / "rabbitmqctl"), *arguments]
        return subprocess.check_output(command, env=self._environment, text=True)


class PostgresServer(_Service):
    password = "tusk-pass-9"

    def new_database(self) -> str:
        """Give its URL."""
        name, login = f"d{secrets.token_hex(4)}", ["-h127.0.0.1", f"-p{self.port}", "-Uada"]
        subprocess.run([self._programs / "createdb", *login, name], check=True)
        return f"postgresql://ada:{self.password}@127.0.0.1:{self.port}/{name}"

    def _prepare(self) -> None:
        if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
            raise Missing("PostgreSQL is not installed (apt install postgresql)")
        self._programs = found[-1].parent
        # It refuses to run as root.
        self._as: dict[str, Any] = {"cwd": self.folder, "user": None if os.getuid() else "nobody"}
        shutil.chown(self.folder, self._as["user"] or os.getuid())
        flags = ["-Ddata", "-Uada", "-Atrust", "-EUTF8", "--no-locale", "--no-sync"]
        subprocess.run([found[-1], *flags], check=True, capture_output=True, **self._as)

    def start(self) -> None:
        where = "-h127.0.0.1", f"-p{self.port}"
        self._launch(self._programs / "postgres", "-Ddata", "-k", self.folder, *where, **self._as)
        until(lambda: not subprocess.run([self._programs / "pg_isready", "-q", *where]).returncode)

    def kill(self) -> None:
        """As a crash does, but for its shared memory, which only it can give back."""
        if process := self._process:
            self._process = None
            process.send_signal(signal.SIGQUIT)
            process.wait()


class PgBouncer(_Service):
    """In transaction mode. It resets the connection after each, so whatever was set on it shows."""

    def __init__(self, postgres: PostgresServer) -> None:
        super().__init__()
        self._postgres = postgres

    def _prepare(self) -> None:
        if not _PGBOUNCER.exists():
            raise Missing("PgBouncer is not installed (apt install pgbouncer)")
        self.folder.chmod(0o755)
        (self.folder / "users").write_text('"ada" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "server_reset_query_always = 1\n"
        )

    def start(self) -> None:
        user = None if os.getuid() else "nobody"
        self._launch(_PGBOUNCER, "pgbouncer.ini", cwd=self.folder, user=user)


class S3(_Service):
    """Moto's, with one bucket. The `environment` keeps a client from looking for credentials."""

    url = "s3://outputs/triptych"

    @property
    def environment(self) -> dict[str, str]:
        return {
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "ada",
            "AWS_SECRET_ACCESS_KEY": "bucket-pass-3",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _prepare(self) -> None:
        pass

    def start(self) -> None:
        self._launch(sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{self.port}")
        httpx.put(f"http://127.0.0.1:{self.port}/outputs", trust_env=False).raise_for_status()
