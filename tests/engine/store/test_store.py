import asyncio
import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchmarks.harness.services import PgBouncer
from dispatch.messages import JobId
from engine.errors import StartError
from engine.jobs import Output, Status
from engine.store import Entry, JobStore, StoreError
from engine.store.folder import StateFolder
from engine.store.outputs import shared_outputs
from engine.store.postgres import Postgres
from stages.demo import CHECKPOINT
from tests.serving import FUSED, serving

STORE_V1 = Path(__file__).parent / "store_v1"


@pytest.fixture(params=["sqlite", "postgres"])
def either(request, tmp_path):
    """Opens the same store each time."""
    if request.param == "sqlite":
        return partial(opened, tmp_path)
    url = request.getfixturevalue("postgres").new_database()
    # Into the folder where SQLite's files would be.
    outputs = f"file://{tmp_path}/outputs"
    return lambda **keep: opened(
        tmp_path, shared=lambda: (Postgres(url), shared_outputs(outputs)), **keep
    )


@contextmanager
def opened(path, keep_seconds=1e9, keep_bytes=1e9, shared=lambda: None):
    with (
        closing(StateFolder(path)) as folder,
        closing(JobStore(folder, keep_seconds, keep_bytes, shared())) as store,
    ):
        yield store


def add(store, name, size=None):
    entry = Entry(JobId("", name), "demo", {"prompt": "'); DROP TABLE jobs; --"}, True, "", 0)
    serial = asyncio.run(store.add(entry))
    if size:
        output = Output(0, 1, 1, "image/png", (), f"{serial:032x}.png", bytes(size))
        asyncio.run(store.finish(serial, entry, entry.as_job(Status.SUCCEEDED, outputs=(output,))))


def kept(store):
    asyncio.run(store.prune())
    rows = asyncio.run(store.page("", None, None, [], 100))
    files = {output.file for row in rows for output in row.job.outputs}
    assert {file.name for file in store.folder.outputs.iterdir()} == files
    return "".join(sorted(row.job.id for row in rows))


def test_the_oldest_finished_jobs_are_pruned_by_size_also_after_a_restart(either):
    with either() as store:
        for name, size in [("a", None), ("b", 10_000), ("c", 10_000), ("d", 10_000)]:
            add(store, name, size)

    with either(keep_bytes=28_000) as store:
        assert kept(store) == "acd"
        add(store, "e", 90_000)
        assert kept(store) == "ae"


def test_finished_jobs_are_pruned_by_age(either, monkeypatch):
    with either(keep_seconds=100) as store:
        for now, name, size in [(0, "a", None), (0, "b", 1), (50, "c", 1)]:
            monkeypatch.setattr(time, "time", lambda now=now: now)
            add(store, name, size)
        monkeypatch.setattr(time, "time", lambda: 120)

        assert kept(store) == "ac"


def test_only_a_jobs_first_end_is_kept_also_if_it_is_stored_twice(either):
    entry = Entry(JobId("", "a"), "demo", {"prompt": "", "output_format": "mp4"}, True, "", 0)
    first, second = (
        entry.as_job(
            Status.SUCCEEDED, outputs=(Output(0, 1, 1, "", (), f"{c * 32}.mp4", c.encode()),)
        )
        for c in "ab"
    )
    with either() as store:
        serial = asyncio.run(store.add(entry))

        stored = [asyncio.run(store.finish(serial, entry, job)) for job in (first, second, first)]

        assert stored == [True, False, True] and kept(store) == "a"
        [row] = asyncio.run(store.page("", None, Status.SUCCEEDED, [], 9, "mp4"))
        assert asyncio.run(store.with_data(row.job)).outputs == first.outputs
        assert asyncio.run(store.add(entry)) is None


def test_a_lost_database_costs_no_output_and_the_log_says_so(tmp_path, caplog):
    (tmp_path / "outputs").mkdir()
    whole = {f"{'a' * 32}.png", "holiday.png", "holiday.png.part"}
    for name in (*whole, f"{'b' * 32}.png.part"):
        (tmp_path / "outputs" / name).touch()

    with opened(tmp_path) as store:
        assert {file.name for file in store.folder.outputs.iterdir()} == whole
    assert "has 1 outputs that no stored job names" in caplog.text


