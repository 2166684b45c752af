"""The Compose file and the image, as far as they can be tried with no container engine."""

import json
import re
import socket
import ssl
import stat

import psutil
import pytest

from bedkeeper import Client, errors
from bedkeeper_launcher.plan import HUB_SERVICES
from tests.support.certificates import self_signed
from tests.support.compose import HOST, prepared
from tests.support.lab import CLEAN_ENV
from tests.support.postgres import query
from tests.support.tools import PATH, ROOT, output_of, tool


def test_the_image_is_not_root_and_owns_each_folder_that_a_token_is_mounted_on(compose):
    last_stage = (ROOT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.findall(r"^USER (.*)", last_stage, re.MULTILINE) == ["10001:10001"]
    owned = {f"/run/tokens/{name}" for name in re.search(r"for service in (.*);", last_stage)[1].split()}
    assert {volume["target"] for volume in compose.config["services"]["tokens"]["volumes"]} == owned
    dispatch = compose.config["services"]["dispatch"]
    assert (files := dispatch["environment"]["BEDKEEPER_JOB_FILES"]) in {each["target"] for each in dispatch["volumes"]}
    assert f"-o bedkeeper -g bedkeeper {files}\n" in last_stage


def test_only_the_adapter_sees_gateways_keys_and_neither_it_nor_the_board_sees_the_database(compose):
    def having(text):
        return {name for name, service in compose.config["services"].items() if text in str(service)}

    assert having("secrets/gateways") == {"gateway-adapter"}
    assert having("secrets/sign-in") == {"identity"}
    password = compose.containers["postgres"].env["POSTGRES_PASSWORD"]
    assert having(password) == {"postgres", "tokens", *HUB_SERVICES} - {"gateway-adapter"}
    assert having("ca.key") == set()


def test_every_port_speaks_tls_under_the_names_that_it_is_called_by(compose):
    trust, tried = ssl.create_default_context(cafile=compose.ca), 0
    trust.set_alpn_protocols(["h2", "http/1.1"])
    for name in (*HUB_SERVICES, "board"):
        sockets = psutil.Process(compose.processes[name][0].popen.pid).net_connections()
        for port in {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}:
            for called in {HOST, HOST if name == "board" else name}:
                with trust.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname=called):
                    tried += 1
    assert tried == len(HUB_SERVICES) * 2 * 2 + 1
    assert {row[0] for row in query(compose.database_url, "SELECT ssl FROM pg_stat_ssl")} == {True}
    with pytest.raises(Exception, match="no encryption"):
        query(compose.database_url.replace("verify-full", "disable"), "SELECT 1")


def test_a_wrong_certificate_is_refused_by_a_client_and_by_a_service(compose, tmp_path):
    other, _ = self_signed(tmp_path / "other")
    address, token = compose.admin.env["BEDKEEPER_ADDRESS"], compose.admin.env["BEDKEEPER_TOKEN"]
    with Client(address, token, ca=other, retry_for="0s") as lab, pytest.raises(errors.Unavailable, match="andshake"):
        lab.beds()

    orchestrator = compose.containers["orchestrator"]
    url = compose.database_url.replace(str(compose.ca), str(other))
    compose.process(orchestrator, 1, BEDKEEPER_DATABASE_URL=url).start().await_words("certificate verify failed")

    distrustful = compose.process(orchestrator, 2, BEDKEEPER_CA=str(other)).start()
    distrustful.await_words()
    with (
        Client(distrustful.env["BEDKEEPER_LISTEN"], token, ca=compose.ca, retry_for="0s") as lab,
        pytest.raises(errors.Unavailable, match="Cannot reach the inventory service"),
    ):
        lab.book("bed-b")
    distrustful.kill()


def test_preparing_again_renews_the_certificates_and_keeps_the_passwords_and_the_issuer(tmp_path):
    files = prepared(tmp_path)
    before = {name: (files / name).read_text() for name in (".env", "secrets/ca.crt", "secrets/hub.crt")}
    output_of(files / "prepare", "192.0.2.1")
    assert (files / ".env").read_text() == before[".env"].replace(HOST, "192.0.2.1")
    assert (files / "secrets/ca.crt").read_text() == before["secrets/ca.crt"]
    output_of("openssl", "verify", "-CAfile", "ca.crt", "-verify_ip", "192.0.2.1", "hub.crt", cwd=files / "secrets")
    assert [stat.S_IMODE((files / name).stat().st_mode) for name in (".env", "secrets")] == [0o600, 0o700]


def test_a_retention_in_the_env_file_reaches_its_service(tmp_path):
    files = prepared(tmp_path)
    with (files / ".env").open("a") as env:
        env.write("BEDKEEPER_JOB_RETENTION=90d\n")
    config = json.loads(output_of(tool("docker-compose"), "config", "--format", "json", cwd=files))
    given = config["services"]["dispatch"]["environment"]
    assert (given["BEDKEEPER_JOB_RETENTION"], given["BEDKEEPER_RUN_RETENTION"]) == ("90d", "")


def test_each_grpcurl_line_in_the_docs_works(compose):
    tool("grpcurl")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/reference/api.md").read_text(), re.DOTALL)
    script = "".join(blocks).replace("-plaintext", '-cacert "$BEDKEEPER_CA"')
    said = output_of("bash", "-eu", "-c", script, env=CLEAN_ENV | compose.admin.env | {"PATH": PATH})
    for words in ("rpc StartRun", "SERVING", "BUILD_VERDICT_MATCH", "END_CAUSE_RELEASED", "EVENT_KIND_GRANTED"):
        assert words in said
    assert re.search(r'"reason": "NOT_FOUND".*"trace_id"|"trace_id".*"reason": "NOT_FOUND"', said, re.DOTALL)
