
// Decisions on the open clip. The page changes only after the server has saved one.
const editor = byId("editor");
const drafts = new Map(); // unsaved text, by the clip's index
const undoStack = [];
Object.assign(keyActions, { a: "accept", e: "edit", r: "reject", u: "undo" });

showCaption = (clip) => {
  editor.value = drafts.get(clip.index) ?? clip.caption ?? "";
  showAcceptLabel();
};

function showAcceptLabel() {
  byId("accept").firstChild.textContent = drafts.has(openClip.index) ? "Save" : "Accept";
}

async function saveDecision(clip, decision) {
  byId("status").textContent = "";
  try {
    const saved = await source.saveDecision(clip, decision);
    summary.reviewCount = saved.reviewCount;
    showTotals();
    byId(`clip-${clip.index}`)?.replaceWith(createCard(saved.clip));
    return saved.clip;
  } catch (error) {
    let detail = "";
    if (error.status === 409) {
      const [current] = await source.readClips([clip.index]);
      byId(`clip-${clip.index}`)?.replaceWith(createCard(current));
      if (openClip?.index === clip.index) showClip(current);
      detail = current.caption ? ` It now reads: “${current.caption}”` : " It now has no caption.";
    }
    throw Object.assign(error, { message: `Not saved. ${error.message}${detail}` });
  }
}

async function decideOpenClip(isRejected) {
  const clip = openClip;
  if (!clip) return;
  const caption = editor.value.trim();
  const isCorrected = caption !== clip.caption || clip.review === "corrected";
  const review = isRejected ? "rejected" : isCorrected ? "corrected" : "accepted";
  const saved = await saveDecision(clip, { review, caption });
  drafts.delete(clip.index);
  undoStack.push({ before: clip, after: saved });
  byId("undo").disabled = false;
  showClip(saved);
  await moveBy(1);
  byId("status").textContent = `Saved as ${review}: ${clip.video} ${formatSpan(clip)}`;
}

async function undoDecision() {
  const last = undoStack.at(-1);
  if (!last) return;
  const { review, caption, index } = last.before;
  try {
    await saveDecision(last.after, { review, caption });
    undoStack.pop();
  } catch (error) {
    if (error.status === 409) undoStack.pop(); // it can never succeed
    throw error;
  } finally {
    byId("undo").disabled = !undoStack.length;
  }
  if (indices.includes(index)) await navigate({ clip: index }, false);
  byId("status").textContent = `Undone: ${last.before.video} ${formatSpan(last.before)}`;
}

editor.oninput = () => {
  if (editor.value === (openClip.caption ?? "")) drafts.delete(openClip.index);
  else drafts.set(openClip.index, editor.value);
  showAcceptLabel();
};
editor.onkeydown = (event) => {
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  event.preventDefault();
  byId("panel").focus();
  if (event.key === "Enter") byId("accept").click();
};
byId("accept").onclick = () => enqueue(() => decideOpenClip(false));
byId("reject").onclick = () => enqueue(() => decideOpenClip(true));
byId("undo").onclick = () => enqueue(undoDecision);
byId("edit").onclick = () => {
  editor.focus();
  editor.select();
};
addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
