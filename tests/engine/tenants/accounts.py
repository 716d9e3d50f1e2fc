"""A keys file that tests add their own tenants to."""

import json
import secrets
from contextlib import ExitStack

from tests.families import arguments
from tests.serving import ENDLESS_STEPS, Client

ADMIN = "the-admins-key"
REQUEST = arguments("flux", num_inference_steps=4)
ENDLESS = arguments("flux", num_inference_steps=ENDLESS_STEPS)


class Accounts(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.file, self._tables = folder / "keys.toml", {}
        self.file.touch()
        self.flags = ["--keys-file", self.file, "--admin-api-key", ADMIN]
        self.flags += ["--webhook-host", "127.0.0.1"]

    def write(self, name, **limits):
        """Add the tenant, or change its limits. Give its key."""
        [key] = self._tables.get(name, {}).get("keys", [secrets.token_hex(8)])
        self._tables[name] = {"keys": [key], **limits}
        lines = []
        for tenant, table in self._tables.items():
            lines += [f"[tenants.{json.dumps(tenant)}]"]
            lines += (f"{field} = {json.dumps(value)}" for field, value in table.items())
        (new := self.file.with_suffix(".new")).write_text("\n".join(lines))
        new.replace(self.file)
        return key

    def client(self, of, name=None, **limits):
        """A tenant's client of the same server as `of`."""
        name = name or secrets.token_hex(4)
        client = self.enter_context(Client(of.server, self.write(name, **limits)))
        client.name = name
        return client


def used(client, column, **params):
    return sum(row[column] for row in client.json("/usage", **params)["data"])


def files_with(folder, needle):
    return [
        file.name for file in folder.rglob("*") if file.is_file() and needle in file.read_bytes()
    ]