def test_a_tiny_output_counts_for_the_block_that_it_takes(tmp_path):
    with opened(tmp_path, keep_bytes=3.5 * os.statvfs(tmp_path).f_frsize) as store:
        for name in "abcdefgh":
            add(store, name, 1)

        assert kept(store) == "fgh"


def test_others_are_served_between_the_batches_of_a_large_delete(tmp_path):
    async def delete_and_read(store):
        deleting = asyncio.create_task(store.delete_finished(""))
        counts = set()
        while not deleting.done():
            counts.add(len(await store.page("", None, None, [], 1000)))
        return await deleting, counts

    with opened(tmp_path) as store:
        for number in range(250):
            add(store, str(number), 1)

        deleted, counts = asyncio.run(delete_and_read(store))

        assert deleted == 250 and counts >= {150, 50} and kept(store) == ""


def test_a_delete_that_fails_orphans_no_file(either, monkeypatch):
    with either() as store:
        add(store, "a", 1)
        with monkeypatch.context() as patch:
            patch.setattr(store._outputs, "remove", Mock(side_effect=OSError("away")))
            with pytest.raises(StoreError):
                asyncio.run(store.delete_finished(""))

        assert kept(store) == "a"


def test_a_removed_outputs_folder_is_made_again(tmp_path):
    with opened(tmp_path) as store:
        store.folder.outputs.rmdir()
        add(store, "a", 1)

        assert kept(store) == "a"


def test_no_statement_needs_an_sqlite_newer_than_debian_11s(tmp_path):
    statements = []
    with opened(tmp_path) as store:
        store._db._db.set_trace_callback(statements.append)
        add(store, "a", 1)
        assert asyncio.run(store.delete_finished("")) == 1

    assert statements and not [sql for sql in statements if "RETURNING" in sql]


def test_a_file_url_names_a_folder_that_is_made(tmp_path):
    shared_outputs(f"file://{tmp_path}/new/folder").write("a", b"1")

    assert (tmp_path / "new" / "folder" / "a").read_bytes() == b"1"


def test_a_store_works_behind_a_pooler_in_transaction_mode(postgres, tmp_path):
    with PgBouncer(postgres) as pooler:
        url = postgres.new_database().replace(f":{postgres.port}/", f":{pooler.port}/")

        def shared():
            return Postgres(url), shared_outputs(str(tmp_path / "outputs"))

        with opened(tmp_path, shared=shared) as store:
            for name in "abcdefghij":
                add(store, name, 1)

            assert kept(store) == "abcdefghij"
            assert asyncio.run(store.delete_finished("")) == 10


def test_a_folder_is_held_by_one_server_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(StartError, match="another server"):
        StateFolder(tmp_path)
    StateFolder(tmp_path).close()


def test_a_store_from_a_newer_version_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as database:
        database.execute("PRAGMA user_version = 999")

    with pytest.raises(StartError, match="newer"), opened(tmp_path):
        pass


def test_a_store_of_version_1_opens_whole_and_its_queued_job_runs(tmp_path):
    shutil.copytree(STORE_V1, tmp_path, dirs_exist_ok=True)
    request = {"prompt": "a green square on a white background", "num_inference_steps": 8}

    with serving(*FUSED, "--state-dir", tmp_path, "--keep-hours", 10**7) as client:
        done = client.job("succeeded")
        assert (done["status"], done["metadata"]) == ("succeeded", {"note": "été"})
        assert [output["seed"] for output in done["outputs"]] == [5, 6]
        client.assert_stock(done["outputs"][1], CHECKPOINT, request)
        assert done["failovers"] == []
        assert client.job("failed")["error"]["code"] == "lease_expired"
        assert client.job("cancelled")["status"] == "cancelled"
        [output] = client.ended("queued")["outputs"]
        assert (output["seed"], output["width"], output["height"]) == (7, 48, 32)
        client.assert_stock(output, CHECKPOINT, {**request, "width": 48, "height": 32})


