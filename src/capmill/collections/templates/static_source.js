
// The static page's clips, which are embedded in it.
const allClips = JSON.parse(byId("rows").textContent).map((values, index) => {
  const clip = { index };
  settings.fields.forEach((name, column) => { clip[name] = values[column]; });
  return clip;
});

// Each script of thumbnails is loaded once, when a card needs it, and calls `thumbnails`.
const scripts = new Map();
const resolvers = new Map();
function thumbnails(number, images) {
  resolvers.get(number)(images);
}

const source = {
  inputDelay: 0,

  summarise() {
    const readable = allClips.filter((clip) => clip.error === null);
    const videos = new Set(readable.map((clip) => clip.video));
    const directories = new Set();
    for (const video of videos) {
      for (const slash of video.matchAll("/")) directories.add(video.slice(0, slash.index));
    }
    return {
      clipCount: readable.length,
      videoCount: videos.size,
      failureCount: allClips.length - readable.length,
      reviewCount: readable.filter((clip) => clip.review).length,
      unmatched: [],
      directories: [...directories].sort(),
    };
  },

  listIndices({ query, order, directory }) {
    const patterns = parseQuery(query);
    const isListed = { flagged: (clip) => clip.flags.length, reviewed: (clip) => clip.review }[order];
    const found = allClips.filter((clip) => {
      if ((clip.error !== null) !== (order === "failed") || (isListed && !isListed(clip))) return false;
      if (directory && !clip.video.startsWith(`${directory}/`)) return false;
      return patterns.every((pattern) => {
        clip.text ??= removeAccents([clip.error ?? clip.caption, clip.transcript, clip.video].join("\n").normalize());
        return clip.text.search(pattern) >= 0;
      });
    });
    if (order === "doubtful" || order === "confident") {
      // Reviewed clips come last, and before them those without a confidence.
      const sign = order === "doubtful" ? 1 : -1;
      const getKey = (clip) => (clip.review ? 3 : clip.confidence === null ? 2 : sign * clip.confidence);
      found.sort((one, other) => getKey(one) - getKey(other));
    }
    return found.map((clip) => clip.index);
  },

  readClips: (indices) => indices.map((index) => allClips[index]),

  async getThumbnailUrl(clip) {
    const number = Math.floor(clip.index / settings.chunkSize);
    if (!scripts.has(number)) {
      scripts.set(number, new Promise((resolve) => resolvers.set(number, resolve)));
      const script = document.createElement("script");
      script.src = `${settings.thumbnails}${number}.js`;
      document.head.append(script);
    }
    return `data:image/webp;base64,${(await scripts.get(number))[clip.index % settings.chunkSize]}`;
  },

  // Python holds each byte of a non-UTF-8 name as a lone surrogate.
  getVideoUrl(clip) {
    const escapeChar = (char) =>
      /^[\udc80-\udcff]$/.test(char) ? `%${(char.charCodeAt(0) - 0xdc00).toString(16)}` : encodeURIComponent(char);
    return settings.videos + [...clip.video].map((c) => (c === "/" ? c : escapeChar(c))).join("");
  },

  // A page on disk may not read a file, so only the name and the media error tell the two causes apart.
  findPlayableUrl(clip, error) {
    const isBrowserFormat = /\.(mp4|m4v|mov|webm|mkv|ogv)$/i.test(clip.video);
    if (isBrowserFormat && error && !/demux|decod/i.test(error.message)) {
      throw new Error("The file is missing. It may have moved, or its disk may be unplugged.");
    }
    throw new Error("The browser cannot play this format. Open the file in another player, or use capmill review.");
  },
};
