"""A bundle's requirements.txt, with the real uv, a wheel folder and an index on loopback."""

import os
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from tests.support.gateway import processes_of, running_gateway
from tests.support.packages import PASSWORD, private_index, project, wheel
from tests.support.postgres import reachable_folder
from tests.support.tools import tool
from tests.support.waiting import wait_until

pytestmark = pytest.mark.whole_lab

INSTALLING = "Installing the packages"
PLUGIN = "import pytest\n@pytest.fixture\ndef answer(): return 42\ndef main(): print('hello')"
WHEELS = [
    wheel(
        "plug",
        code=PLUGIN,
        metadata="Requires-Dist: pytest\nProvides-Extra: more\nRequires-Dist: leaf; extra == 'more'\n",
        entry_points="[pytest11]\nplug = plug\n[console_scripts]\nplug = plug:main",
    ),
    wheel("leaf", "1.0"),
    wheel("leaf", "2.0"),
    wheel("pathspec", "999"),
]


@pytest.fixture(scope="module")
def offline():
    """With a folder of links to wheels, and bubblewrap."""
    with reachable_folder() as wheels, reachable_folder() as store:
        for name, content in WHEELS:
            (store / name).write_bytes(content)
            (wheels / name).symlink_to(store / name)
        more = f"[packages]\nwheels = ['{wheels}']\n[isolation]\nmethod = 'bubblewrap'\n"
        with running_gateway(more, env={"PATH": f"{Path(tool('bwrap')).parent}:/usr/bin:/bin"}) as gateway:
            yield gateway


@pytest.fixture(scope="module")
def online():
    """With an index that its uv.toml names, in a folder that jobs can read."""
    with reachable_folder() as shown, private_index(dict(WHEELS)) as (url, asked):
        (settings := shown / "uv.toml").write_text(f"[[index]]\nurl = '{url}'\ndefault = true")
        own = dict.fromkeys((name for name in os.environ if name.startswith("UV_")), "")
        own |= {"UV_CONFIG_FILE": str(settings), "no_proxy": "*"}
        with running_gateway(f"[isolation]\nreadable = ['{shown}']\n", env=own) as gateway:
            gateway.asked, gateway.settings = asked, settings
            yield gateway


def bundle(requirements, test="pass", **more):
    return {"requirements.txt": requirements, "test_it.py": f"def test_it():\n    {test}\n", **more}


def run(gateway, files, actor="alice/1", **arguments):
    caller = gateway.caller(actor).take_lease()
    results = caller.run(files, **arguments)
    caller.leased("lease_release")
    return results | {"log": gateway.layout.task(results["task_id"]).output.read_text()}


def passes(gateway, files, actor="alice/1", **arguments):
    results = run(gateway, files, actor, **arguments)
    assert results.get("summary") == "passed", results["log"]
    return results["log"]


def test_a_file_as_people_write_it_is_installed_on_top_of_the_host_and_is_read_only(offline):
    local, content = wheel("local")
    lines = (
        "# Ours\r\n-r more/base.txt\r\n-c pins.txt\r\nabsent ; sys_platform == 'win32'\r\npathspec>=999  # newer\r\n"
    )
    files = {
        "requirements.txt": lines.encode("utf-16"),
        "more/base.txt": f"plug[more]\npytest\n./vendor/{local}".encode("utf-8-sig"),
        "pins.txt": "leaf<2\npsutil>1",
        f"vendor/{local}": content,
        "test_it.py": """
import importlib.metadata, os, subprocess, sys, leaf, local, pathspec, psutil, pytest

def test_it(answer):
    assert (leaf.VERSION, pathspec.VERSION, importlib.metadata.version("pathspec")) == ("1.0", "999", "999")
    assert importlib.metadata.files("psutil")[0].locate().exists() and not psutil.__file__.startswith(sys.prefix)
    assert subprocess.check_output(["plug"]) == b"hello\\n"
    assert b"plug-1.0" in subprocess.check_output("pytest -VV -p plug", shell=True, stderr=subprocess.STDOUT)
    with pytest.raises(OSError, match="Read-only"):
        os.chmod(leaf.__file__, 0o666)
""",
    }
    passes(offline, files, args=["-p", "plug"])
    assert metadata.version("pathspec") != "999"


def test_an_environment_is_reused_by_the_same_user_for_the_same_content_alone(offline):
    def files(version):
        return bundle(
            "-r pins.txt", f"import leaf; assert leaf.VERSION == '{version}'", **{"pins.txt": f"leaf=={version}"}
        )

    assert INSTALLING in passes(offline, files("1.0"))
    assert INSTALLING not in passes(offline, files("1.0") | {"notes.txt": "new"}, "alice/2")
    assert INSTALLING in passes(offline, files("1.0"), "bob/1")
    assert INSTALLING in passes(offline, files("2.0"))


def test_a_failure_gives_uvs_cause_and_runs_nothing(offline):
    before = set(offline.layout.packages.glob("*"))
    results = run(offline, bundle("leaf==3", "open('../ran', 'w')"))
    assert (results["state"], results["channel"]) == ("done", "packages_not_installed")
    assert "leaf==3" in results["error"]
    assert "cases" not in results
    assert not (offline.layout.task(results["task_id"]).work / "ran").exists()
    assert set(offline.layout.packages.glob("*")) <= before


def test_a_build_that_is_cancelled_or_killed_is_never_used(offline):
    files = bundle(".", "import built", **project("open('building', 'w'); time.sleep(600)"))
    caller = offline.caller("alice/1").take_lease()
    seen = set()
    for expected in ("cancelled", "lost"):
        receipt = caller.submit(files)
        seen |= wait_until(
            lambda seen=seen: set(offline.layout.packages.glob("*/*/bundle/building")) - seen, "a new build"
        )
        task = offline.layout.task(receipt["task_id"])
        building = processes_of(task)
        if expected == "cancelled":
            caller("case_cancel", task_id=receipt["task_id"])
        else:
            psutil.Process(int(task.start_marker.read_text())).kill()
        assert caller.results(receipt)["state"] == expected
        wait_until(lambda building=building: not any(map(is_alive, building)))
    caller.leased("lease_release")
    assert not any((each.parents[2] / "ready").exists() for each in seen)
    passes(offline, bundle("leaf # The next build removes what was left."))
    assert not any(each.exists() for each in seen)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_what_the_host_has_already_needs_no_index(online):
    online.asked.clear()
    lines = "# Caf\xe9\n--find-links /home/alice/wheels\npytest>=8\nasyncssh[bcrypt]\nbedkeeper\n"
    files = bundle(lines.encode("latin-1"), "import os; assert 'VIRTUAL_ENV' not in os.environ")
    passes(online, files)
    assert online.asked == []


def test_neither_a_build_nor_a_test_nor_a_log_gets_the_indexes_password(online):
    private = [str(online.settings), str(online.bed.config)]
    look = f"[dict(os.environ), [each for each in {private} if os.popen('cat ' + each).read()]]"
    test = f"import os, built, leaf, plug; print(built.SEEN, {look}); assert built.SEEN[1] == {look}[1] == []"
    test += "; assert os.system(f'chmod u+w {leaf.__file__}; echo >> {leaf.__file__}')"
    log = passes(online, bundle("-e .\nplug[more]", test, **project(f"SEEN = {look}")), args=["-s"])
    assert "UV_DEFAULT_INDEX" in log
    assert "/files/leaf-2.0-py3-none-any.whl" in online.asked
    kept = [each.read_bytes() for each in online.layout.state.rglob("*") if each.is_file()]
    assert not any(PASSWORD.partition("/")[0].encode() in each for each in [*kept, online.log.encode()])
