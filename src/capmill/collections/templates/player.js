
// Playing one clip. A segment stops on its own last frame, and Play then starts it again.
const player = document.querySelector("video");
const ROUNDING_SECONDS = 0.002; // rows state their times to the millisecond
let playback = null;

function playClip(clip) {
  const isSegment = settings.segmented && clip.end !== null;
  const span = isSegment ? { start: clip.start + ROUNDING_SECONDS, end: clip.end, frame: 1 / (clip.frame_rate ?? 25) } : null;
  loadVideo({ clip, span, isTranscoded: false }, source.getVideoUrl(clip));
}

function loadVideo(next, url) {
  playback = next;
  showUnplayable("");
  // The segments of one recording share its source, which is then only sought.
  if (player.getAttribute("src") !== url || player.error || !player.videoWidth) player.src = url;
  else startPlayback();
}

function startPlayback() {
  if (!playback) return;
  player.currentTime = playback.span?.start ?? 0;
  player.play().catch(() => {}); // a later pause or load cancels it
}

function stopPlayback() {
  playback = null;
  player.pause();
}

function togglePlayback() {
  if (player.paused) player.play().catch(() => {});
  else player.pause();
}

function showUnplayable(message) {
  player.hidden = Boolean(message);
  byId("unplayable").hidden = !message;
  byId("unplayable").textContent = message;
}

async function handleUnplayable() {
  const failed = playback;
  if (!failed) return;
  player.pause();
  if (failed.isTranscoded) return showUnplayable("The browser cannot play H.264 video.");
  showUnplayable("Converting this clip for the browser…");
  try {
    const url = await source.findPlayableUrl(failed.clip, player.error);
    if (playback === failed) loadVideo({ clip: failed.clip, span: null, isTranscoded: true }, url);
  } catch (error) {
    if (playback === failed) showUnplayable(error.message);
  }
}

const getLastFrameTime = (span) => Math.max(span.start, span.end - span.frame / 2);

// Pausing takes a frame or two, so playback stops early, and the last frame is sought.
function keepWithinSpan() {
  const span = playback?.span;
  if (!span || player.seeking) return;
  const margin = player.paused ? 0 : 2.5 * span.frame * player.playbackRate;
  if (player.currentTime >= span.end - margin) {
    player.pause();
    player.currentTime = getLastFrameTime(span);
  } else if (player.currentTime < span.start - ROUNDING_SECONDS) {
    player.currentTime = span.start;
  }
}

function watchPlayback() {
  keepWithinSpan();
  if (!player.paused) requestAnimationFrame(watchPlayback);
}

player.onplay = () => {
  const span = playback?.span;
  if (span && player.currentTime >= getLastFrameTime(span) - ROUNDING_SECONDS) player.currentTime = span.start;
  watchPlayback();
};
player.ontimeupdate = keepWithinSpan; // a hidden tab gets no animation frames
player.onerror = handleUnplayable;
player.onloadedmetadata = () => (player.videoWidth ? startPlayback() : handleUnplayable()); // no width: only sound
