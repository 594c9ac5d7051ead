feature_sets:
  colours:
    precision: float32
    streams: {image: grid}
datasets:
  tiny:
    videos: clips
    captions: captions.csv
    features: colours
    recipes:
      rsfd:
        streams: [image]
        network: {width: 8, heads: 2, feed_forward: 8, dropout: 0.1}
        training: {epochs: 20, learning_rate: 0.03, decay: 1, precision: float32}
experiments:
  consensus:
    extend: rsfd
    search: {samples: 5, neighbours: 3}
  pooled:
    model: "my_model:Gru"
    streams: [image]
    network: {width: 8}
    training: {epochs: 20, learning_rate: 0.05, precision: float32}
    pool: [consensus]
    search: {samples: 5}
  tidy:
    model: "my_loss:Tidy"
    streams: [image, motion]
    backbones: {motion: "my_backbone:Change"}
    network: {penalty: 0.02}
