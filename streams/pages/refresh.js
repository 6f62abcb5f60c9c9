// Keeps the live page current. Idiomorph changes only what differs, so scrolling, focus and the pointer stay put.

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;
let answeredAt = Date.now() / 1000;

function beforeNodeMorphed(old, fresh) {
  if (old.classList?.contains("plot")) {
    old.dataset.plot = fresh.dataset.plot;
    return false;
  }
  return !(old.id === "pick" && old.textContent === fresh.textContent); // which may be open
}

async function refresh() {
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    const content = fresh.getElementById("page").childNodes; // throws for a proxy's error page
    Idiomorph.morph(document.getElementById("page"), content, { morphStyle: "innerHTML", callbacks: { beforeNodeMorphed } });
    answeredAt = Date.now() / 1000;
    draw();
  } catch {
    document.getElementById("state").replaceChildren(element("strong", "bad", `No answer since ${utc(answeredAt).slice(11)}`));
    const tile = document.getElementById("worker");
    const [, value, note] = tile.children;
    [tile.className, value.textContent, note.textContent] = ["tile bad", "No answer", "these figures are old"];
  }
  setTimeout(refresh, REFRESH_MS);
}

setTimeout(refresh, REFRESH_MS);
