"""A job's files on the board, directly and behind nginx."""

import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.board import MARKUP, fits_a_phone, says, send
from tests.support.gateway import zipped
from tests.support.nginx import board_behind_nginx

ODD_NAME = f'é {MARKUP}; x="\r\n.txt'
LARGE = 96 * 2**20
# What a report might try. `tryAll` is given the fields of a real form, so that only the browser and the board stop it.
SCRIPT = """
async function tryAll(form) {
  const body = new URLSearchParams(form);
  const tries = {
    cookie: () => document.cookie,
    parent: () => parent === window ? localStorage.length : parent.document.title,
    read: () => fetch("/jobs", { credentials: "include" }).then((answer) => answer.text()),
    post: () => fetch("/book", { method: "POST", body, mode: "no-cors", credentials: "include" }),
    window: () => window.open("/jobs").document,
  };
  const worked = [];
  for (const [name, attempt] of Object.entries(tries)) {
    try { await attempt(); worked.push(name) } catch {}
  }
  const make = (tag, fields) => Object.assign(document.createElementNS("http://www.w3.org/1999/xhtml", tag), fields);
  const element = document.documentElement.appendChild(make("form", { method: "post", action: "/book" }));
  for (const [name, value] of Object.entries(form)) element.append(make("input", { name, value }));
  element.submit();
  return [window.origin, worked];
}
"""
FILES = {
    "report.html": f"<h1>Report</h1><script>{SCRIPT}</script>",
    "plot.svg": f'<svg xmlns="http://www.w3.org/2000/svg"><script><![CDATA[{SCRIPT}]]></script></svg>',
    ODD_NAME: MARKUP,
    "empty": "",
    "a-long.log": "0123456789" * 200_000,
    **{f"zz/{number:02}.txt": f"number {number}" for number in range(25)},
}
SUITE = f"""
import os, pathlib
def test_writes():
    out = pathlib.Path(os.environ["BEDKEEPER_OUT"])
    (out / "zz").mkdir()
    for name, text in {FILES!r}.items():
        (out / name).write_text(text)
    with open(out / "large.bin", "wb") as file:
        file.truncate({LARGE})
"""


@pytest.fixture(scope="module")
def job(shared_compose):
    with shared_compose.alice.client() as alice:
        job = alice.jobs.wait(alice.jobs.submit(zipped({"test_it.py": SUITE}), "bed-a"))
        assert job.succeeded
        assert not any(file.problem for file in alice.jobs.files(job))
    return job


async def downloaded(page, name):
    async with page.expect_download() as started:
        await page.get_by_role("link", name=name).click()
    return await started.value


@contextmanager
def damaged(compose, job, path):
    """The last byte of the hub's copy."""
    with compose.alice.client() as alice:
        [end] = [file.offset + file.size for file in alice.jobs.files(job) if file.path == path]
    [contents] = compose.folder.glob(f"volumes/*/*/{job.job_id}/1/contents")
    with contents.open("r+b", buffering=0) as file:
        file.seek(end - 1)
        usual = file.read(1)
        file.seek(end - 1)
        file.write(b"?")
        yield
        file.seek(end - 1)
        file.write(usual)


def peak_memory(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.popen.pid}/status").read_text())[1])


async def test_files_are_listed_shown_as_text_and_streamed(compose, visit, job):
    page = await visit(compose.alice, f"/job?id={job.job_id}")
    await fits_a_phone(page)
    odd = await downloaded(page, "Download é")
    assert (odd.suggested_filename[0], (await odd.path()).read_text()) == ("é", MARKUP)
    assert (await (await downloaded(page, "Download empty")).path()).read_bytes() == b""
    with compose.alice.client() as alice:
        whole = b"".join(alice.jobs.output(job))
    assert b"test_writes" in whole
    assert (await (await downloaded(page, "Download the whole output")).path()).read_bytes() == whole

    [board] = compose.processes["board"]
    before = peak_memory(board)
    assert (await (await downloaded(page, "Download large.bin")).path()).stat().st_size == LARGE
    assert peak_memory(board) - before < LARGE / 2
    with damaged(compose, job, "a-long.log"):
        assert await (await downloaded(page, "Download a-long.log")).failure()

    for link, text in (("^é", MARKUP), ("^large.bin", "It is not text"), ("^a-long.log", "only the start")):
        await page.get_by_role("link", name=re.compile(link)).click()
        await says(page, text)
        assert await page.locator("img").count() == 0
        await fits_a_phone(page)
        await page.go_back()
    await page.get_by_role("link", name="More files").click()
    await page.get_by_role("link", name="zz/24.txt", exact=True).click()
    await says(page, "number 24")
    await page.goto(f"/job?id={job.job_id}")
    await expect(page.locator(".files")).not_to_contain_text("logs/")
    await send(page, "Find files", path=".LOG")
    await expect(page.locator(".files tbody th")).to_have_text(["a-long.log", re.compile("^logs/")])
    with damaged(compose, job, "zz/24.txt"):
        await page.goto(f"/download?job={job.job_id}&path=zz/24.txt")
        await says(page, "does not match its digest")
    await expect(page.locator("#connection")).to_contain_text("Reload to download it")
    other = await visit(compose.bob)
    for path in ("file", "download", "file-content", "output"):
        assert (await other.request.get(f"/{path}?job={job.job_id}&path=report.html")).status == 403


