// Keeps a page fresh, and smooths its forms. Everything else works without a script.

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const PATIENCE = 10_000;
let freshAt = new Date();

// Changes only what differs, so that focus, selections, open menus and scrolling stay.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  const wasAtEnd = shown.matches("pre") && shown.scrollHeight - shown.scrollTop - shown.clientHeight < 8;
  updateChildren(shown, fresh);
  if (wasAtEnd) shown.scrollTop = shown.scrollHeight;
}

function updateChildren(shown, fresh) {
  const ids = new Set([...fresh.children].map((child) => child.id));
  let next = shown.firstChild;
  for (const child of [...shown.children]) {
    if (child.id && !ids.has(child.id)) {
      if (child === next) next = child.nextSibling;
      child.remove();
    }
  }
  for (const child of [...fresh.childNodes]) {
    if (next && next.nodeName === child.nodeName && next.id === child.id) {
      update(next, child);
      next = next.nextSibling;
    } else if (next && !child.id && !next.id) {
      const replaced = next;
      next = next.nextSibling;
      replaced.replaceWith(child);
    } else {
      shown.insertBefore(child, next);
    }
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

async function fetchAndUpdate() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
  if (response.redirected) return location.reload(); // the session has ended
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new RangeError(page.getElementById("problem")?.textContent ?? "");
  for (const shown of document.querySelectorAll("[data-live]")) {
    update(shown, page.getElementById(shown.id));
  }
  document.title = page.title;
  main.dataset.refresh = page.querySelector("main").dataset.refresh;
  freshAt = new Date();
}

async function refresh() {
  const began = performance.now();
  try {
    if (!document.hidden) await fetchAndUpdate();
    offline.hidden = true;
  } catch (error) {
    const reason = (error instanceof RangeError && error.message) || "The connector does not answer.";
    offline.textContent = `${reason} This is how things stood at ${freshAt.toLocaleTimeString()}.`;
    offline.hidden = false;
  }
  // A slow page asks less often, so that it takes at most a fifth of a connector's thread.
  const pause = Math.min(4 * (performance.now() - began), PATIENCE);
  setTimeout(refresh, Math.max(main.dataset.refresh * 1000, pause));
}

if (main.dataset.refresh > 0) setTimeout(refresh, main.dataset.refresh * 1000);
for (const output of document.querySelectorAll("pre")) output.scrollTop = output.scrollHeight;

addEventListener("beforeunload", () => document.body.classList.add("leaving"));
addEventListener("pageshow", () => document.body.classList.remove("leaving"));
document.querySelector("[data-back]")?.addEventListener("click", () => history.back());

// Back may restore a preview from memory, with the Send button of what has since been sent.
addEventListener("pageshow", (event) => {
  if (event.persisted && document.getElementById("confirm")) location.reload();
});
document.getElementById("draft")?.addEventListener("input", () => {
  document.getElementById("confirm")?.remove();
  document.getElementById("outdated")?.removeAttribute("hidden");
});

addEventListener("keydown", (event) => {
  const search = document.querySelector("[role=search] input:not([type=hidden])");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  } else if (event.key === "Escape") {
    const menu = document.querySelector(".menu[open]");
    menu?.removeAttribute("open");
    menu?.querySelector("summary").focus();
  }
});

// An address can carry a token in its fragment, which a browser sends to no server or log.
const token = new URLSearchParams(location.hash.slice(1)).get("token");
const signIn = document.getElementById("sign-in");
if (token && signIn) {
  history.replaceState(null, "", location.pathname);
  signIn.elements.token.value = token;
  signIn.submit();
}
