import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from benchmarks.harness.server import family_of
from engine.config import ServerConfig
from launch.flags import Parser
from stages.demo import CHECKPOINT
from tests.families import assert_image_is_stock
from tests.launch.commands import assert_one_line, launch
from tests.serving import FUSED, serving, survivors, until


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--model", "/no/such/model"], "'/no/such/model' not found"),
        (["--model", "/usr"], "model_index.json"),
        (["--model", "a=/usr", "--model", "a=/tmp"], "two models are called"),
        (["--denoisers", "0"], "--denoisers"),
        (["--denoisers", "many"], "--denoisers"),
        (["--denoiser", "2"], "did you mean --denoisers?"),
        (["--dispatch-policy", "best"], "round_robin, max_free_slots"),
        (["--dtype", "int3"], "--dtype"),
        (["--dtype", "float32,vea=float32"], "'vea'"),
        (["--default", "steps=4"], "did you mean num_inference_steps?"),
        (["--config", "/no/such.toml"], "--config"),
        (["--keys-file", "/no/such.toml"], "--keys-file"),
        (["--api-key", ""], "--api-key"),
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--state-dir", "/dev/null/state"], "--state-dir"),
        (["--ray-address", "ray://127.0.0.1:10001"], "HOST:PORT"),
        (["--denoiser-resources", "large=many"], "--denoiser-resources"),
        (["--encoder-resources", "gpu=0.5"], "GPU must be 1"),
        (["--stall-timeout", "0"], "--stall-timeout"),
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts(flags, says):
    assert_one_line(launch("serve", "--port", 0, *flags), says)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(flag):
    command = [sys.executable, "-X", "importtime", "-m", "launch", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert done.stdout and "argparse" in done.stderr
    assert not re.search(r"\| +(engine|stages|pydantic|numpy|torch|ray)\b", done.stderr)


def test_a_taken_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(launch("serve", "--port", taken.getsockname()[1]), "already in use")


@pytest.mark.parametrize(
    ("flags", "says"),
    [(["-o", "a.gif"], ".png"), (["-o", "/no/such/a.png"], "cannot write"), (["-n", "99"], "n: ")],
)
def test_generate_checks_its_flags_before_it_loads_a_model(flags, says):
    assert_one_line(launch("generate", "a cat", *flags), says)


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("opentelemetry.sdk", ["generate", "a cat", "--otlp-endpoint", "http://127.0.0.1"], "otel"),
        ("aio_pika", ["frontend", "--broker", "amqp://127.0.0.1"], "broker"),
    ],
)
def test_a_missing_extra_is_named(module, arguments, extra):
    code = f"import sys, launch.__main__ as m; sys.modules[{module!r}] = None; m.main()"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)

    assert_one_line(done, f"the extra {extra}")


def test_a_model_that_fails_to_load_ends_the_start_with_its_reason(checkpoint, tmp_path, forked):
    folder = shutil.copytree(checkpoint("sd"), tmp_path / "model")
    config = folder / "unet" / "config.json"
    config.write_text(config.read_text().replace('"in_channels": 4', '"in_channels": 5'))

    done = launch("serve", "--port", 0, "--model", folder, *FUSED)

    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.match("error: denoiser-0 .*conv_in", done.stderr.splitlines()[-1])


def test_a_cluster_that_is_not_there_ends_the_start_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = launch("serve", "--port", 0, "--ray-address", f"127.0.0.1:{unused.getsockname()[1]}")

    assert done.returncode == 1
    assert re.match("error: --ray-address: .*refused", done.stderr.splitlines()[-1])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--denoiser-resources", "h100=1"], "no node has h100=1 for denoiser-0"),
        (["--start-timeout", "0.01"], "still starting after 0.01 s"),
    ],
)
def test_a_worker_that_can_never_start_ends_the_start_with_its_reason(flags, says):
    done = launch("serve", "--port", 0, *FUSED, *flags)

    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert says in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "texts",
    [["big-gpu=2,GPU=0"], ["big-gpu = 2, ", "gpu=0"], ['{"big-gpu": 2, "GPU": 0}']],
)
def test_resources_are_read_however_they_are_typed(texts):
    parser = Parser("serve", "")
    parser.add_settings(ServerConfig)

    options = parser.parse([f"--encoder-resources={text}" for text in texts])

    assert parser.settings(ServerConfig, options).encoder_resources == {"big-gpu": 2, "GPU": 0}


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "settings.toml"
    lines = [
        "denoisers = 2",
        "max-queue = 7",
        "encoders = 3",
        'api_key = "k"',
        "[default]",
        "n = 2",
    ]
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    monkeypatch.setenv("TRIPTYCH_DENOISERS", "3")
    monkeypatch.setenv("TRIPTYCH_MAX_QUEUE", "8")
    monkeypatch.setenv("TRIPTYCH_PORT", "tcp://127.0.0.1:80")
    parser = Parser("serve", "")
    parser.add_settings(ServerConfig)

    flags = ["--config", str(file), "--denoisers", "4", "--default", "size=64x64"]
    config = parser.settings(ServerConfig, parser.parse(flags))

    assert (config.denoisers, config.max_queue, config.encoders, config.port) == (4, 8, 3, 8000)
    assert config.default == {"n": 2, "size": "64x64"}
    assert [key.get_secret_value() for key in config.api_key] == ["k"]


