"""Which environment a job gets, when one is removed, and where packages come from."""

import os
import time

import httpx2
import pytest

from bedkeeper_gateway.packages import cache
from bedkeeper_gateway.packages.cache import CacheEntry, remove_old_environments
from bedkeeper_gateway.packages.cache_key import cache_key
from bedkeeper_gateway.packages.index_relay import relay_to
from bedkeeper_gateway.packages.sources import BadSettings, Sources, files_with_credentials, sources_of
from tests.support.packages import private_index, wheel


def key_of(folder, files, wheels=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cache_key("alice", folder / "requirements.txt", wheels, None)


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("-r more/a.txt", "more/b.txt"),
        ("-rmore/a.txt  # why", "more/b.txt"),
        ("--constraint=more/b.txt", "more/b.txt"),
        ("-r \\\r\n more/a.txt\r\n".encode("utf-16"), "more/b.txt"),
        ("./my wheels/a.whl[extra] ; os_name == 'posix'", "my wheels/a.whl"),
        ("a[extra] @ file:my%20wheels/a.whl --hash=sha256:00", "my wheels/a.whl"),
        ("--find-links 'my wheels'", "my wheels/new.whl"),
        ("-e .[test]", "src/a.py"),
        ("./lib", "VERSION"),
    ],
)
def test_the_key_follows_what_the_file_refers_to(tmp_path, line, changed):
    files = {"more/a.txt": "-r b.txt\n-r a.txt", "more/b.txt": "", "my wheels/a.whl": ""}
    before = key_of(tmp_path, files | {"pyproject.toml": "", "lib/setup.py": "", "requirements.txt": line})
    assert key_of(tmp_path, {}) == before
    assert key_of(tmp_path, {changed: "other"}) not in (before, None)


@pytest.mark.parametrize("line", ["-r https://example.com/a.txt", "-f /usr", "-e ..", "a @ file://${HOME}/a.whl"])
def test_what_could_change_unseen_is_not_cached(tmp_path, line):
    assert key_of(tmp_path, {"requirements.txt": line}) is None


def test_the_key_follows_the_hosts_packages_and_wheels(tmp_path, monkeypatch):
    for name in ("host", "wheels"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr("site.getsitepackages", lambda: [tmp_path / "host"])
    keys = set()
    for change in ("nothing", "host/a-2.dist-info/METADATA", "wheels/a.whl"):
        keys.add(key_of(tmp_path, {"requirements.txt": "a", change: ""}, [tmp_path / "wheels"]))
    assert len(keys) == 3


def built(folder):
    entry = CacheEntry(folder)
    assert entry.try_to_own()
    (folder / "try").mkdir()
    entry.publish(folder / "try")
    entry.unlock()


def test_of_two_jobs_at_once_one_builds_and_the_other_waits_for_the_whole(tmp_path):
    first, second = CacheEntry(tmp_path / "key"), CacheEntry(tmp_path / "key")
    assert first.try_to_own()
    (folder := first.folder / "try").mkdir()
    remove_old_environments(tmp_path)
    assert (second.try_to_use(), second.try_to_own()) == (None, False)
    first.publish(folder)
    assert (first.try_to_use(), second.try_to_use()) == (folder, folder)
    first.unlock()
    second.unlock()


def test_old_and_surplus_environments_are_removed_unless_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENVIRONMENTS", 3)
    for name in ("surplus", "old", "old-in-use", "new"):
        built(tmp_path / name)
    long_ago = (time.time() - cache.LONGEST_LIFE.total_seconds() - 1,) * 2
    os.utime(tmp_path / "surplus", long_ago)
    for name in ("old", "old-in-use"):
        os.utime(tmp_path / name / "ready", long_ago, follow_symlinks=False)
    user = CacheEntry(tmp_path / "old-in-use")
    assert user.try_to_use()
    remove_old_environments(tmp_path)
    user.unlock()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["new", "old-in-use"]


def test_the_setting_comes_before_uvs_configuration_and_that_before_pips(tmp_path):
    pip = "[global]\nindex-url = https://a:b@pip.example/s\nextra-index-url =\n https://x.example\n https://y.example"
    (tmp_path / "pip.conf").write_text(f"{pip}\nno-index = no\n[install]\nfind_links = /wheels")
    (tmp_path / ".netrc").write_text("machine y.example login me password p/w")
    environ = {
        "HOME": str(tmp_path),
        "PIP_CONFIG_FILE": f"{tmp_path}/pip.conf",
        "UV_CONFIG_FILE": f"{tmp_path}/uv.toml",
    }

    def places(index="", wheels=(), **more):
        return sources_of(index, list(wheels), environ | more).places

    assert places() == ["https://a:b@pip.example/s", "https://x.example", "https://me:p%2Fw@y.example", "/wheels"]
    assert places(PIP_NO_INDEX="1") == ["/wheels"]
    assert sources_of("", [], environ | {"PIP_CONFIG_FILE": "/dev/null"}).has_index
    assert not sources_of("", [], environ | {"PIP_NO_INDEX": "1"}).has_index
    assert not sources_of("", [tmp_path], environ).has_index
    assert tmp_path / "pip.conf" in files_with_credentials(environ)
    assert sources_of("", [], environ).index_strategy == "unsafe-best-match", "pip looks in every index"
    (tmp_path / "uv.toml").write_text("[[index]]\nname = 'our-lab'\nurl = 'https://uv.example'\ndefault = true")
    assert places(UV_INDEX_OUR_LAB_USERNAME="u", UV_INDEX_OUR_LAB_PASSWORD="p") == ["https://u:p@uv.example"]
    assert sources_of("", [], environ).index_strategy == ""
    assert places(UV_DEFAULT_INDEX="https://env.example") == ["https://env.example"]
    assert (places("https://set.example"), places(wheels=[tmp_path])) == (["https://set.example"], [str(tmp_path)])
    (tmp_path / "pip.conf").write_text("https://a:secret@pip.example")
    with pytest.raises(BadSettings, match=r"pip\.conf is not a pip configuration file\.$"):
        places()


def test_a_build_is_shown_a_local_indexes_files_and_not_all_that_is_beside_it(tmp_path):
    shown = Sources((tmp_path / "simple").as_uri()).folders_to_show()
    assert shown == {tmp_path / name for name in ("simple", "files", "packages")}


def test_the_relay_serves_packages_alone_and_only_with_its_own_password():
    name, content = wheel("leaf")
    with (
        private_index({name: content}) as (url, asked),
        relay_to(url, Sources()) as relay,
        httpx2.Client(trust_env=False) as client,
    ):
        link = client.get(f"{relay}/leaf/").text.split('"')[1]
        assert client.get(link).status_code == 401
        assert client.get(relay.replace("/simple", f"/files/{name}")).content == content
        for path in ("/api/tokens", "/simple/%2e%2e/", "/api/tokens;.whl"):
            assert client.get(relay.replace("/simple", path)).status_code == 403
    assert asked == ["/simple/leaf/", f"/files/{name}"]
