"""Outputs on S3, against a local server."""

import asyncio

import pytest

from benchmarks.harness.services import S3
from engine.store.outputs import shared_outputs
from engine.store.postgres import Postgres
from stages.media.files import LocalFile
from tests.engine.store.test_store import add, opened
from tests.serving import serving


@pytest.fixture(scope="module")
def s3():
    with S3() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        yield s3


def requests_of(s3):
    return (s3.folder / "log").read_text().splitlines()


def test_a_range_reads_only_that_range_and_a_head_nothing(s3, rabbit, postgres):
    name, data = f"{'a' * 32}.mp4", bytes(range(256)) * 40_000
    shared_outputs(s3.url).write(name, data)
    flags = ["--broker", rabbit.url, "--database-url", postgres.new_database()]
    with serving(*flags, "--output-url", s3.url, command="frontend") as client:
        before = len(requests_of(s3))
        head = client.head(f"/files/{name}")
        parts = {
            wanted: client.get(f"/files/{name}", headers={"Range": f"bytes={wanted}"})
            for wanted in ("4-99", "-10", f"{len(data) - 3}-", f"{len(data)}-")
        }
        reads = [line for line in requests_of(s3)[before:] if "GET" in line]

        assert client.get(f"/files/{name}").content == data
        assert client.get(f"/files/{'b' * 32}.mp4").status_code == 404
    assert head.headers["content-length"] == str(len(data))
    assert [(part.status_code, part.content) for part in parts.values()] == [
        (206, data[4:100]),
        (206, data[-10:]),
        (206, data[-3:]),
        (416, b""),
    ]
    assert parts["4-99"].headers["content-range"] == f"bytes 4-99/{len(data)}"
    assert len(reads) == 3 and all(" 206 " in line for line in reads)


def test_many_outputs_are_deleted_in_one_request(s3, postgres, tmp_path):
    outputs = shared_outputs(f"{s3.url}/many")
    with opened(tmp_path, shared=lambda: (Postgres(postgres.new_database()), outputs)) as store:
        for number in range(20):
            add(store, str(number), 1)
        before = len(requests_of(s3))

        assert asyncio.run(store.delete_finished("")) == 20

    assert len(requests_of(s3)) - before <= 2
    assert [outputs.size(f"{serial:032x}.png") for serial in range(1, 21)] == [None] * 20


def test_a_large_file_goes_to_the_bucket_and_back_in_blocks(s3, tmp_path):
    outputs, name, data = shared_outputs(s3.url), f"{'c' * 32}.upload", bytes(range(256)) * 50_000
    (tmp_path / "file").write_bytes(data)
    before = len(requests_of(s3))

    outputs.write(name, LocalFile(str(tmp_path / "file")))

    assert sum("partNumber" in line for line in requests_of(s3)[before:]) == 3
    assert outputs.fetch(name).read() == data and outputs.fetch(f"{'d' * 32}.upload") is None
