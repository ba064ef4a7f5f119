// Keeps a page fresh, and smooths its forms. Everything else works without a script.

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const PATIENCE = 10_000;
// By output box that is being read, the id of the link to its node.
const followed = new WeakMap();
let freshAt = new Date();

// A refresh changes only what differs. An element with an id stays the same element wherever it
// moves, and so does a link among its siblings, so the focus never passes to another one.
const kindOf = (node) => `${node.nodeName} ${node.id || node.getAttribute?.("href") || ""}`;
const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

function update(shown, fresh, page) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return updateText(shown, fresh.data, page);
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  const spare = new Map();
  for (const child of [...shown.childNodes].reverse()) {
    if (!spare.has(kindOf(child))) spare.set(kindOf(child), []);
    spare.get(kindOf(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const kept = child.id ? page.named.get(kindOf(child)) : spare.get(kindOf(child))?.pop();
    page.named.delete(kindOf(child));
    return kept ?? child.cloneNode(false);
  });
  const wanted = new Set(children);
  for (const child of [...shown.childNodes]) if (!wanted.has(child)) child.remove();
  let next = shown.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
  fresh.childNodes.forEach((child, index) => update(children[index], child, page));
}

function updateText(shown, text, page) {
  if (page.beingRead.has(shown.parentNode)) text = continued(shown.data, text);
  const old = shown.data;
  let same = 0; // a selection within the part that stays is kept
  while (same < text.length && text[same] === old[same]) same++;
  shown.replaceData(same, shown.length - same, text.slice(same));
}

// The server sends only the end of a long output. A box that is being read keeps its start.
function continued(old, fresh) {
  const lines = old.slice(0, old.lastIndexOf("\n") + 1); // the last one may yet be overwritten
  for (let start = 0; start < lines.length; start++) {
    if (fresh.startsWith(lines.slice(start))) return lines.slice(0, start) + fresh;
  }
  return lines ? `${old}\n[…]\n${fresh}` : fresh;
}

// Equal answers share a section, so a node's output may move to another as its run ends.
function followAnswer(box, fresh) {
  const shown = box.closest(".answer");
  if (!followed.has(box)) followed.set(box, shown?.querySelector(".chip").id);
  const id = fresh.getElementById(followed.get(box))?.closest(".answer").id;
  if (!id || id === shown.id) return;
  document.getElementById(id)?.removeAttribute("id");
  shown.id = id;
}

function updatePage(fresh) {
  const focused = document.activeElement;
  const selection = getSelection();
  const ends = () => [selection.anchorNode, selection.anchorOffset, selection.focusNode, selection.focusOffset];
  const selected = selection.isCollapsed ? null : ends();
  const isRead = (box) => !isAtEnd(box) || (selected && selection.containsNode(box, true));
  const boxes = [...main.querySelectorAll("pre")];
  const beingRead = new Map(boxes.filter(isRead).map((box) => [box, box.scrollTop]));
  for (const box of boxes) {
    if (beingRead.has(box) || box === focused) followAnswer(box, fresh);
    else followed.delete(box);
  }
  const named = new Map([...main.querySelectorAll("[data-live] [id]")].map((it) => [kindOf(it), it]));

  for (const shown of document.querySelectorAll("[data-live]")) {
    update(shown, fresh.getElementById(shown.id), { named, beingRead });
  }

  // An element that has moved has lost all of these.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  const hasMoved = selected && (selected[0] !== selection.anchorNode || selected[2] !== selection.focusNode);
  if (hasMoved && selected[0].isConnected && selected[2].isConnected) {
    const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    selection.setBaseAndExtent(...within(...selected), ...within(...selected.slice(2)));
  }
  for (const box of main.querySelectorAll("pre")) box.scrollTop = beingRead.get(box) ?? box.scrollHeight;
}

async function fetchAndUpdate() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
  if (response.redirected) return location.reload(); // the session has ended
  if (document.getElementById("error")) return response.status < 500 && location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new RangeError(page.getElementById("problem")?.textContent ?? "");
  updatePage(page);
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
    const reason = (error instanceof RangeError && error.message) || "The dashboard does not answer.";
    offline.textContent = `${reason} This is how things stood at ${freshAt.toLocaleTimeString()}.`;
    offline.hidden = false;
  }
  // A slow page asks less often, so that it takes at most a fifth of a server's thread.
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
  history.replaceState(null, "", location.pathname + location.search);
  signIn.elements.token.value = token;
  signIn.submit();
}
