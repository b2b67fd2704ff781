// The pages work without this. It adds keys, applies choices at once, and follows a live run.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function withColour(address, colour) {
  const url = new URL(address);
  url.searchParams.set("colour", colour);
  return url;
}

document.addEventListener("change", ({ target }) => {
  if (target.matches(".modes input")) {
    history.replaceState(null, "", withColour(location.href, target.value));
    for (const link of all(".steps a[href]")) link.href = withColour(link.href, target.value);
  } else if (target.matches("select, [type=checkbox]")) {
    sessionStorage.focused = all("select, input").indexOf(target);
    target.form.requestSubmit();
  }
});
all("select, input")[sessionStorage.focused]?.focus();
sessionStorage.removeItem("focused");

document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

document.addEventListener("click", ({ target }) => {
  if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr")?.querySelector("[data-row]")?.click();
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const typing = target.matches("select, input:not([type=radio], [type=checkbox])");
  if (typing && key === "Escape") target.blur();
  if (typing || event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"))) return;
  const bound = all("[data-key]").find((element) => element.dataset.key === key);
  if (key === "j" || key === "k") {
    const rows = all("[data-row]");
    rows[Math.max(0, rows.indexOf(target) + (key === "j" ? 1 : -1))]?.focus();
  } else if (key === "m") {
    const modes = all(".modes input:enabled");
    modes[(modes.findIndex((mode) => mode.checked) + 1) % modes.length]?.click();
  } else if (bound) {
    event.preventDefault();
    bound.focus();
    bound.click();
  }
});

// A part of the page is not replaced while someone is reading it: pointing at it, or with focus or a selection in it.
function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return selected || part.querySelector("tbody:hover, tbody :focus") !== null;
}

const served = new Map(all("[data-live]").map((part) => [part.dataset.live, part.outerHTML]));

async function follow() {
  const start = performance.now();
  if (!document.hidden) {
    try {
      const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
      for (const fresh of all("[data-live]", page)) {
        const name = fresh.dataset.live;
        const part = document.querySelector(`[data-live=${name}]`);
        if (served.get(name) !== fresh.outerHTML && ("preview" in part.dataset || !inUse(part))) {
          served.set(name, fresh.outerHTML);
          part.replaceWith(fresh);
        }
      }
      document.getElementById("offline").hidden = true;
    } catch {
      document.getElementById("offline").hidden = false;
    }
  }
  // Waiting ten times as long as an answer took keeps the viewer from taking much of a run's CPU.
  const previewing = document.querySelector("[data-preview]");
  setTimeout(follow, previewing ? 1000 : Math.max(2000, 10 * (performance.now() - start)));
}
if (served.size) setTimeout(follow, 1000);
