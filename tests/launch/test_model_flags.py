import pytest

from dispatch.cluster.sizing import Size
from dispatch.messages import Stage
from engine.config import ServerConfig
from launch.flags import Parser


def settings(*flags):
    parser = Parser("serve", "")
    parser.add_settings(ServerConfig)
    return parser.settings(ServerConfig, parser.parse([*map(str, flags)]))


def test_a_models_own_settings_go_before_those_for_all(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text(
        'denoisers = "0:2"\nrevision = "v1"\n[default]\nn = 2\nseed = 1\n'
        '[models.my-tune]\nDenoisers = 3\ndefault = {seed = 5}\n[models.third]\nmodel = "owner/c"'
    )

    first, tune, third = settings(
        "--config", file, "--model", "owner/a", "--model", "my-tune=owner/b", "--encoders", 0
    ).served

    assert [(model.name, model.source) for model in (first, tune, third)] == [
        ("owner/a", "owner/a"),
        ("my-tune", "owner/b"),
        ("third", "owner/c"),
    ]
    assert third.pool_sizes == {Stage.DENOISER: Size(0, 2), Stage.DECODER: Size(1, 1)}
    assert (tune.denoisers, tune.default) == (3, {"n": 2, "seed": 5})
    assert (first.revision, tune.revision) == ("v1", None)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--denoisers", "4:2"], "--denoisers: must be MIN:MAX, with the smaller first"),
        (["--denoisers", "0:0"], "--denoisers: must be greater than or equal to 1"),
        (["--decoders", "1-4"], "--decoders: must be a whole number, or MIN:MAX"),
        (["--model", "a=x", "--model", "a=y"], "two models are called 'a'"),
        (["--models", 'b={"denoisers": 2}'], "models.b.model: must be given"),
        (["--models", 'b={"model": "x", "port": 2}'], "models.b.port: unknown field"),
        (["--models", 'b={"model": "x", "dtype": "int3"}'], "models.b.dtype: unknown dtype"),
        (["--default", "model=b"], "--default: the default model is the first --model"),
        (["--parallel", "0:2"], "--parallel: must be greater than or equal to 1"),
        (["--parallel", "all"], "--parallel: must be a whole number, or MIN:MAX"),
        (["--parallel", "2", "--executor", "local"], "--parallel needs --executor ray"),
        (["--parallel", "2", "--gpus-per-denoiser", "2"], "--parallel: needs all of a denoiser"),
        (["--idle-timeout", "0"], "--idle-timeout"),
    ],
)
def test_a_mistake_names_its_setting(flags, says, capsys):
    with pytest.raises(SystemExit):
        settings(*flags)

    assert says in capsys.readouterr().err
