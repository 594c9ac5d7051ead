const data = JSON.parse(document.getElementById("data").textContent);
const [search, sort, matchCount, cards, more] = ["search", "sort", "found", "cards", "more"].map(id => document.getElementById(id));
const [frequencyClasses, strips] = [data.rare, data.strips].map(pairs => new Map(Object.entries(pairs)));
const PAGE_SIZE = 20;
let patterns = [], matches = [];

// Users' text only ever enters the page as text nodes.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createDetails(title, fill) {
  const details = createElement("details", {}, createElement("summary", {}, ...title));
  details.addEventListener("toggle", () => details.append(...fill()), { once: true });
  return details;
}

// The nodes of a text, or of the piece of one that starts at `offset`, with the search's matches marked.
function highlightMatches(text, ranges = findMatchRanges(text, patterns), offset = 0) {
  const nodes = [];
  let consumed = 0;
  for (const range of ranges) {
    const [start, end] = range.map(index => Math.min(Math.max(index - offset, consumed), text.length));
    if (end <= start) continue;
    nodes.push(text.slice(consumed, start), createElement("mark", {}, text.slice(start, end)));
    consumed = end;
  }
  return [...nodes, text.slice(consumed)];
}

function renderSentence(caption) {
  if (!caption?.words.length) return [createElement("i", { className: "absent" }, caption ? "an empty caption" : "no caption")];
  const ranges = findMatchRanges(caption.words.join(""), patterns);
  let offset = 0;
  return caption.words.flatMap((spaced, index) => {
    const word = spaced.trimEnd(), percent = caption.percents?.[index];
    const span = createElement("span", { className: "word " + (frequencyClasses.get(word) ?? "") }, ...highlightMatches(word, ranges, offset));
    if (percent != null) {
      span.title = `probability ${percent}%`;
      span.style.setProperty("--p", percent + "%");
    }
    const space = highlightMatches(spaced.slice(word.length), ranges, offset + word.length);
    offset += spaced.length;
    return [span, ...space];
  });
}

function renderCaptionRow(caption, model) {
  const dot = createElement("i", { className: "dot" });
  dot.style.background = data.colours[model];
  return createElement("div", { className: "caption" },
    createElement("span", { className: "name" }, dot, data.models[model]),
    createElement("span", { className: "sentence" }, ...renderSentence(caption)),
    createElement("span", { className: "clip-score" }, caption ? `${data.metric} ${caption.score.toFixed(1)}` : ""));
}

// Each frame is a window on one picture, so that a narrow screen can wrap them.
function renderFrames(clip, percents) {
  const cells = Array.from({ length: data.frames }, (_, index) => {
    const cell = createElement("span", {});
    cell.style.setProperty("--x", 100 * index / (data.frames - 1) + "%");
    if (percents) {
      cell.append(createElement("b", {}, percents[index] + "%"));
      cell.style.setProperty("--faded", 0.88 * (1 - percents[index] / Math.max(...percents, 1)));
    }
    return cell;
  });
  const view = createElement("div", { className: "frames" }, ...cells);
  if (!percents) Object.assign(view, { role: "img", ariaLabel: "Frames of " + clip.id });
  if (strips.has(clip.id)) view.style.setProperty("--strip", `url(${strips.get(clip.id)})`);
  return view;
}

function renderGroupRow([phrase, weight, percents], clip) {
  const label = createElement("div", {}, `“${phrase}” ${weight}%`, createElement("meter", { max: 100, value: weight }));
  return createElement("div", { className: "group" }, label, renderFrames(clip, percents));
}

function renderGroups(caption, clip) {
  const shown = createElement("div", {});
  const buttons = caption.words.map((word, index) => createElement("button", { type: "button", onclick() {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    shown.replaceChildren(...caption.groups[index].map(group => renderGroupRow(group, clip)));
  } }, word.trim()));
  buttons.at(-1).click();
  const help = "Before it writes a word, this model gathers the words so far into phrases, and pairs each phrase with the frames that "
    + "match it. Such a pair is a semantic group, and it is named here by the words that weigh most in it. Pick a word to see its groups, one on each line. The bar is how much the group counted "
    + "for that word. The numbers on the frames are where the phrase looked, and a faded frame was mostly ignored. "
    + "<start> stands for the beginning of the sentence.";
  return [createElement("p", { className: "method" }, help), createElement("div", { className: "steps" }, ...buttons), shown];
}

