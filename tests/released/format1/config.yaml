feature_sets:
  colours:
    streams: {image: grid}
datasets:
  tiny:
    videos: clips
    captions: captions.csv
    features: colours
    recipes:
      rsfd:
        streams: [image]
        text: {delta: 0.3}
        network: {width: 16, heads: 2, feed_forward: 16, dropout: 0.1}
        training: {epochs: 60, learning_rate: 0.02, decay: 1, precision: float32}
      vmsg:
        streams: [image, audio]
        network: {width: 16, embedding: 8, visual_width: 8, side_width: 2, dropout: 0.1}
        training: {epochs: 80, learning_rate: 0.02, precision: float32}
experiments:
  consensus:
    extend: arb
    search: {samples: 20, neighbours: 3}
  lstm-mean:
    extend: lstm
    streams: [image]
    network: {semantic_attention: false}
