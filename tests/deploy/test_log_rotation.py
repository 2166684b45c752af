"""The launcher's logs stay within a size while their writers keep them open."""

from bedkeeper_launcher import log_rotation


def test_a_log_keeps_its_newest_lines_in_five_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log_rotation, "ROTATE_AT_BYTES", 100)
    log, lines = tmp_path / "postgres.log", [b"%09d\n" % number for number in range(95)]
    with log.open("ab", buffering=0) as writer:
        for line in lines:
            writer.write(line)
            log_rotation.rotate_logs(tmp_path)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files] == [*(f"postgres.log.{number}" for number in (4, 3, 2, 1)), "postgres.log"]
    assert b"".join(file.read_bytes() for file in files) == b"".join(lines[50:])


def test_of_a_log_that_was_never_rotated_only_the_end_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(log_rotation, "ROTATE_AT_BYTES", 100)
    (tmp_path / "leases.log").write_bytes(b"a" * 5000 + b"b" * 200)
    log_rotation.rotate_logs(tmp_path)
    assert (tmp_path / "leases.log.1").read_bytes() == b"b" * 200
