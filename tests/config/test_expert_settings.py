import pytest

import hwrt


def model_of(tmp_path, text):
    (tmp_path / "a.toml").write_text(f'[models.Chat]\nsource = "owner/model"\n{text}')
    return hwrt.Config(tmp_path / "a.toml").models["chat"]


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("expert_routes", "runs/Chat.routes", "{}/runs/Chat.routes"),
        ("expert_routes", "~/chat.routes", "/home/ada/chat.routes"),
        ("expert_policy", "Mine.py:Newest", "{}/Mine.py:Newest"),
        ("expert_policy", "$HOME/mine.py:Newest", "/home/ada/mine.py:Newest"),
        ("expert_policy", "app.policies:Newest", "app.policies:Newest"),
        ("expert_policy", "LRU", "LRU"),
    ],
)
def test_a_recording_and_a_policys_file_are_paths(tmp_path, monkeypatch, key, given, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    assert getattr(model_of(tmp_path, f'{key.upper()} = "{given}"'), key) == expected.format(tmp_path)


def test_variables_override_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HWRT_MODELS__CHAT__EXPERT_MEMORY", "600Mi")
    monkeypatch.setenv("HWRT_MODELS__CHAT__EXPERT_ROUTES", "[1].routes")
    monkeypatch.setenv("HWRT_MODELS__CHAT__EXPERT_POLICY", "")
    model = model_of(tmp_path, 'expert_memory = 1\nexpert_policy = "lfu"')
    assert (model.expert_memory, model.expert_routes, model.expert_policy) == (600 << 20, "[1].routes", "lfu")


@pytest.mark.parametrize(("text", "size"), [("600m", 600 * 10**6), (".5 GB", 500 * 10**6), ("2 gi", 2 << 30)])
def test_sizes_are_read_as_people_type_them(text, size):
    assert hwrt.parse_size(text) == size
