
// The list of clips and the player's dialog. The URL's fragment holds their state.
const PAGE_SIZE = 48;
const CONTROLS = ["query", "order", "directory"];
const dialog = byId("player");
const keyActions = { ArrowLeft: "previous", ArrowRight: "next" };
let summary, indices = [], listedKey = null, openClip = null, openTime = 0, inputTimer;
let pendingTasks = Promise.resolve();
let showCaption = (clip) => { byId("playing").textContent = getCardText(clip); };

// Tasks run one at a time, so quick keystrokes apply in order.
function enqueue(task) {
  pendingTasks = pendingTasks.then(task).catch((error) => showNote(dialog.open ? "failure" : "message", error.message));
}

function showNote(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  const hours = Math.floor(tenths / 36000);
  const minutes = String(Math.floor(tenths / 600) % 60);
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${minutes.padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

function formatSpan(clip) {
  if (clip.end === null) return "";
  const end = formatTime(clip.end);
  return settings.segmented ? `${formatTime(clip.start)} – ${end}` : end;
}

const getCardText = (clip) => clip.error ?? clip.caption ?? "";
const listLabels = (clip) => [clip.review, ...clip.flags].filter(Boolean);

function createCard(clip) {
  const element = byId("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => element.querySelector(selector);
  element.id = `clip-${clip.index}`;
  part(".caption").textContent = getCardText(clip);
  part(".speech").textContent = clip.transcript;
  part(".video").textContent = part(".video").title = clip.video;
  part(".time").textContent = formatSpan(clip);
  part(".badges").textContent = listLabels(clip).join(", ");
  element.classList.add(clip.error !== null ? "failed" : clip.review ?? "unreviewed");
  if (clip.error !== null) return element;
  element.onclick = () => enqueue(() => navigate({ clip: clip.index }, !dialog.open));
  part(".confidence").textContent = clip.confidence?.toFixed(2) ?? "";
  part(".confidence").style.setProperty("--share", `${100 * clip.confidence}%`);
  source.getThumbnailUrl(clip).then((url) => Object.assign(part("img"), { src: url, hidden: false }));
  return element;
}

async function showMore() {
  const shown = byId("clips").childElementCount;
  const clips = await source.readClips(indices.slice(shown, shown + PAGE_SIZE));
  byId("clips").append(...clips.map(createCard));
  byId("more").hidden = shown + PAGE_SIZE >= indices.length;
}

function showTotals() {
  const { clipCount, videoCount, reviewCount, failureCount } = summary;
  byId("totals").textContent =
    `${formatCount(clipCount, "clip")} of ${formatCount(videoCount, "video")}` +
    (reviewCount ? `; ${reviewCount.toLocaleString("en")} reviewed` : "") +
    (failureCount ? `; ${failureCount.toLocaleString("en")} could not be read` : "");
}

function readState() {
  const stated = new URLSearchParams(location.hash.slice(1));
  const choose = (id, fallback) => ([...byId(id).options].some((o) => o.value === stated.get(id)) ? stated.get(id) : fallback);
  return {
    query: stated.get("query") ?? "",
    order: choose("order", summary.clipCount ? "doubtful" : "failed"),
    directory: choose("directory", ""),
    clip: stated.get("clip") ?? "",
  };
}

function navigate(changes, addsHistoryEntry) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => value !== "");
  history[addsHistoryEntry ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(entries)}`);
  return showState();
}

async function showState() {
  const state = readState();
  const key = JSON.stringify(CONTROLS.map((id) => state[id]));
  if (key !== listedKey) {
    indices = await source.listIndices(state);
    listedKey = key;
    byId("found").textContent = formatCount(indices.length, "clip");
    showNote("message", indices.length ? "" : "No clip matches.");
    byId("clips").replaceChildren();
    scrollTo(0, 0);
    await showMore();
  }
  const index = state.clip === "" ? -1 : Number(state.clip);
  if (state.order !== "failed" && indices.includes(index)) await showClip((await source.readClips([index]))[0]);
  else if (dialog.open) closePlayer();
}

function showClip(clip) {
  const position = indices.indexOf(clip.index);
  const original = clip.duplicate_of && `repeats ${clip.duplicate_of}`;
  const facts = [formatSpan(clip), ...listLabels(clip), original, `${position + 1} of ${indices.length.toLocaleString("en")}`];
  const isNew = openClip?.index !== clip.index;
  showCaption((openClip = clip));
  showNote("failure", "");
  byId("transcript").textContent = clip.transcript;
  byId("file").textContent = clip.video;
  byId("file").href = source.getVideoUrl(clip) + (settings.segmented ? `#t=${clip.start},${clip.end}` : "");
  byId("facts").textContent = facts.filter(Boolean).map((fact) => `· ${fact}`).join(" ");
  byId("previous").disabled = position <= 0;
  byId("next").disabled = position === indices.length - 1;
  if (!dialog.open) {
    dialog.showModal();
    openTime = performance.now();
  }
  byId("panel").focus();
  if (isNew) playClip(clip);
}

function closePlayer() {
  const card = byId(`clip-${openClip?.index}`);
  openClip = null;
  stopPlayback();
  dialog.close();
  card?.focus();
}

function moveBy(step) {
  const index = openClip && indices[indices.indexOf(openClip.index) + step];
  if (Number.isInteger(index)) return navigate({ clip: index }, false);
}

function restoreControls() {
  const state = readState();
  for (const id of CONTROLS) byId(id).value = state[id];
  return showState();
}

async function loadPage() {
  summary = await source.summarise();
  showTotals();
  byId("directory").append(...summary.directories.slice(0, 2000).map((name) => new Option(name, name)));
  byId("directory").hidden = !summary.directories.length;
  byId("order").querySelector("[value=failed]").hidden = !summary.failureCount;
  if (summary.unmatched.length) {
    const names = summary.unmatched.slice(0, 5).join(", ");
    showNote("unmatched", `Corrections that match no clip are kept (${summary.unmatched.length}): ${names}`);
  }
  await restoreControls();
}

byId("query").oninput = () => {
  clearTimeout(inputTimer);
  const update = () => enqueue(() => navigate({ query: byId("query").value }, !readState().query));
  if (source.inputDelay) inputTimer = setTimeout(update, source.inputDelay);
  else update();
};
for (const id of ["order", "directory"]) {
  byId(id).onchange = () => enqueue(() => navigate({ [id]: byId(id).value }, true));
}
byId("more").onclick = () => enqueue(showMore);
byId("previous").onclick = () => enqueue(() => moveBy(-1));
byId("next").onclick = () => enqueue(() => moveBy(1));
byId("close").onclick = () => enqueue(() => navigate({ clip: "" }, false));
dialog.onclose = () => enqueue(() => openClip && !dialog.open && navigate({ clip: "" }, false).then(closePlayer));
addEventListener("popstate", () => enqueue(restoreControls));

// The second click of a double click on a card lands in the dialog, or on its backdrop.
for (const type of ["click", "dblclick"]) {
  dialog.addEventListener(type, (event) => {
    if (event.detail > 1 && performance.now() - openTime < 1000) {
      event.preventDefault();
      event.stopPropagation();
    } else if (event.target === dialog && type === "click") {
      byId("close").click();
    }
  }, true);
}

dialog.onkeydown = (event) => {
  if (event.target.matches("textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
  const id = keyActions[event.key] ?? keyActions[event.key.toLowerCase()];
  if (id && !(event.repeat && !event.key.startsWith("Arrow"))) byId(id).click();
  else if (event.key === " " && event.target === byId("panel")) togglePlayback();
  else return;
  event.preventDefault();
};