def test_pictures_are_kept_for_a_restart_and_for_nothing_else(tmp_path):
    request = {"prompt": "a cat", "image": ["A" * 100_000], "mask_image": "B"}
    ended, deleted, waiting = (Entry(JobId("", n), "demo", request, True, "", 0) for n in "abc")
    with opened(tmp_path) as store:
        serials = [asyncio.run(store.add(entry)) for entry in (ended, deleted, waiting)]
        asyncio.run(store.finish(serials[0], ended, ended.as_job(Status.CANCELLED)))
        asyncio.run(store.delete(serials[1]))

    with opened(tmp_path) as store:
        assert [row.entry for row in asyncio.run(store.unfinished())] == [waiting]
        listed = asyncio.run(store.page("", None, None, [], 100))
        assert [row.entry.request for row in listed] == [{"prompt": "a cat"}] * 2
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as database:
        assert database.execute("SELECT serial FROM pictures").fetchall() == [(serials[2],)]


def test_writes_that_wait_share_a_commit_and_a_bad_one_fails_alone(either):
    def entry(name, url=""):
        return Entry(JobId("", name), "demo", {"prompt": name}, True, url, 0)

    async def add_together(store, entries):
        store._thread.submit((busy := threading.Event()).wait)
        adding = [asyncio.ensure_future(store.add(one)) for one in entries]
        await asyncio.sleep(0)
        busy.set()
        return await asyncio.gather(*adding, return_exceptions=True)

    with either() as store:
        transaction = store._db.transaction = Mock(wraps=store._db.transaction)
        *serials, twice = asyncio.run(add_together(store, map(entry, "abca")))
        assert len(set(serials)) == 3 and twice is None and transaction.call_count == 1

        d, bad, e = asyncio.run(add_together(store, [entry("d"), entry("x", None), entry("e")]))

        assert isinstance(bad, StoreError) and d < e
    with either() as store:
        assert [row.entry.id.name for row in asyncio.run(store.unfinished())] == [*"abcde"]


def uploaded(store, size, **how):
    file = asyncio.run(store.new_spool())
    asyncio.run(store.spool(file, 0, bytes(size)))
    return asyncio.run(store.uploads.add("", file, **how)).id


def uploads_left(store):
    asyncio.run(store.prune())
    return {file.stem for file in store.folder.outputs.glob("*.upload")}


def test_an_upload_is_kept_as_long_as_jobs_after_its_last_use_and_while_one_needs_it(
    either, monkeypatch
):
    def at(now):
        monkeypatch.setattr(time, "time", lambda: now)

    with either(keep_seconds=1000) as store:
        at(5000)
        idle, used, held = (uploaded(store, 10) for _ in range(3))
        copy = uploaded(store, 10, listed=False)
        fields = {"video": {"upload": held}, "audio": {"upload": copy}}
        serial = asyncio.run(store.add(entry := Entry(JobId("", "a"), "demo", fields, True, "", 0)))
        at(5500)
        assert asyncio.run(store.uploads.use("", [used, copy])).keys() == {used}
        assert not asyncio.run(store.uploads.use("another tenant", [idle]))
        at(6100)
        assert uploads_left(store) == {used, held, copy}

        asyncio.run(store.finish(serial, entry, entry.as_job(Status.CANCELLED)))

        assert uploads_left(store) == {used}


def test_uploads_count_toward_the_size_and_the_oldest_thing_goes_first(either, monkeypatch):
    with either() as store:
        monkeypatch.setattr(time, "time", lambda: 1000)
        uploaded(store, 10_000)
        monkeypatch.setattr(time, "time", lambda: 2000)
        add(store, "a", 10_000)
        monkeypatch.setattr(time, "time", lambda: 3000)
        later = uploaded(store, 10_000)
        add(store, "b", 1)
        monkeypatch.setattr(time, "time", lambda: 9000)

    for keep_bytes, jobs in ((30_000, ["b", "a"]), (20_000, ["b"])):
        with either(keep_bytes=keep_bytes) as store:
            assert uploads_left(store) == {later}
            assert [row.job.id for row in asyncio.run(store.page("", None, None, [], 9))] == jobs


def test_a_flood_of_uploads_leaves_the_jobs_half_of_the_room(either, monkeypatch):
    def jobs():
        return [row.job.id for row in asyncio.run(store.page("", None, None, [], 9))]

    with either(keep_bytes=60_000) as store:
        monkeypatch.setattr(time, "time", lambda: now)
        for now, name in enumerate("abc", 1000):  # noqa: B007
            add(store, name, 10_000)
        flood = [uploaded(store, 25_000) for _ in range(4)]

        assert uploads_left(store) == set(flood) and jobs() == ["c", "b"]
        now = 9000
        assert len(uploads_left(store)) == 1 and jobs() == ["c", "b"]
