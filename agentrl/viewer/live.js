// Follows a live run, by replacing the parts of the page that have changed. If it cannot, it says why.

const POINTING_MILLISECONDS = 2000;
const served = new Map(all("[data-live]").map((part) => [part.dataset.live, part.outerHTML]));
let lastPointed = -Infinity;
addEventListener("pointermove", () => (lastPointed = performance.now()));

// Why a part must hold still, if it must: a row should not move from under a click, nor text from under a reader.
function heldBy(part) {
  const selection = getSelection();
  if (!selection.isCollapsed && part.contains(selection.anchorNode)) return "text is selected";
  if (part.querySelector(".readout:not(:empty)")) return "you read a chart";
  if (part.querySelector("tbody:hover") && performance.now() - lastPointed < POINTING_MILLISECONDS) return "you point at the table";
}

// The focus stays with its row or box, or else at its place.
function replace(part, fresh) {
  const focusable = (root) => all("a[href], input, summary, [tabindex]", root);
  const identity = (element) => element.getAttribute("href") ?? element.value;
  const focused = document.activeElement;
  const place = focusable(part).indexOf(focused);
  const opened = all("details", part).map((details) => details.open);
  const scrolled = part.scrollLeft;
  part.replaceWith(fresh);
  fresh.scrollLeft = scrolled;
  all("details", fresh).forEach((details, at) => (details.open = opened[at]));
  if (place < 0) return;
  const others = focusable(fresh);
  const same = others.find((other) => identity(other) && identity(other) === identity(focused));
  (same ?? others[clamp(place, others)])?.focus({ preventScroll: true });
}

// Bring the page up to date. Gives the reason if some of it stays behind.
async function update() {
  let page;
  try {
    page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  } catch {
    return "Not following: the viewer does not answer";
  }
  const parts = all("[data-live]", page);
  if (!parts.length) return `Not following: ${(page.querySelector("[role=alert] p") ?? page.body).textContent}`;
  let held;
  for (const fresh of parts.filter((each) => served.get(each.dataset.live) !== each.outerHTML)) {
    const part = document.querySelector(`[data-live=${fresh.dataset.live}]`);
    const reason = heldBy(part);
    if (reason) {
      held = `Paused while ${reason}`;
    } else {
      served.set(fresh.dataset.live, fresh.outerHTML);
      replace(part, fresh);
    }
  }
  return held;
}

async function follow() {
  const start = performance.now();
  if (!document.hidden) document.getElementById("behind").textContent = (await update()) ?? "";
  // Waiting ten times as long as an answer took keeps the viewer from taking much of a run's CPU.
  // The upper bound is for a page that was put to sleep while it waited.
  const pause = Math.min(Math.max(1000, 10 * (performance.now() - start)), 10000);
  setTimeout(follow, document.querySelector("[data-unfinished]") ? 200 : pause);
}
if (served.size) setTimeout(follow, document.querySelector("[data-unfinished]") ? 200 : 1000);
