import tomllib
from pathlib import Path

import pytest
from pydantic import SecretStr

import hwrt
from hwrt.hardware import Section
from support import ROOT, stand_in

CLEAN = """offline = true
[device]
prefer = ["cpu", "simd"]
[backends.cpu]
threads = 1
[models.small]
source = "Owner/Model"
weights = "q8_0"
[[device.rules]]
bricks = ["add"]
deny = ["simd"]
[checks]
assertions = "off"
"""


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "hwrt.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def shipped_configs():
    for path in sorted((ROOT / "configs").glob("*.toml")):
        prefers_cuda = "cuda" in tomllib.loads(path.read_text()).get("device", {}).get("prefer", [])
        yield pytest.param(path, id=path.name, marks=[pytest.mark.cuda] if prefers_cuda else [])


@pytest.mark.parametrize("path", list(shipped_configs()))
async def test_each_shipped_config_opens_without_a_warning(path, caplog, request):
    if request.node.get_closest_marker("cuda"):
        stand_in.provide_driver()
    async with hwrt.Runtime(hwrt.Config.load(path, cache_dir=stand_in.CACHE_DIR)) as rt:
        assert rt.devices
    assert not caplog.messages


def test_the_default_file_holds_the_defaults(monkeypatch):
    for key in ("PERSIST", "MEASURE"):
        monkeypatch.delenv(f"HWRT_SCHEDULER__{key}")
    assert hwrt.Config.load(ROOT / "configs/default.toml").model_dump(
        exclude={"backends"}
    ) == hwrt.Config().model_dump(exclude={"backends"})


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.upper().replace("TRUE", "true").replace("OWNER/MODEL", "Owner/Model"),
        CLEAN.replace('["cpu", "simd"]', '"cpu, simd"'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(file, content):
    assert hwrt.Config.load(file(content)).model_dump() == hwrt.Config.load(file(CLEAN)).model_dump()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ofline = true", "ofline is not a known key. The nearest is 'offline'"),
        ("[devices]\nprefer = []", "nearest is 'device'"),
        ("[device]\nprefered = []", "device.prefered is not a known key. The nearest is 'prefer'"),
        ("[models.a]\nsorce = 'x'", "models.a.sorce is not a known key. The nearest is 'source'"),
        ("[models.qwen2.5]\nsource = 'x'", "a name with a dot needs quotes"),
        ("[models]\na = 'x'", "models.a cannot be 'x': a model is a table"),
        ("[models.a]\nweights = 'q8_0'", "models.a.source is missing"),
        ("[models.a]\nsource = 'x'\nweights = 'q9'", "models.a.weights cannot be 'q9'"),
        ("processes = 0", "processes cannot be 0"),
        ("device = 3", "device cannot be 3"),
        ("[device]\nrequired = true", "names no device"),
        ("[backends.cpu]\nthread = 2", "backends.cpu.thread is not a known key. The nearest is 'threads'"),
        ("[backends.cpu]\nisa = 'mmx'", "backends.cpu.isa cannot be 'mmx'"),
        ("[backends.simd]\nthreads = 2", "backends.simd.threads is not a known key"),
        ("[plugins]\ntimeout = 0", "plugins.timeout cannot be 0"),
        (
            "[[device.rules]]\nuse = 'cpu'\n[[device.rules]]\nuse = 'cpu'\nmin_size = -1",
            "device.rules.2.min_size cannot be -1",
        ),
        (
            "[[device.rules]]\nbrick = 'Add'",
            "device.rules.1.brick is not a known key. The nearest is 'bricks'",
        ),
        ("[[device.rules]]\nbricks = 'Add'", "needs `use` or `deny`"),
        ("[[device.rules]]\nuse = 'cpu'\ndtypes = ['float9']", "device.rules.1.dtypes cannot be ['float9']"),
        ("[device]\nprefer = ['cpu', 3]", "device.prefer cannot be 3"),
        ("[checks]\nassertions = 'never'", "checks.assertions cannot be 'never'"),
        ("[device.memory_limit]\ncpu = '4,096 MiB'", "memory_limit.cpu cannot be '4,096 MiB'"),
        ("[device.memory_limit]\ncpu = '50%'", "memory_limit.cpu cannot be '50%'"),
        ("[health]\nhang_timeout = true", "hang_timeout cannot be True"),
        ("[checks]\nshadow_rate = nan", "checks.shadow_rate cannot be nan"),
        ("[telemetry]\nendpoint = 'localhost'", "telemetry.endpoint cannot be 'localhost'"),
        (
            '[telemetry.headers]\ntoken = "a\\r\\nHost: b"',
            "token cannot be that: a header takes printable ASCII",
        ),
        ("offline = true\nOffline = false", "set twice"),
        ("self = 1", "self is not a known key"),
        ("offline = yes", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 2_000_000, "larger than", id="large"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
async def test_a_fault_names_the_file_and_the_key(file, content, cause):
    path = file(content)
    with pytest.raises(hwrt.ConfigError) as caught:
        await hwrt.Runtime(hwrt.Config.load(path)).__aenter__()
    assert str(path) in str(caught.value)
    assert cause in str(caught.value)


def test_a_missing_file_is_named(monkeypatch):
    monkeypatch.setenv("HWRT_CONFIG", "nowhere.toml")
    with pytest.raises(hwrt.ConfigError, match=r"nowhere\.toml"):
        hwrt.Runtime()


def test_keywords_beat_the_environment_which_beats_the_file(file, monkeypatch):
    monkeypatch.setenv("HWRT_CONFIG", str(file(CLEAN)))
    monkeypatch.setenv("HWRT_DEVICE__PREFER", '["simd"]')
    monkeypatch.setenv("HWRT_MODELS__SMALL__CONTEXT", "64")
    monkeypatch.setenv("WEB_CONCURRENCY", "3")
    config = hwrt.Runtime().config
    assert (config.offline, config.device.prefer, config.processes) == (True, ("simd",), 3)
    assert (config.models["small"].source, config.models["small"].context) == ("Owner/Model", 64)
    assert config.source_of("device", "prefer") == "HWRT_DEVICE__PREFER"
    assert hwrt.Config.load(device={"prefer": "cpu"}, processes=2).device.prefer == ("cpu",)


async def test_a_wrong_variable_is_named(monkeypatch, caplog):
    monkeypatch.setenv("HWRT_OFLINE", "1")
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "many")
    with pytest.raises(hwrt.ConfigError, match=r"HWRT_BACKENDS__CPU__THREADS: .* cannot be 'many'"):
        await hwrt.Runtime().__aenter__()
    assert "HWRT_OFLINE is ignored, as it is no setting. The nearest is 'offline'" in caplog.text


async def test_the_section_of_an_absent_backend_is_a_warning(file, caplog):
    path = file("[backends.tpu]\nanything = 1\n[device.memory_limit]\ncpuu = 1\n[plugins]\ndisable = 'cuda'")
    async with hwrt.Runtime(hwrt.Config.load(path)):
        assert f"{path}: backends.tpu is ignored" in caplog.text
        assert (
            "device.memory_limit.cpuu is ignored, as 'cpuu' is not here. The nearest is 'cpu'" in caplog.text
        )


@pytest.mark.parametrize("lists", [{"allow": "simd:0"}, {"deny": ["cpu", "minimal:0"]}])
async def test_a_device_that_the_lists_leave_out_is_never_opened(lists):
    async with hwrt.Runtime(hwrt.Config(device=lists)) as rt:
        assert [device.device_id for device in rt.devices] == ["simd:0"]
        with pytest.raises(hwrt.DeviceUnavailableError, match=f"device.{next(iter(lists))} of Config"):
            rt.device("cpu")


async def test_a_rule_for_an_unknown_brick_is_a_warning(caplog):
    async with hwrt.Runtime(hwrt.Config(device={"rules": [{"bricks": "Matmull", "use": "cpu"}]})):
        assert "'matmull', which is no known brick. The nearest is 'matmul'" in caplog.text


def test_paths_start_at_the_files_folder(file, tmp_path):
    (tmp_path / "local").mkdir()
    config = hwrt.Config.load(file("cache_dir = 'cache'\n[models.a]\nsource = 'local'"))
    assert (config.cache_dir, config.models["a"].source) == (tmp_path / "cache", str(tmp_path / "local"))


@pytest.fixture(params=["file", "environment", "keywords"])
def configured(request, file, monkeypatch):
    """Loads a config in which one source sets one dotted key."""

    def load(key, value):
        if request.param == "file":
            return hwrt.Config.load(file(f"{key} = '{value}'"))
        if request.param == "environment":
            monkeypatch.setenv(f"HWRT_{key.upper().replace('.', '__')}", value)
            return hwrt.Config.load()
        for name in reversed(key.split(".")):
            value = {name: value}
        return hwrt.Config.load(**value)

    return load


@pytest.mark.parametrize("key", ["serve.api_key", "telemetry.headers.authorization"])
def test_an_empty_or_unexpanded_secret_is_an_error_that_does_not_show_it(configured, key):
    for secret in ("", " ", '""'):
        with pytest.raises(hwrt.ConfigError, match=f"{key} cannot be that: the secret is empty"):
            configured(key, secret)
    for secret in ("${KEY}", "$KEY", "$key", "sk-$KEY", "a${KEY:-b}c", "$(KEY)", "%KEY%", "{{key}}"):
        with pytest.raises(hwrt.ConfigError, match=f"{key} cannot be that: .* not expanded"):
            configured(key, secret)
    for secret in ("pa$$word", "$2b$12$Abc", "a$Bc", "[k3y", "100%"):
        config = configured(key, secret)
        assert (config.serve.api_key or config.telemetry.headers["authorization"]) == SecretStr(secret)


def test_secrets_inside_headers_urls_and_a_plugins_section_are_checked_too():
    class Options(Section):
        password: SecretStr | None = None

    for build in (
        lambda: hwrt.Config(telemetry={"headers": {"authorization": "Bearer $TOKEN"}}),
        lambda: hwrt.Config(telemetry={"headers": {"authorization": "Bearer "}}),
        lambda: hwrt.Config(telemetry={"endpoint": "http://me:${TOKEN}@localhost:4318"}),
        lambda: Options.parse({"password": "${TOKEN}"}),
    ):
        with pytest.raises(hwrt.ConfigError, match="cannot be that"):
            build()


@pytest.mark.parametrize(
    "key", ["cache_dir", "models.a.source", "backends.b.tls.ca_file", "plugins.p.log_dir"]
)
def test_a_path_expands_and_is_never_empty(configured, key, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a$b")
    monkeypatch.setenv("BLANK", "")
    monkeypatch.delenv("UNSET", raising=False)
    for path in ("~/x$$", "$HOME/x$$", "${HOME}/x$$"):
        values = {name: value for name, value, _ in configured(key, path).in_force()}
        assert values[key] == "/home/a$b/x$"
    for path, cause in (
        ("", "is empty"),
        (" ", "is empty"),
        ("$UNSET/x", "UNSET is unset"),
        ("${BLANK}/x", "BLANK is unset or empty"),
        ("$(pwd)/x", "is not expanded"),
        ("%HOME%/x", "is not expanded"),
        ("~no-such-user/x", "no home folder"),
    ):
        with pytest.raises(hwrt.ConfigError, match=f"{key} cannot be .*{cause}"):
            configured(key, path)


def test_the_configs_own_path_expands_and_is_never_empty(tmp_path, monkeypatch):
    folder = tmp_path / "$odd"
    folder.mkdir()
    (folder / "hwrt.toml").write_text("cache_dir = 'cache'")
    monkeypatch.setenv("HOME", str(folder))
    for path in ("~/hwrt.toml", Path("$HOME/hwrt.toml"), folder / "hwrt.toml"):
        assert hwrt.Config.load(path).cache_dir == folder / "cache"
    with pytest.raises(hwrt.ConfigError, match="path is empty"):
        hwrt.Config.load("")
    monkeypatch.setenv("HWRT_CONFIG", "")
    with pytest.raises(hwrt.ConfigError, match="HWRT_CONFIG cannot be ''"):
        hwrt.Config.load()


def test_any_other_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("HWRT_SERVE__PORT", "")
    assert hwrt.Config.load().serve.port == 8000


def test_adapters_are_paths_or_hub_names_alone_or_in_a_list(tmp_path, monkeypatch):
    (file := tmp_path / "hwrt.toml").write_text(
        '[models.a]\nsource = "o/m"\nadapter = ["./near", "o/a@v1"]\n'
    )
    assert hwrt.Config(file).models["a"].adapter == (str(tmp_path / "near"), "o/a@v1")
    for text, adapters in (("o/b", ("o/b",)), ('["o/b", "o/c"]', ("o/b", "o/c")), ("[]", ())):
        monkeypatch.setenv("HWRT_MODELS__A__ADAPTER", text)
        assert hwrt.Config(file).models["a"].adapter == adapters
    with pytest.raises(hwrt.ConfigError, match=r"models\.a\.adapter.*empty"):
        hwrt.Config(file, models={"a": {"adapter": [""]}})
