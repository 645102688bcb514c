# yaml-language-server: $schema=../docs/job.schema.json
# A short run that unfreezes a pretrained encoder, for benchmarks/collapse.py. docs/benchmarks.md has its scores.
name: mboshi-guard
data:
  corpus: /data/mboshi
  language: mdw
  keep: [overlap]   # as for those scores
  max_seconds: 5
model:
  kind: steno
  encoder: openai/whisper-tiny
  encoder_layer: 3
  units: characters
  case_and_punctuation: false
  reader: {layers: 2, heads: 0, block_kernel: 7, width: 128, feed_forward: 2, text_width: 64}
train:
  effective_batch: 8
  max_updates: 400
  learning_rate: 3e-3
  freeze_encoder_updates: 150
  tune_encoder_layers: all
  encoder_warmup_updates: 20
  encoder_learning_rate: 1e-4
  augment: {time_mask: 0.05, time_mask_seconds: 0.08}
  select_by: cer
  eval_every_updates: 200
cluster:
  micro_batch_seconds: 15