async def test_a_jobs_html_or_svg_can_neither_read_the_board_nor_send_its_forms(compose, board, browser, job):
    async with await browser.new_context(base_url=board, ignore_https_errors=True) as context:
        page, posts = await context.new_page(), []
        await page.goto("/jobs")
        await send(page, "Sign in", token=compose.alice.env["BEDKEEPER_TOKEN"])
        form = {"seal": await page.locator("[name=seal]").first.input_value(), "request_id": "a file's", "bed": "bed-c"}
        context.on("request", lambda request: request.method == "POST" and posts.append(request.url))
        for name in ("report.html", "plot.svg"):
            # Someone's link to the bare file leads to the board's page around it.
            await page.goto(f"/file-content?job={job.job_id}&path={name}")
            await says(page, "It is not part of the board")
            [frame] = page.main_frame.child_frames
            assert await frame.evaluate("form => tryAll(form)", form) == ["null", []]
            assert form["seal"] not in frame.url
            await page.goto(frame.url)
            assert await page.evaluate("form => tryAll(form)", form) == ["null", []]
        with compose.alice.client() as alice:
            assert (posts, list(alice.leases.live())) == ([], [])
            # The same fields do work from the board's own page.
            await context.request.post("/book", form=form, headers={"Origin": board})
            assert len(list(alice.leases.live())) == 1


async def test_the_board_works_on_plain_http_behind_nginx_with_tls(compose, browser, job, tmp_path):
    usual = compose.containers["board"]
    plain = replace(usual, name="plain board", env={k: v for k, v in usual.env.items() if "_TLS_" not in k})
    process = compose.process(plain).start()
    try:
        process.await_words()
        with board_behind_nginx(address := f"127.0.0.1:{compose.port(plain.name, 7400)}", tmp_path) as url:
            async with await browser.new_context(base_url=url, ignore_https_errors=True) as context:
                await _use_the_board(compose, await context.new_page(), url, job)
                # Behind a proxy that says nothing, or is not trusted, the browser's own word counts.
                for scheme in ("https", "http"):
                    answer = await context.request.post(
                        f"http://{address}/sign-in",
                        form={"token": compose.alice.env["BEDKEEPER_TOKEN"]},
                        headers={"Origin": f"{scheme}://{address}"},
                        max_redirects=0,
                    )
                    assert ("; Secure" in answer.headers["set-cookie"]) == (scheme == "https")
    finally:
        process.kill()


async def _use_the_board(compose, page, url, job):
    await page.goto("/jobs")
    await send(page, "Sign in", token=compose.alice.env["BEDKEEPER_TOKEN"])
    assert page.url == f"{url}/jobs"
    [cookie] = [each for each in await page.context.cookies() if each["httpOnly"]]
    assert (cookie["name"], cookie["secure"]) == (f"bedkeeper-{url.rpartition(':')[2]}", True)
    await page.goto("/jobs/")
    assert page.url == f"{url}/jobs"

    with compose.alice.client() as alice, compose.bob.client() as bob:
        bob.book("bed-a")
        # The list was drawn before this job, so only a live update brings its link.
        queued = alice.jobs.submit(zipped({"test_it.py": ""}), "bed-a", wait="10m", detach=True)
        await page.get_by_role("link", name=queued.job_id[:8]).click()
        await send(page, "Cancel job")
        await says(page, "This withdraws your run job", "loses its place in the queue")
        await send(page, "Cancel job")
        assert (page.url, alice.jobs.wait(queued).cancelled_by) == (f"{url}/job?id={queued.job_id}", "alice")
    await says(page, "It was withdrawn before it was sent")

    await page.goto(f"/job?id={job.job_id}")
    assert (await (await downloaded(page, "Download a-long.log")).path()).read_text() == FILES["a-long.log"]
    with damaged(compose, job, "a-long.log"):
        assert await (await downloaded(page, "Download a-long.log")).failure()
