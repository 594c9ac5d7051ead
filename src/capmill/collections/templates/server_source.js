
// The review page's clips, which come from the server.
async function requestJson(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Start capmill review again, and open its new URL.");
  });
  const body = await response.json().catch(() => ({}));
  if (response.ok) return body;
  const message = typeof body.detail === "string" ? body.detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const source = {
  inputDelay: 200,
  summarise: () => requestJson("summary"),
  listIndices: ({ query, order, directory }) => requestJson(`indices?${new URLSearchParams({ query, order, directory })}`),
  readClips: (indices) => (indices.length ? requestJson(`clips?${indices.map((i) => `index=${i}`).join("&")}`) : []),
  getThumbnailUrl: async (clip) => `thumbnails/${clip.index}`,
  getVideoUrl: (clip) => `videos/${clip.index}`,

  async findPlayableUrl(clip) {
    await requestJson(`previews/${clip.index}`, { method: "POST" });
    return `previews/${clip.index}`;
  },

  saveDecision(clip, decision) {
    const body = JSON.stringify({ expected: { review: clip.review, caption: clip.caption }, decision });
    return requestJson(`clips/${clip.index}`, { method: "POST", headers: { "Content-Type": "application/json" }, body });
  },
};
