# What ships with capmill. A project's config.yaml is laid over this, key by key.

feature_sets:
  light:
    streams: {image: resnet50, motion: xclip}
  modern:
    streams: {image: siglip, motion: xclip}
  paper:
    points: 30
    streams: {image: resnet101, motion: slow_r50}
    models:
      vmsg: {image: resnet152}

datasets:
  demo:  # drawn on first use
    videos: data/demo/videos
    captions: data/demo/captions.csv
    recipes:
      rsfd:
        text: {delta: 0.02}  # the paper's is less than one use in so few captions
        network: {width: 128, heads: 4, feed_forward: 256, dropout: 0.2}
        training: {epochs: 15, batch_size: 32, learning_rate: 0.002}
      vmsg:
        text: {delta: 0.02}
        network: {width: 128, embedding: 64, visual_width: 64, side_width: 16, dropout: 0.2}
        training: {epochs: 15, batch_size: 32, learning_rate: 0.003, decay: 0.95}
  msrvtt:
    videos: data/msrvtt/videos
    captions: data/msrvtt/captions
    features: paper
    recipes:
      rsfd:
        text: {min_count: 3, max_words: 28}
        network: {category_labels: true, dss_weight: 0.07}
        training: {epochs: 50}
      vmsg:
        text: {min_count: 3, max_words: 15}
        training: {epochs: 50}
  msvd:
    videos: data/msvd/videos
    captions: data/msvd/captions
    features: paper
    recipes:
      rsfd:
        text: {min_count: 1, max_words: 18}
        network: {dss_weight: 0.4}
        training: {epochs: 50}
      vmsg:
        text: {min_count: 1, max_words: 15}
        training: {epochs: 50}

experiments:
  rsfd: {model: rsfd}
  arb: {extend: rsfd, network: {fad: false, dss: false}}
  arb-fad: {extend: arb, network: {fad: true}}
  arb-dss: {extend: arb, network: {dss: true}}
  rsfd-window: {extend: rsfd, sweep: {key: network.window, values: [3, 5, 7, 9]}}
  rsfd-lambda: {extend: rsfd, sweep: {key: network.dss_weight, times: [0.25, 0.5, 1, 2, 4]}}
  rsfd-gamma: {extend: rsfd, sweep: {key: text.gamma, times: [0.5, 0.75, 1, 1.5, 2]}}
  rsfd-delta: {extend: rsfd, sweep: {key: text.delta, times: [0.25, 0.5, 1, 2, 4]}}

  vmsg: {model: vmsg}
  lstm:
    model: vmsg
    streams: [image, motion]
    network: {aligner: false, suppressor: false, contrastive: false}
  lstm-aligner: {extend: lstm, network: {aligner: true}}
  lstm-suppressor: {extend: lstm-aligner, network: {suppressor: true}}
  lstm-contrastive: {extend: lstm-suppressor, network: {contrastive: true}}
  vmsg-mean: {extend: vmsg, network: {semantic_attention: false}}
  lstm-c3d: {extend: lstm, streams: [image, motion, category, audio], backbones: {motion: c3d}}
  lstm-r34: {extend: lstm-c3d, backbones: {motion: hara_resnet34}}
  lstm-r101: {extend: lstm-c3d, backbones: {motion: hara_resnet101}}

  quick:
    extend: rsfd
    features: modern
    seeds: [0, 1, 2]
    text: {min_count: auto, max_words: auto}
    network:
      {width: 256, heads: 4, feed_forward: 1024, dropout: 0.3, fad: false, dss: false, category_labels: false}
    training: {epochs: auto, learning_rate: 0.001, averaging: 2, label_smoothing: 0.1}
    search: {beam: 10, samples: 256, neighbours: 200, rerank: 10, fluency_weight: 0.1}

  pretrained: {model: vlm, training: {epochs: 0}}
  vlm: {model: vlm}
  best:
    extend: vlm
    streams: [frames, image]  # the model reads the first; the search compares clips by the second
    backbones: {image: {backbone: siglip, points: 8}}
    search:
      samples: 48
      sentences: true
      shortlist: 0.5
      neighbours: 200
      neighbour_share: 0.75
      rerank: 10
      rerank_weight: 8

tables:
  rsfd-paper: [arb, arb-fad, arb-dss, rsfd, rsfd-window, rsfd-lambda, rsfd-gamma, rsfd-delta]
  vmsg-paper:
    [lstm, lstm-aligner, lstm-suppressor, lstm-contrastive, vmsg, vmsg-mean, lstm-c3d, lstm-r34, lstm-r101]

report: [arb, rsfd, vmsg]
