// Keeps a page up to date. Every page also works without this script, by reloading.
"use strict";

const ASK_EVERY_MS = 2000;
const GIVE_UP_MS = 20000;
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

// The lab's clock counts, since a user's may be wrong.
let clockOffset = Date.parse(document.body.dataset.now) - Date.now();
let tag = "";
const fingerprints = new WeakMap();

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
    const kind = element.dataset.as;
    const text = kind === "moment" ? MOMENT.format(at) : duration(kind === "since" ? now - at : at - now);
    if (element.textContent !== text) element.textContent = text;
  }
}

// A part as the server sent it, less what differs at every rendering.
function fingerprint(part) {
  if (!fingerprints.has(part)) {
    fingerprints.set(part, part.outerHTML.replace(/(<time [^>]*>)[^<]*|name="request_id" value="[^"]*"/g, "$1"));
  }
  return fingerprints.get(part);
}

const controlsIn = (part) => [part, ...part.querySelectorAll("a, button, input:not([type=hidden]), [tabindex]")];
const nameOf = (control) => [control.form?.action, control.name, control.href, control.tagName].join();

// What the user has typed, and where they are, moves over to the new part.
function replace(old, fresh) {
  const twins = new Map(controlsIn(fresh).map((control) => [nameOf(control), control]));
  const focused = old.contains(document.activeElement) && document.activeElement;
  for (const input of old.querySelectorAll("input:not([type=hidden])")) {
    Object.assign(twins.get(nameOf(input)) ?? {}, { value: input.value, checked: input.checked });
  }
  old.replaceWith(fresh);
  if (focused) twins.get(nameOf(focused))?.focus({ preventScroll: true });
}

// Only the parts that have changed are touched.
function merge(container, freshContainer) {
  const fresh = [...freshContainer.children];
  const wanted = new Set(fresh.map((part) => part.dataset.key));
  const kept = new Map();
  for (const part of [...container.children]) {
    wanted.has(part.dataset.key) ? kept.set(part.dataset.key, part) : part.remove();
  }
  let previous = null;
  for (let part of fresh) {
    const old = kept.get(part.dataset.key);
    if (fingerprint(part) === (old && fingerprint(old))) part = old;
    else if (old) replace(old, part);
    const next = previous ? previous.nextElementSibling : container.firstElementChild;
    if (next !== part) container.insertBefore(part, next);
    previous = part;
  }
}

async function refresh() {
  const headers = tag ? { "If-None-Match": tag } : {};
  const response = await fetch(location.href, { headers, cache: "no-store", signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (response.status === 304) return;
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  tag = response.headers.get("ETag");
  clockOffset = Date.parse(page.body.dataset.now) - Date.now();
  for (const container of document.querySelectorAll("[data-parts]")) {
    merge(container, page.querySelector(`[data-parts="${container.dataset.parts}"]`));
  }
  document.body.toggleAttribute("data-live", page.body.hasAttribute("data-live"));
  tellTimes();
}

async function stayLive() {
  const connection = document.getElementById("connection");
  let heardAt = Date.now();
  let pause = ASK_EVERY_MS;
  while (document.body.hasAttribute("data-live")) {
    connection.textContent ||= "Live";
    await new Promise((wake) => setTimeout(wake, pause));
    if (document.hidden) continue;
    const began = Date.now();
    const isFresh = await refresh().then(() => true, () => false);
    if (isFresh) heardAt = Date.now();
    const words = isFresh ? "Live" : `Out of date: the lab last answered at ${MOMENT.format(heardAt)}`;
    if (connection.textContent !== words) connection.textContent = words;
    document.body.classList.toggle("stale-page", !isFresh);
    // A slow lab is asked less often.
    pause = Math.min(Math.max(ASK_EVERY_MS, 4 * (Date.now() - began)), GIVE_UP_MS);
  }
  connection.textContent = "";
}

// Going back, unlike loading the page again, keeps what was typed into the form.
document.querySelector("[data-back]")?.addEventListener("click", (event) => {
  if (history.length > 1) {
    event.preventDefault();
    history.back();
  }
});

// So that a reload does not say again what was done long ago.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}

document.querySelectorAll("[data-parts] > *").forEach(fingerprint);
tellTimes();
setInterval(tellTimes, 1000);
stayLive();
