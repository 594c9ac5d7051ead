# Your project's settings. Every key has a default, and paths start at this folder.
# Bare `snakemake` lists what you can build, and says where the manual is.
# The manual's configuration.md describes every key.

datasets:
  # `capmill download msrvtt` and `capmill download msvd` fill these folders.
  # Or point them at any copy that you already have.
  msrvtt:
    videos: data/msrvtt/videos
    captions: data/msrvtt/captions
  msvd:
    videos: data/msvd/videos
    captions: data/msvd/captions

  # Your own captioned clips, for results/mine_best.json and results/mine_report.html:
  # mine:
  #   videos: path/to/clips           # a folder, searched in depth
  #   captions: path/to/captions.csv  # the columns video, caption and, if you like, split
  #   report: [pretrained, best]      # the experiments that its report compares

# Videos that have no captions yet, for results/archive_captions.csv:
# collections:
#   archive:
#     videos: path/to/videos
#     model: mine_best  # leave this out to use the pretrained model
#     shots: true       # a caption for each shot
#     index: true       # so that `capmill search` also looks at the pictures
#     transcribe: true

# experiments:
#   rsfd-seeds:
#     extend: rsfd
#     seeds: [0, 1, 2]
#     baseline: arb

# The report of any dataset that names no experiments of its own:
# report: [arb, rsfd, vmsg]

# machine:
#   cache: cache  # features and checkpoints; projects may share it