function renderReferences(clip) {
  const count = clip.references.length + (clip.reference_count > clip.references.length ? " of " + clip.reference_count : "");
  const first = clip.references.find(text => findMatchRanges(text, patterns).length) ?? clip.references[0];
  return createDetails([`References (${count}): `, ...highlightMatches(first)],
    () => [createElement("ul", {}, ...clip.references.map(text => createElement("li", {}, ...highlightMatches(text))))]);
}

// The sort is the score of one model less that of another, highest first. Either may be blank.
function computeDifference(clip) {
  const [first, second] = sort.value.split(",", 2).map(model => model ? clip.captions[model]?.score : 0);
  return first - second;
}

function getSortKey(clip) {
  return sort.value.endsWith("absolute") ? Math.abs(computeDifference(clip)) : computeDifference(clip);
}

function renderCard(clip) {
  const parts = [createElement("h3", {}, ...highlightMatches(clip.id))];
  if (/\d,\d/.test(sort.value) && !isNaN(getSortKey(clip))) {
    const difference = computeDifference(clip);
    parts.unshift(createElement("span", { className: "difference" }, `${difference < 0 ? "−" : "+"}${Math.abs(difference).toFixed(1)} ${data.metric}`));
  }
  if (strips.has(clip.id)) parts.push(renderFrames(clip));
  parts.push(...clip.captions.map(renderCaptionRow), renderReferences(clip));
  clip.captions.forEach((caption, model) => {
    if (caption?.groups) parts.push(createDetails([`Where ${data.models[model]} looked for each word`], () => renderGroups(caption, clip)));
  });
  return createElement("article", { className: "card", tabIndex: -1 }, ...parts);
}

function showCards(count) {
  cards.append(...matches.slice(cards.children.length, count).map(renderCard));
  more.hidden = cards.children.length >= matches.length;
}

function refreshCards(count = PAGE_SIZE) {
  patterns = parseQuery(search.value);
  matches = data.cards.filter(clip => {
    clip.text ??= removeAccents([clip.id, ...clip.captions.map(caption => caption?.words.join("")), ...clip.references].join("\n"));
    return patterns.every(pattern => clip.text.search(pattern) >= 0);
  });
  if (sort.value) {
    const key = clip => isNaN(getSortKey(clip)) ? -Number.MAX_SAFE_INTEGER : getSortKey(clip);
    matches.sort((a, b) => key(b) - key(a));
  }
  matchCount.textContent = `${matches.length.toLocaleString()} of ${data.cards.length.toLocaleString()} clips`;
  document.getElementById("no-match").hidden = matches.length > 0;
  cards.replaceChildren();
  showCards(count);
}

// The controls and the list both come from the history entry, so after Back they still agree.
function saveState() {
  history.replaceState({ search: search.value, sort: sort.value, count: Math.max(cards.children.length, PAGE_SIZE) }, "");
}

function restoreState() {
  const state = history.state;
  if (!state) return saveState();
  if (state.search === search.value && state.sort === sort.value && cards.children.length) return;
  search.value = state.search;
  sort.value = state.sort;
  if (sort.selectedIndex < 0) sort.value = "";
  refreshCards(state.count);
}

const createOptionGroup = (label, choices) => choices.length ? [createElement("optgroup", { label }, ...choices)] : [];
sort.append(
  new Option("In the dataset's order", ""),
  ...createOptionGroup(`By one model's ${data.metric}`, data.models.flatMap((name, model) =>
    [new Option("Best first: " + name, model + ","), new Option("Worst first: " + name, "," + model)])),
  ...createOptionGroup("By the difference between two", data.models.flatMap((name, model) =>
    data.models.flatMap((other, otherIndex) => model === otherIndex ? [] : [new Option(`${name} ahead of ${other}`, `${model},${otherIndex}`)]))),
  ...createOptionGroup("By the absolute difference", data.models.flatMap((name, model) =>
    data.models.flatMap((other, otherIndex) => model < otherIndex ? [new Option(`${name} and ${other} differ most`, `${model},${otherIndex},absolute`)] : []))));
search.oninput = sort.onchange = () => { refreshCards(); saveState(); };
more.onclick = () => {
  const count = cards.children.length;
  showCards(count + PAGE_SIZE);
  cards.children[count].focus();
  saveState();
};
addEventListener("popstate", restoreState);
if (!history.state) refreshCards();
restoreState();

const widths = new ResizeObserver(boxes => requestAnimationFrame(() => {
  for (const { target } of boxes) target.classList.toggle("wide", target.scrollWidth > target.clientWidth + 1);
}));
document.querySelectorAll(".scroll").forEach(box => widths.observe(box));