@pytest.mark.thorough
def test_generate_without_a_server_makes_the_stock_images(tmp_path, forked, monkeypatch):
    monkeypatch.delenv("RAY_OVERRIDE_RESOURCES")  # so that it has every core, as users' does
    request = {"prompt": "a red circle on a blue background", "num_inference_steps": 5}

    done = launch(
        "generate", request["prompt"], "-o", tmp_path / "a.png", "--steps", 5, "-n", 2, "--seed", 0
    )

    assert done.returncode == 0, done.stderr
    for seed in range(2):
        assert_image_is_stock(Image.open(tmp_path / f"a-{seed}.png"), CHECKPOINT, request, seed)


def kill_through_another_thread(pid, number):
    """The kernel may give a signal to any thread, and does so after a process was suspended."""
    os.kill(min(thread.id for thread in psutil.Process(pid).threads() if thread.id != pid), number)


@pytest.mark.thorough
def test_two_servers_run_side_by_side_and_either_signal_leaves_no_process(tmp_path):
    log = tmp_path / "log"
    options = {"env": {"XDG_STATE_HOME": str(tmp_path)}, "process_group": 0, "forked": False}
    with (
        log.open("w") as stderr,
        serving(*FUSED, stderr=stderr, **options) as first,
        serving(*FUSED, stderr=stderr, **options) as second,
    ):
        # Ctrl-C in a terminal goes to the whole group, and a supervisor's SIGTERM to one process.
        for client, kill, number in (
            (first, os.killpg, signal.SIGINT),
            (second, kill_through_another_thread, signal.SIGTERM),
        ):
            client.generate(prompt="a cat", num_inference_steps=2)
            assert len(client.json("/jobs")["data"]) == 1
            processes = family_of(client.server.process)

            kill(client.server.process.pid, number)

            assert client.server.process.wait(60) == 0
            until(lambda processes=processes: not survivors(processes), seconds=5)
    assert not re.search("Traceback|SIGTERM|died", log.read_text())


@pytest.mark.thorough
@pytest.mark.parametrize("moment", ["starting Ray", "starting denoiser-0"])
def test_a_signal_during_the_start_leaves_no_process(moment):
    command = [sys.executable, "-m", "launch.serve", "--port", "0", *map(str, FUSED)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        next(line for line in server.stderr if moment in line)
        processes = until(lambda: len(found := family_of(server)) > 1 and found)

        server.terminate()

        def note_newcomers():
            if server.poll() is None:
                processes.extend(family_of(server))
            return server.poll() is not None

        until(note_newcomers)
        assert server.returncode == 0 and "Traceback" not in server.stderr.read()
    until(lambda: not survivors(processes), seconds=5)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_the_server_listens_on_loopback_only_and_connects_to_nothing_else(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", trace]
    with serving(*FUSED, prefix=strace, forked=False) as client:
        client.generate(prompt="a cat", num_inference_steps=2)
        processes = family_of(client.server.process)
        sockets = [s for process in processes for s in process.net_connections()]
        listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
        processes[1].terminate()
        client.server.process.wait(60)

    loopback = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(listening) >= 5 and set(listening) <= loopback
    text = trace.read_text()
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text)
    assert len(addresses) > 10 and set(addresses) <= loopback
    assert "htons(53)" not in text
