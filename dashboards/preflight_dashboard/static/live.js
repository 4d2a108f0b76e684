// Keeps a page current. It polls the page's own URL, and replaces each element that is
// marked `data-live` and that the server now renders differently.

const MIN_INTERVAL_MS = 3000;
const MAX_INTERVAL_MS = 60000;
const TIMEOUT_MS = 10000;
const LIVE = "[id][data-live]";

const page = document.documentElement;
const notice = document.getElementById("connection");
// Each live element as the server sent it. In the page, charts and times have since been filled in.
const serverMarkup = new Map(
  [...document.querySelectorAll(LIVE)].map((node) => [node.id, node.outerHTML]),
);
let etag = null;
let lastResponseAt = Date.now();
let clockOffset = 0;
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

// Returns whether the viewer is typing or selecting in an element. It is replaced once they stop.
function isInUse(element) {
  const selection = getSelection();
  const focused = document.activeElement;
  return (
    (!selection.isCollapsed && element.contains(selection.anchorNode)) ||
    (element.contains(focused) && focused.matches("input, textarea, select"))
  );
}

// Replaces an element, keeping the viewer's open <details>, typed text and focus.
function replace(old, fresh) {
  const findTwin = (element, selector, keyOf) => {
    const matchesIn = (within) =>
      [...within.querySelectorAll(selector)].filter((node) => keyOf(node) === keyOf(element));
    return matchesIn(fresh)[matchesIn(old).indexOf(element)];
  };
  for (const details of old.querySelectorAll("details")) {
    findTwin(details, "details", (node) => node.id)?.toggleAttribute("open", details.open);
  }
  const inputs = "input:not([type=hidden]), textarea, select";
  const fieldKey = (field) => `${field.form?.getAttribute("action")} ${field.name}`;
  for (const field of old.querySelectorAll(inputs)) {
    const twin = findTwin(field, inputs, fieldKey);
    if (twin) twin.value = field.value;
  }
  const focused = document.activeElement;
  const keyOf = (node) => node.getAttribute("href") ?? node.textContent;
  const successor = old.contains(focused) && findTwin(focused, focused.localName, keyOf);
  old.replaceWith(fresh);
  if (successor) successor.focus({ preventScroll: true });
}

// Replaces the live elements that have changed. Returns whether none had to be skipped.
function update(text) {
  const latest = new DOMParser().parseFromString(text, "text/html");
  let isComplete = true;
  document.title = latest.title;
  for (const fresh of latest.querySelectorAll(LIVE)) {
    const old = document.getElementById(fresh.id);
    const markup = fresh.outerHTML;
    if (!old || fresh.parentElement.closest(LIVE) || serverMarkup.get(fresh.id) === markup) continue;
    if (isInUse(old)) {
      isComplete = false;
    } else {
      serverMarkup.set(fresh.id, markup);
      replace(old, fresh);
    }
  }
  document.dispatchEvent(new Event("preflight:updated"));
  return isComplete;
}

function showConnectionError(error) {
  page.classList.toggle("stale", Boolean(error));
  notice.hidden = !error;
  const since = new Date(lastResponseAt).toLocaleTimeString();
  const text = error ? `${error} What you see is from ${since}, and may be out of date.` : "";
  if (notice.textContent !== text) notice.textContent = text;
}

// Fetches and applies the latest page. Returns an error message, or null.
async function fetchPage() {
  const response = await fetch(location.href, {
    headers: etag ? { "If-None-Match": etag } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status === 401) return "You are signed out; reload the page to sign in.";
  if (response.status !== 200 && response.status !== 304) {
    return `The server answered with an error (${response.status}).`;
  }
  if (response.status === 200) {
    const isComplete = update(await response.text());
    etag = isComplete ? response.headers.get("ETag") : null;
  }
  lastResponseAt = Date.now();
  clockOffset = 1000 * Number(response.headers.get("X-Server-Time")) - lastResponseAt;
  return null;
}

async function refresh() {
  timer = null;
  const startedAt = performance.now();
  if (!document.hidden) {
    showConnectionError(await fetchPage().catch(() => "The connection to the server is lost."));
    updateTimes();
  }
  // A page that is slow to render is polled less often.
  const interval = Math.max(MIN_INTERVAL_MS, 20 * (performance.now() - startedAt));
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
updateTimes();
if (page.hasAttribute("data-is-live")) {
  timer = setTimeout(refresh, MIN_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => {
    if (document.hidden || timer === null) return;
    if (Date.now() - lastResponseAt > MAX_INTERVAL_MS) showConnectionError("Refreshing.");
    clearTimeout(timer);
    refresh();
  });
} else {
  setInterval(updateTimes, MIN_INTERVAL_MS); // or a posted form's answer would stay "2 s ago"
}
