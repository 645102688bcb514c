# The demo: two decoder depths x two seeds, on synthetic speech. Edit it, then `panurge run` it:
# finished trials are reused, and only new ones train.
name: demo
data:
  corpus: corpus            # a folder of {train,dev,test}.tsv, or m-TEDx's fr-en
model:
  kind: translator
  encoder: log-mel          # needs no download; for a pretrained one, try openai/whisper-tiny
  adapter: {layers: 2, stack_frames: 4}
  decoder: {heads: 4, width: 96}
  dropout: 0.0
  ctc_weight: 0.3
train:
  effective_batch: 64
  max_updates: 200
  learning_rate: 4e-3
  schedule: cosine
  freeze_encoder_updates: always
  eval_every_updates: 50
  augment: {frequency_mask: 0.15, time_mask_seconds: 0.05}
sweep:
  seeds: [1, 2]
  space:
    model.decoder.layers: [1, 2]
