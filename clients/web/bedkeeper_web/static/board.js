// Keeps a page up to date. Every page also works without this script, by reloading.
"use strict";

const ASK_EVERY_MS = 2000;
const GIVE_UP_MS = 20000;
const NEW_BUTTON_DEAF_MS = 700;
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

// The lab's clock counts, since a user's may be wrong.
let clockOffset = Date.parse(document.body.dataset.now) - Date.now();
let tag = "";
let wake = () => {};

function duration(ms) {
  let left = Math.max(0, Math.round(ms / 1000));
  // Seconds are shown only under a minute, so that a thousand rows do not change each second.
  const units = UNITS.filter(([, size]) => size <= left && (size > 1 || left < 60)).slice(0, 2);
  const parts = units.map(([name, size]) => {
    const count = Math.floor(left / size);
    left -= count * size;
    return count ? `${count} ${name}` : "";
  });
  return parts.join(" ").trim() || "0 s";
}

function tellTimes() {
  const now = Date.now() + clockOffset;
  for (const element of document.querySelectorAll("time[data-as]")) {
    const at = Date.parse(element.dateTime);
    setText(element, duration(element.dataset.as === "since" ? now - at : at - now));
  }
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const keyOf = (element) => `${element.tagName} ${element.dataset.key ?? (element.id || element.getAttribute("class"))}`;

// Makes `old` say all that `fresh` says. Elements that stay are kept, and with them the focus and what has been typed.
function morph(old, fresh) {
  if (old.name === "request_id" || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const unused = new Map([...old.children].map((child) => [keyOf(child), []]));
  for (const child of old.children) unused.get(keyOf(child)).push(child);
  const pairs = [...fresh.childNodes].map((node) => [node.tagName && unused.get(keyOf(node))?.shift(), node]);
  for (const gone of [...unused.values()].flat()) gone.remove();
  let next = old.firstChild;
  const pass = () => [next, (next = next.nextSibling)][0];
  for (const [kept, node] of pairs) {
    if (kept) {
      while (!next.tagName) pass().remove();
      kept === next ? pass() : old.insertBefore(kept, next);
      morph(kept, node);
    } else if (!node.tagName && next && !next.tagName) {
      setText(pass(), node.textContent);
    } else {
      old.insertBefore(node, next);
      // A click that was meant for the button that stood here must not hit this one.
      for (const button of node.querySelectorAll?.("form button") ?? []) {
        button.animate({ pointerEvents: ["none", "none"] }, NEW_BUTTON_DEAF_MS);
      }
    }
  }
  while (next) pass().remove();
}

// Gives why the page is out of date, or "" if it is not. A refusal is an answer, and is shown in the page's place.
async function refresh() {
  const headers = tag ? { "If-None-Match": tag } : {};
  const response = await fetch(location.href, { headers, cache: "no-store", signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (response.status === 304) return "";
  if (response.status === 401) {
    location.reload();
    return "You are signed out.";
  }
  // The page said why a download failed. Now that it works, a file of any size must not be read as a page.
  if (response.headers.has("Content-Disposition")) {
    await response.body.cancel();
    return "Reload to download it.";
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.body.dataset.now) return `The board does not answer (HTTP ${response.status}).`;
  if (response.status >= 500) return page.querySelector("[role=alert]").textContent;
  tag = response.headers.get("ETag");
  clockOffset = Date.parse(page.body.dataset.now) - Date.now();
  for (const part of ["title", "header form", "main"]) {
    const [old, fresh] = [document.querySelector(part), page.querySelector(part)];
    if (old && fresh) morph(old, fresh);
  }
  document.body.toggleAttribute("data-live", page.body.hasAttribute("data-live"));
  tellTimes();
  return "";
}

function showConnection(words, isFresh) {
  setText(document.getElementById("connection"), words);
  document.body.classList.toggle("stale-page", !isFresh);
}

async function stayLive(pause) {
  let heardAt = Date.now() + clockOffset;
  if (document.body.hasAttribute("data-live")) showConnection("Live", true);
  while (document.body.hasAttribute("data-live")) {
    await new Promise((resolve) => setTimeout((wake = resolve), pause));
    // A hidden page asks for nothing, so it must not pass for live when it is shown again.
    if (document.hidden) {
      showConnection("Catching up", false);
      pause = ASK_EVERY_MS;
      continue;
    }
    const began = Date.now();
    const outOfDate = (why) => showConnection(`Out of date since ${new Date(heardAt).toLocaleTimeString("en-GB")}. ${why}`, false);
    const slow = setTimeout(outOfDate, 2 * ASK_EVERY_MS, "The lab is slow to answer.");
    const problem = await refresh().catch(() => "The board does not answer.");
    clearTimeout(slow);
    if (!problem) heardAt = Date.now() + clockOffset;
    problem ? outOfDate(problem) : showConnection("Live", true);
    // A slow lab is asked less often.
    pause = Math.min(Math.max(ASK_EVERY_MS, 4 * (Date.now() - began)), 4 * ASK_EVERY_MS);
  }
  showConnection("", true);
}

function catchUp() {
  tag = "";
  wake();
}

document.addEventListener("visibilitychange", catchUp);
addEventListener("online", catchUp);
// Back may bring a page as it was when it was left.
addEventListener("pageshow", (event) => event.persisted && location.reload());

// Without TLS, browsers have no clipboard for scripts. The command is then left selected.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  navigator.clipboard?.writeText(target.previousElementSibling.textContent);
});

// The answer to a form gives its place in the history to the form's page, so that Back never sends it again.
if (document.body.dataset.standsFor) history.replaceState(null, "", document.body.dataset.standsFor);

// The board writes all times in this zone.
const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
document.cookie = `bedkeeper-zone=${encodeURIComponent(zone)}; path=/; max-age=31536000; samesite=lax`;

tellTimes();
setInterval(tellTimes, 1000);
stayLive(zone === document.body.dataset.zone ? ASK_EVERY_MS : 0);
