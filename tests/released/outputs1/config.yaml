collections:
  talks: {videos: videos, model: model, every: 0.5}
