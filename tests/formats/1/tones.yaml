name: tones
storage: runs
model:
  kind: translator
  encoder: log-mel
  decoder:
    layers: 1
    heads: 2
    width: 8
  adapter:
    layers: 1
  ctc_weight: 0.3
train:
  effective_batch: 3
  max_updates: 40
  learning_rate: 0.02
  eval_every_updates: 100
  precision: fp32
  checkpoint_every_updates: 20
decode:
  beam_size: 2
cluster:
  micro_batch_seconds: 1.5
data:
  corpus: corpus
