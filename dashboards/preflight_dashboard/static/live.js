// Keeps a page current. It polls the page's own URL, and replaces each element that is
// marked `data-live` and that the server now renders differently. While it cannot, it says so.

const MIN_INTERVAL_MS = 3000;
const MAX_INTERVAL_MS = 30000;
const TIMEOUT_MS = 10000;
const LIVE = "[id][data-live]";
const TIMES = /<time .*?<\/time>/g;

const page = document.documentElement;
const notice = document.getElementById("connection");
// Each live element as the server sent it. In the page, charts and times have since been filled in.
const markupOf = (within) => new Map([...within.querySelectorAll(LIVE)].map((node) => [node.id, node.outerHTML]));
let serverMarkup = markupOf(document);
let lastDuration = 0;
let etag = null;
let lastResponseAt = Date.now();
let clockOffset = Date.parse(document.lastModified) - Date.now(); // to the server's clock
let timer = null;

function formatAge(milliseconds) {
  const seconds = Math.abs(milliseconds) / 1000;
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(
    ([, size]) => seconds >= 2 * size,
  ) ?? ["s", 1];
  const span = `${Math.round(seconds / size)} ${unit}`;
  return milliseconds < -5000 ? `in ${span}` : `${span} ago`;
}

function updateTimes() {
  for (const time of document.querySelectorAll("time[datetime]")) {
    time.textContent = formatAge(Date.now() + clockOffset - Date.parse(time.dateTime));
  }
}

function holdsSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && element.contains(selection.anchorNode);
}

// Replaces an element, keeping the viewer's open <details>, typed text and focus.
function replace(old, fresh) {
  const findTwin = (element, selector, keyOf) => {
    const matchesIn = (within) =>
      [...within.querySelectorAll(selector)].filter((node) => keyOf(node) === keyOf(element));
    return matchesIn(fresh)[matchesIn(old).indexOf(element)];
  };
  if (old.open) fresh.open = true;
  for (const details of old.querySelectorAll("details")) {
    findTwin(details, "details", (node) => node.id)?.toggleAttribute("open", details.open);
  }
  const inputs = "input:not([type=hidden]), textarea, select";
  const fieldKey = (field) => `${field.form?.getAttribute("action")} ${field.name}`;
  for (const field of old.querySelectorAll(inputs)) {
    const twin = findTwin(field, inputs, fieldKey);
    const isEdited = field.value !== field.defaultValue || field.checked !== field.defaultChecked;
    if (twin && isEdited) Object.assign(twin, { value: field.value, checked: field.checked });
  }
  const focused = document.activeElement;
  const keyOf = (node) => node.getAttribute("href") ?? node.name ?? node.textContent;
  const successor = old.contains(focused) && findTwin(focused, focused.localName, keyOf);
  old.replaceWith(fresh);
  if (!successor) return;
  successor.focus({ preventScroll: true });
  if (focused.selectionStart) successor.setSelectionRange(focused.selectionStart, focused.selectionEnd);
}

// Replaces the live elements that have changed. Returns whether none had to be skipped.
function update(latest) {
  let isComplete = true;
  for (const fresh of latest.querySelectorAll(LIVE)) {
    const old = document.getElementById(fresh.id);
    const markup = fresh.outerHTML;
    const before = serverMarkup.get(fresh.id);
    if (!old?.matches(LIVE) || fresh.parentElement.closest(LIVE) || before === markup) continue;
    if (holdsSelection(old)) {
      isComplete &&= before.replace(TIMES, "") === markup.replace(TIMES, "");
    } else {
      serverMarkup.set(fresh.id, markup);
      replace(old, fresh);
    }
  }
  return isComplete;
}

// Replaces the whole page, when an error has given way to an answer or the other way round.
function replacePage(latest, status) {
  serverMarkup = markupOf(latest);
  page.dataset.status = status;
  document.head.append(...latest.head.querySelectorAll("link[rel=stylesheet]"));
  for (const part of ["header.top", "#notices", "main"]) {
    replace(document.querySelector(part), latest.querySelector(part));
  }
  return true;
}

// Says why the page is not current, or with null, that it is.
function showStale(why) {
  page.classList.toggle("stale", Boolean(why));
  notice.hidden = !why;
  const since = new Date(lastResponseAt).toLocaleTimeString();
  const text = why ? `${why} What you see is from ${since}, and may be out of date.` : "";
  if (notice.textContent !== text) notice.textContent = text;
}

// Fetches and applies the latest page. Returns why it could not, or null.
async function fetchPage() {
  const question = page.dataset.question; // one that is too long for a URL
  const response = await fetch(location.href, {
    ...(question && { method: "POST", body: new URLSearchParams(question) }),
    headers: { "X-Refresh": "1", ...(etag && { "If-None-Match": etag }) },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const serverTime = response.headers.get("X-Server-Time"); // a proxy's own pages have none
  if (response.status === 401) return "You are signed out; reload the page to sign in.";
  if (response.status >= 500) return `The server answered with an error (${response.status}).`;
  if (!serverTime) return "Something other than Preflight answered; reload the page.";
  if (response.status !== 304) {
    const latest = new DOMParser().parseFromString(await response.text(), "text/html");
    const isSameKind = response.status === Number(page.dataset.status);
    const isComplete = isSameKind ? update(latest) : replacePage(latest, response.status);
    document.title = latest.title;
    document.dispatchEvent(new Event("preflight:updated"));
    etag = isComplete ? response.headers.get("ETag") : null;
    if (!isComplete) return "Changes wait while you have text selected; click outside it.";
  }
  lastResponseAt = Date.now();
  clockOffset = Date.parse(serverTime) - lastResponseAt;
  return null;
}

async function refresh() {
  timer = null;
  let duration = 0;
  if (!document.hidden) {
    const startedAt = performance.now();
    const why = await fetchPage().catch(() => "The connection to the server is lost.");
    duration = why ? 0 : performance.now() - startedAt;
    showStale(why);
    updateTimes();
  }
  // A page that is slow to render is polled less often, but not after a failure or one slow answer.
  const interval = Math.max(MIN_INTERVAL_MS, 20 * Math.min(duration, lastDuration));
  lastDuration = duration;
  timer = setTimeout(refresh, Math.min(interval, MAX_INTERVAL_MS));
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
  } catch {
    if (!document.execCommand("copy")) return; // plain HTTP has no clipboard; it stays selected
  }
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", ({ target }) => target.matches("[data-copy]") && copy(target));
// Otherwise Back would put the question that was asked next above this page's answer.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted || performance.getEntriesByType("navigation")[0]?.type !== "navigate") {
    setTimeout(() => [...document.forms].forEach((form) => form.reset()));
  }
});
// The answer to a form then counts as a plain page, so that Back and Reload do not send it again.
history.replaceState(history.state, "", location.href);
updateTimes();
if (page.dataset.status) {
  timer = setTimeout(refresh, MIN_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => {
    if (document.hidden || timer === null) return;
    if (Date.now() - lastResponseAt > MAX_INTERVAL_MS) showStale("Refreshing.");
    clearTimeout(timer);
    refresh();
  });
}
