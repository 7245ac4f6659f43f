import pytest

import evo
from evo.config.schema import read_events, read_store

ENGINE = '[engines.a]\nmodel = "a.onnx"\n'


def write(path, text=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(ENGINE + text, "utf-8")
    return path


def test_each_config_has_a_store_of_its_own_in_the_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_STATE_DIR", str(tmp_path / "state"))
    shop, home = (write(tmp_path / name / "site.toml") for name in ("shop", "home"))
    settings = read_events(shop)
    assert (settings.store.parent, settings.is_stated) == (tmp_path / "state", False)
    assert not settings.snapshots
    assert read_store(home) != settings.store == read_store(home.parent / "../shop/site.toml")
    assert not (tmp_path / "state").exists()


def test_an_empty_table_asks_for_a_store(tmp_path):
    assert read_events(write(tmp_path / "a.toml", "[events]")).is_stated
    (tmp_path / "a.yaml").write_text("engines: {a: {model: a.onnx}}\nevents:\n")
    assert read_events(tmp_path / "a.yaml").is_stated


def test_the_store_is_found_without_the_outlets_secrets(tmp_path):
    table = '[events]\nstore = "site.db"\nwebhooks = ["http://127.0.0.1/${NOT_SET}"]'
    assert read_store(write(tmp_path / "site.toml", table)) == tmp_path / "site.db"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("snapshot = true", "did you mean 'snapshots'"),
        ("keep_days = 0", "keep_days must be above 0"),
        ('store = "."', "store must name a file"),
        ('webhooks = ["127.0.0.1/hunter2"]', "webhook 1: url: it must start with https://"),
        ('webhooks = ["http://ann:hunter2/x@127.0.0.1"]', "its host or port is not valid"),
        ('webhooks = ["http://127.0.0.1/${NOT_SET}"]', "NOT_SET is not set"),
        ('webhooks = ["http://127.0.0.1", "http://127.0.0.1"]', "webhook 2: an earlier one has"),
        ('webhooks = [{url = "http://127.0.0.1", kinds = ["exit"]}]', "unknown kind 'exit'"),
        ('webhooks = [{url = "http://127.0.0.1", secret = "hunter2"}]', "mean 'secret_env'"),
        ('webhooks = [{url = "http://127.0.0.1", secret_env = "whsec_hunter2"}]', "the name of"),
        ('webhooks = [{url = "http://127.0.0.1", secret_env = "NOT_SET"}]', "NOT_SET is not set"),
        ('webhooks = [{url = "http://127.0.0.1", secret_env = "PLAIN"}]', "openssl rand"),
        ('mqtt = "tcp://ann:hunter2@127.0.0.1"', "mqtt: url: it must start with mqtt://"),
        ('mqtt = "mqtt://127.0.0.1/evo"', "give a topic as `topic`"),
        ('mqtt = {url = "mqtt://127.0.0.1", topic = "evo/#"}', r"with no \+ or #"),
    ],
)
def test_a_mistake_is_explained_and_shows_no_secret(tmp_path, monkeypatch, line, message):
    monkeypatch.setenv("PLAIN", "hunter2!")
    with pytest.raises(evo.ConfigError, match=f"site.toml: events: .*{message}") as caught:
        read_events(write(tmp_path / "site.toml", f"[events]\n{line}"))
    assert "hunter2" not in str(caught.value)
