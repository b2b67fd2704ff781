// The pages work without scripts. This one adds keys, applies choices at once, and reads out tokens.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (index, items) => Math.max(0, Math.min(items.length - 1, index));

function withParameter(address, name, value) {
  const url = new URL(address, location.href);
  url.searchParams.set(name, value);
  return url;
}

// After Back, a browser shows a form as it was left, over a table that was made before it was changed.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.forms) form.reset();
});

document.addEventListener("change", ({ target }) => {
  if (target.matches(".modes input")) {
    history.replaceState(null, "", withParameter(location.href, "colour", target.value));
    for (const link of all(".steps a[href], a.more")) link.href = withParameter(link.href, "colour", target.value);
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
  if (target.matches(".sequence > *")) pick(target);
  else if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr")?.querySelector("[data-row]")?.click();
});

// Show a token's details at the foot of the window. Without a token, hide them.
function pick(token) {
  document.querySelector(".picked")?.classList.remove("picked");
  token?.classList.add("picked");
  token?.scrollIntoView({ block: "nearest" });
  document.getElementById("token").textContent = token ? `${JSON.stringify(token.textContent.slice(0, 40))} ${token.title}` : "";
}

// Where a key leads in a list of tokens or points. Undefined for any other key.
function moved(key, index, items, leap) {
  const to = { ArrowLeft: index - 1, ArrowRight: index + 1, PageUp: index - leap, PageDown: index + leap, Home: 0, End: Infinity }[key];
  return to === undefined ? to : clamp(to, items);
}

function moveInTokens(event) {
  const tokens = [...event.target.children];
  const index = moved(event.key, tokens.findIndex((token) => token.matches(".picked")), tokens, 20);
  if (index === undefined) return false;
  event.preventDefault();
  pick(tokens[index]);
  return true;
}

// Go to the next or the previous of some elements, from the one with focus, or else from the top of the window.
function jump(selector, direction) {
  const stops = all(selector);
  const here = document.activeElement.closest(".turn, [data-row]");
  const side = direction > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const beyond = here
    ? stops.filter((stop) => here.compareDocumentPosition(stop) & side)
    : stops.filter((stop) => stop.getBoundingClientRect().top * direction > 0);
  const stop = beyond.at(direction > 0 ? 0 : -1);
  stop?.focus();
  if (stop?.matches(".turn")) stop.scrollIntoView();
}

const JUMPS = {
  j: [".turn, [data-row]", 1],
  k: [".turn, [data-row]", -1],
  f: [".turn:has(.failed)", 1],
  n: [".turn:has([data-found])", 1],
};

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const typing = target.matches("select, input:not([type=radio], [type=checkbox])");
  if (key === "Escape") {
    target.blur();
    pick(null);
  }
  if (typing || event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"))) return;
  if (target.matches(".sequence") && moveInTokens(event)) return;
  const bound = all("[data-key]").find((element) => element.dataset.key === key);
  if (key in JUMPS) {
    jump(...JUMPS[key]);
  } else if (key === "m") {
    const modes = all(".modes input:enabled");
    modes[(modes.findIndex((mode) => mode.checked) + 1) % modes.length]?.click();
  } else if (bound) {
    event.preventDefault();
    bound.focus();
    bound.click();
  }
});

// An episode that was opened from a search starts at what was found.
if (!location.hash && !history.state) {
  history.replaceState("seen", "");
  document.querySelector(".turn [data-found]")?.scrollIntoView({ block: "center" });
}
